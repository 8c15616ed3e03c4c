"""Loops that carry more than plain tensors.

One that only appends items of one shape to its sequences stays a loop, which collects them. Any other is unrolled,
for which its iterations must be known.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from plait import ops
from plait.errors import DTypeError, Error, FormatError
from plait.formats.onnx.operators.loops import Tensors, loop
from plait.formats.onnx.operators.sequences import MOST_ITEMS, RaggedError, join
from plait.formats.source.arguments import static, static_int
from plait.formats.source.converters import Subgraph, converts, tensors_from
from plait.formats.source.draws import iterating
from plait.formats.source.element_types import carrier
from plait.formats.source.graph import Declaration
from plait.formats.source.values import (
    AnyTensor,
    Growing,
    Listed,
    Sliced,
    Value,
    codes_of,
    flattened,
    typed,
    unflattened,
)
from plait.ir import dtypes
from plait.ir.dtypes import DType
from plait.ops import Tensor
from plait.ops.nesting import sizes_decided_in
from plait.ops.tracing import Trace


@converts("Loop")
def any_loop(
    limit: Tensor | None = None, condition: Tensor | None = None, *carry: Value, body: Subgraph, outputs: int
) -> Sequence[Value]:
    iteration = _FlatBody(body, carry)
    if not iteration.sequences or iteration.only_appends():
        with suppress(RaggedError):
            # The flat loop collects the sequences, so it must return more than it carries.
            wanted = outputs + len(carry) * len(iteration.sequences)
            return iteration.results(loop(limit, condition, *iteration.tensors, body=iteration, outputs=wanted))
    return _unrolled(limit, condition, carry, body)


class _FlatBody:
    """A body as a function of Tensors. What it appends to each sequence comes first among what it collects."""

    def __init__(self, body: Subgraph, carry: Sequence[Value]) -> None:
        self._body, self._carry = body, carry
        self.sequences = [i for i, x in enumerate(carry) if not isinstance(x, AnyTensor)]
        self.tensors, self._forms = flattened(x for x in carry if isinstance(x, AnyTensor))
        self._collected: list[DType] = []

    def __call__(self, number: Tensor, going: Tensor, *tensors: Tensor) -> Tensors:
        old = self._merged(unflattened(tensors, self._forms), lambda i, x: Growing((), x.dtype, (id(self), i)))
        with iterating(number):
            again, new, collected = _parts(self._body(number, going, *old), len(old))
        kept, forms = flattened(x for i, x in enumerate(new) if i not in self.sequences)
        if forms != self._forms:
            raise ops.complain("Loop", "each carried value to keep its type", "one that changes", kind=DTypeError)
        added = [_added(old[i], new[i]) for i in self.sequences]
        self._collected = [x.dtype for x in collected]
        return [again, *kept, *added, *map(codes_of, collected)]

    def only_appends(self) -> bool:
        if not all(isinstance(self._carry[i], Listed | Sliced) for i in self.sequences):
            return False
        with suppress(Error), Trace() as trial:
            operands = [trial.input(x.type) for x in (ops.asarray(0), ops.asarray(True), *self.tensors)]
            added = self(*operands)[1 + len(self.tensors) :][: len(self.sequences)]
            fit = (_have_shape(self._carry[i], rows) for i, rows in zip(self.sequences, added, strict=True))
            return all(fit) and not sizes_decided_in(trial.finish(added), [rows.type for rows in added])
        return False

    def results(self, flat: Tensors) -> list[Value]:
        kept, rest = unflattened(flat, self._forms), flat[len(self.tensors) :]
        added = dict(zip(self.sequences, rest, strict=False))
        collected = map(typed, rest[len(added) :], self._collected)
        return [*self._merged(kept, lambda i, x: _extended(x, added[i])), *collected]

    def _merged(self, tensors: Sequence[Value], sequence: Callable[[int, Listed | Sliced], Value]) -> list[Value]:
        each = iter(tensors)
        return [sequence(i, x) if isinstance(x, Listed | Sliced) else next(each) for i, x in enumerate(self._carry)]


def _parts(results: Sequence[Value], carried: int) -> tuple[Tensor, Sequence[Value], Sequence[AnyTensor]]:
    """A body's condition, what it carries on, and what it collects."""
    if len(results) <= carried or not isinstance(results[0], Tensor):
        need = f"a body that returns a condition and {carried} values"
        raise ops.complain("Loop", need, f"{len(results)} outputs", kind=FormatError)
    return results[0], results[1 : 1 + carried], tensors_from("Loop", results[1 + carried :])


def _added(old: Value, new: Value) -> Tensor:
    """The items that one iteration appends, stacked."""
    if not (isinstance(old, Growing) and isinstance(new, Growing) and new.origin == old.origin and new.added):
        raise ops.complain("Loop", "a body that appends to its sequence", "another")
    if len({item.shape for item in new.added}) > 1:
        raise ops.complain("Loop", "items of one shape", *(item.type for item in new.added))
    return ops.stack([codes_of(item) for item in new.added])


def _have_shape(sequence: Value, rows: Tensor) -> bool:
    if isinstance(sequence, Listed):
        return all(item.shape == rows.shape[1:] for item in sequence.items)
    return isinstance(sequence, Sliced) and sequence.item_shape == rows.shape[1:]


def _extended(sequence: Listed | Sliced, added: Tensor) -> Sliced:
    rows = ops.reshape(added, (added.shape[0] * added.shape[1], *added.shape[2:]))
    if isinstance(sequence, Sliced) or sequence.items:
        rows = ops.concat([codes_of(join(sequence, axis=0, new_axis=1)), rows])
    return Sliced(typed(rows, sequence.dtype))


def _unrolled(limit: Tensor | None, going: Tensor | None, carry: Sequence[Value], body: Subgraph) -> list[Value]:
    most = None if limit is None else static_int(limit, "a number of iterations")
    # Given a limit and no condition, the standard ignores the body's.
    heeded = going is not None or limit is None
    iterations: list[Sequence[AnyTensor]] = []
    while (most is None or len(iterations) < most) and (going is None or not heeded or static(going, "a condition")):
        if len(iterations) == MOST_ITEMS:
            raise ops.complain("Loop", f"at most {MOST_ITEMS} iterations where it must be unrolled", "more")
        number = ops.asarray(len(iterations))
        with iterating(number):
            going, carry, collected = _parts(body(number, ops.asarray(True), *carry), len(carry))
        iterations.append(collected)
    if not iterations:
        return [*carry, *map(_no_rows, body.source.outputs[1 + len(carry) :])]
    return [*carry, *(join(Listed(rows, rows[0].dtype), axis=0, new_axis=1) for rows in zip(*iterations, strict=True))]


def _no_rows(declared: Declaration) -> AnyTensor:
    """What a loop without iterations collects. Its body may make no sense then, so only the file can tell the type."""
    dtype = declared.dtype or dtypes.float32
    shape = [0, *(size if isinstance(size, int) else 0 for size in declared.shape or ())]
    return typed(ops.full(shape, 0, carrier(dtype)), dtype)
