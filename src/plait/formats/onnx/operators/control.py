"""Identity, If and Scan. What a Scan carries must keep its shape, as in onnxruntime."""

from collections.abc import Sequence
from itertools import chain

from plait import ops
from plait.errors import FormatError, UnsupportedError
from plait.formats.onnx.operators.windows import Ints
from plait.formats.source.arguments import checked_lengths, require_length, require_rank
from plait.formats.source.branching import branch
from plait.formats.source.converters import Subgraph, converts, tensors_from
from plait.formats.source.draws import draws, iterating
from plait.formats.source.values import AnyTensor, Value, codes_of, typed
from plait.ir import sizes
from plait.ir.dtypes import DType
from plait.ops import Tensor
from plait.ops.loops import Tensors


@converts("Identity")
def identity(x: Value) -> Value:
    return x


@converts("If")
def conditional(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    return branch(condition, then_branch, else_branch)


def _carried(operation: str, results: Tensors, old: Tensors) -> tuple[Tensors, Tensors]:
    """Splits a body's results into what is carried on and what is collected."""
    if len(results) < len(old):
        raise ops.complain(operation, f"a body that returns {len(old)} values", len(results), kind=FormatError)
    for a, b in zip(old, results, strict=False):
        if a.ndim != b.ndim or False in map(sizes.equal, a.shape, b.shape):
            need = "each carried value to keep its shape"
            raise ops.complain(operation, need, a.type, b.type, kind=UnsupportedError)
    return results[: len(old)], results[len(old) :]


@converts("Scan", since=8)
def batched_scan(
    lengths: Tensor | None, *operands: AnyTensor, body: Subgraph, num_scan_inputs: int, directions: Ints = None
) -> list[AnyTensor]:
    """Every operand has a leading batch axis. What is collected past a member's length is zeros."""
    carried = len(operands) - num_scan_inputs
    if not 0 <= carried < len(operands):
        raise ops.complain("Scan", f"num_scan_inputs from 1 to {len(operands)}", num_scan_inputs, kind=FormatError)
    require_rank("Scan", codes_of(operands[-1]), 2)
    batch, most = operands[-1].shape[:2]
    flat, steps = _OnCodes(body, operands), ops.iota(most)

    def member(_: Tensors, own: Tensors) -> tuple[Tensors, Tensors]:
        number, length, *own = own
        carry = own[:carried]
        reversal = ops.where(steps < length, length - 1 - steps, steps)
        settings = _with_settings(own[carried:], None, directions)
        rows = [ops.take(x, reversal) if backwards else x for x, _, backwards in settings]

        def iteration(old: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
            with iterating(number, row[0]):
                new, collected = _carried("Scan", flat(*old, *row[1:]), old)
            live = row[0] < length
            kept = [ops.where(live, a, b) for a, b in zip(new, old, strict=True)]
            return kept, [ops.where(live, y, ops.asarray(0, y.dtype)) for y in collected]

        return [], list(chain(*ops.scan(iteration, carry, [steps, *rows], most)))

    lengths = ops.full([batch], most) if lengths is None else checked_lengths("Scan", "sequence_lens", lengths, most)
    members = [ops.iota(batch), lengths, *map(codes_of, operands)]
    return flat.typed(ops.scan(member, [], members, batch)[1])


class _OnCodes:
    """The body of a Scan as a function of Tensors."""

    def __init__(self, body: Subgraph, operands: Sequence[AnyTensor]) -> None:
        self._body, self._inputs = body, [x.dtype for x in operands]
        self._outputs: list[DType] = []

    def __call__(self, *codes: Tensor) -> Tensors:
        results = tensors_from("Scan", self._body(*map(typed, codes, self._inputs)))
        self._outputs = [y.dtype for y in results]
        return [codes_of(y) for y in results]

    def typed(self, results: Tensors) -> list[AnyTensor]:
        return list(map(typed, results, self._outputs))


@converts("Scan", since=9)
def scan(
    *operands: AnyTensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
) -> list[AnyTensor]:
    if not 1 <= num_scan_inputs <= len(operands):
        raise ops.complain("Scan", f"num_scan_inputs from 1 to {len(operands)}", num_scan_inputs, kind=FormatError)
    flat, codes = _OnCodes(body, operands), [codes_of(x) for x in operands]
    carry, scanned = codes[:-num_scan_inputs], codes[-num_scan_inputs:]
    rows = [
        _directed(ops.moveaxis(x, axis, 0), backwards)
        for x, axis, backwards in _with_settings(scanned, scan_input_axes, scan_input_directions)
    ]
    length = rows[0].shape[0]
    counters = [ops.iota(length)] if draws(body.source) else []

    def step(old: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
        with iterating(*row[num_scan_inputs:]):
            return _carried("Scan", flat(*old, *row[:num_scan_inputs]), old)

    last, stacked = ops.scan(step, carry, [*rows, *counters], length)
    settings = _with_settings(stacked, scan_output_axes, scan_output_directions)
    return flat.typed([*last, *(ops.moveaxis(_directed(y, backwards), 0, axis) for y, axis, backwards in settings)])


def _with_settings(tensors: Tensors, axes: Ints, directions: Ints) -> list[tuple[Tensor, int, int]]:
    axes, directions = axes or [0] * len(tensors), directions or [0] * len(tensors)
    require_length("Scan", "axes", axes, len(tensors))
    require_length("Scan", "directions", directions, len(tensors))
    return list(zip(tensors, axes, directions, strict=True))


def _directed(x: Tensor, backwards: int) -> Tensor:
    return ops.flip(x, 0) if backwards else x
