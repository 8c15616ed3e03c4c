"""Loop. It is compiled once, whatever its number of iterations and however the shapes in it change.

- With a known number of iterations and fixed shapes it is a `scan`, which has every derivative and streams.
- Otherwise it is a `dynamic_while`.
- What the body only appends to, a scan output or a sequence, is collected. Any other sequence is carried as a `Ragged`.
- If a value changes rank or kind in the first iteration, that one is peeled off. The last resort is to unroll them all.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from plait import ops
from plait.errors import DTypeError, FormatError, UnsupportedError
from plait.formats.onnx.operators.sequences import MOST_ITEMS, AnySequence, as_ragged, extended, join
from plait.formats.source import ragged
from plait.formats.source.arguments import NotYetKnownError, static, static_int
from plait.formats.source.branching import branch, on_each_side
from plait.formats.source.converters import Subgraph, converts, tensors_from
from plait.formats.source.draws import iterating
from plait.formats.source.element_types import carrier
from plait.formats.source.graph import Declaration, SourceGraph
from plait.formats.source.values import (
    AnyTensor,
    Either,
    Growing,
    Listed,
    Ragged,
    Sliced,
    Value,
    codes_of,
    described,
    flattened,
    structure_of,
    typed,
    unflattened,
    with_leaves,
)
from plait.ir import dtypes, sizes
from plait.ir.dtypes import DType
from plait.ir.graph import TensorType
from plait.ir.sizes import Symbol
from plait.ops import Tensor
from plait.ops.loops import Tensors
from plait.ops.tracing import Trace


class _StructureChangesError(Exception):
    """A carried value changes its rank or kind. It is no `Error`, which a branch would leave to the run."""


class _Widen(Exception):
    """The loop must be built again, with one of its sequences as a `Ragged` that has these sizes in common."""

    def __init__(self, position: int, common: ragged.Common) -> None:
        self.position, self.common = position, common


@converts("Loop")
def loop(
    limit: Tensor | None = None, condition: Tensor | None = None, *carry: Value, body: Subgraph
) -> Sequence[Value]:
    if len(body.source.outputs) <= len(carry):
        need = f"a body that returns a condition and {len(carry)} values"
        raise ops.complain("Loop", need, f"{len(body.source.outputs)} outputs", kind=FormatError)
    form = _Loop(body, limit, condition)
    # Each scan output is a sequence that starts empty, and is stacked at the end.
    empty = [Listed((), item.dtype or dtypes.float32) for item in body.source.outputs[1 + len(carry) :]]
    state = [*carry, *empty]
    last: Sequence[Value]
    try:
        try:
            last = form.rolled(0, form.going, state)
        except _StructureChangesError:
            last = branch(form.going & (form.most > 0), partial(form.peeled, state), lambda: state)
    except (NotYetKnownError, _StructureChangesError) as error:
        try:
            last = form.unrolled(state, error)
        except NotYetKnownError as undecided:
            undecided.args = (f"{undecided}\n  The loop must be unrolled: {error}",)
            raise undecided from None
    collected = zip(last[len(carry) :], body.source.outputs[1 + len(carry) :], strict=True)
    return [*last[: len(carry)], *(on_each_side(partial(_stacked, item), [x])[0] for x, item in collected)]


def _stacked(declared: Declaration, rows: AnySequence) -> list[AnyTensor]:
    if isinstance(rows, Ragged):
        return [ragged.joined(rows, 0, new_axis=True)]
    if isinstance(rows, Sliced) or rows.items:
        return [join(rows, axis=0, new_axis=1)]
    # Without an iteration the body may make no sense, so only the file can tell the type.
    shape = [0, *(size if isinstance(size, int) else 0 for size in declared.shape or ())]
    return [typed(ops.full(shape, 0, carrier(rows.dtype)), rows.dtype)]


class _Loop:
    """Its state is what the body carries, and then a sequence for each scan output."""

    def __init__(self, body: Subgraph, limit: Tensor | None, condition: Tensor | None) -> None:
        self._body, self._carried = body, len(body.source.inputs) - 2
        self._limit, self._has_condition = limit, condition is not None
        self.most = ops.asarray(dtypes.limits(dtypes.int64)[1]) if limit is None else ops.reshape(limit, ())
        self.going = ops.asarray(True) if condition is None else ops.reshape(condition, ())

    def iterate(self, number: Tensor, state: Sequence[Value]) -> tuple[Tensor, list[Value]]:
        """Whether the body wants to go on, and the next state."""
        # As in onnxruntime, the counter and the condition are vectors for a body that declares them so.
        own = zip((number, ops.asarray(True)), self._body.source.inputs, strict=False)
        counters = [x[None] if declared.shape else x for x, declared in own]
        with iterating(number):
            again, *results = self._body(*counters, *state[: self._carried])

        def as_flag(x: Value) -> list[Tensor]:
            if not isinstance(x, Tensor):
                raise ops.complain("Loop", "a body that returns a condition first", described(x), kind=FormatError)
            return [ops.as_predicate(x)]

        def appended(rows: AnySequence | Growing, row: Value) -> list[Value]:
            return [extended(rows, *tensors_from("Loop", [row]))]

        pairs = zip(state[self._carried :], results[self._carried :], strict=True)
        state = [*results[: self._carried], *(on_each_side(appended, pair)[0] for pair in pairs)]
        # Given a limit and no condition, the standard ignores the body's.
        if self._limit is not None and not self._has_condition:
            return ops.asarray(True), state
        flag: Any = on_each_side(as_flag, [again])[0]
        return flag, state

    def peeled(self, state: Sequence[Value]) -> list[Value]:
        again, state = self.iterate(ops.asarray(0), state)
        return on_each_side(lambda *state: self.rolled(1, again, state), state)

    def rolled(self, start: int, going: Tensor, first: Sequence[Value]) -> list[Value]:
        """The last state, from that before the iteration numbered `start`."""
        state: list[Any] = list(first)
        while True:
            try:
                return self._rolled(start, going, _FlatBody(self, state, self._collects(state)))
            except _Widen as wider:
                state[wider.position] = as_ragged(state[wider.position], wider.common)

    def _collects(self, state: Sequence[Value]) -> list[bool]:
        graph = self._body.source
        return [
            i >= self._carried
            or (isinstance(x, AnySequence) and _appends(graph, {graph.inputs[2 + i].name}) == {1 + i})
            for i, x in enumerate(state)
        ]

    def _rolled(self, start: int, going: Tensor, body: "_FlatBody") -> list[Value]:
        if self._limit is not None and self._is_scan(body):
            trips = ops.as_size(ops.where(going, ops.maximum(self.most, start) - start, 0), "trips")

            def counted(carry: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
                # The number is carried, since a list of them all would take memory for each trip.
                _, new, pieces = body(carry[0], carry[1:])
                return [carry[0] + 1, *new], pieces

            (_, *last), stacked = ops.scan(counted, [ops.asarray(start), *body.first], [], trips)
            return body.results(last, [ops.reshape(y, (trips * y.shape[1], *y.shape[2:])) for y in stacked])

        def step(carry: Tensors) -> tuple[Tensors, Tensors]:
            _, number, *old = carry
            again, new, pieces = body(number, old)
            return [again & (number + 1 < self.most), number + 1, *new], pieces

        last, joined = ops.dynamic_while(step, [going & (self.most > start), ops.asarray(start), *body.first])
        return body.results(last[2:], joined)

    def _is_scan(self, body: "_FlatBody") -> bool:
        """Whether the body never ends the loop, and keeps every size."""
        mark = Symbol("mark")
        with Trace() as trial:
            again, new, pieces = body(trial.input(self.most.type), [trial.input(x.type) for x in body.first])
            kept = (all(map(trial.knows_equal, a.shape, b.shape)) for a, b in zip(body.first, new, strict=True))
            return bool(ops.known(again)) and all(kept) and all(sizes.is_older(y.shape[0], mark) for y in pieces)

    def unrolled(self, state: Sequence[Value], reason: Exception) -> Sequence[Value]:
        most = None if self._limit is None else static_int(self._limit, "a number of iterations")
        going = self.going
        for number in range(MOST_ITEMS + 1):
            if (most is not None and number >= most) or not static(going, "a condition"):
                return state
            going, state = self.iterate(ops.asarray(number), state)
        raise UnsupportedError(
            f"{reason}\n  So the loop must be unrolled, which at most {MOST_ITEMS} iterations can be."
        )


def _appends(graph: SourceGraph, names: set[str]) -> set[int] | None:
    """The outputs that hold the sequence of one of `names`, if all that the graph does to it is to append."""
    names = set(names)
    for node in graph.nodes:
        uses = [name in names for name in node.inputs]
        inner = [_appends(subgraph, names) for subgraph in node.subgraphs.values()]
        if (node.domain, node.op_type, uses) in (("", "Identity", [True]), ("", "SequenceInsert", [True, False])):
            names.update(node.outputs)
        elif node.op_type == "If" and len(inner) == 2 and inner[0] is not None and inner[0] == inner[1]:
            names.update(name for position, name in enumerate(node.outputs) if position in inner[0])
        elif any(uses) or any(reached != set() for reached in inner):
            return None
    return {position for position, item in enumerate(graph.outputs) if item.name in names}


class _Collected(NamedTuple):
    """How items leave the body: stacked, or as the two pieces of a `Ragged` with these `common` sizes."""

    dtype: DType
    common: ragged.Common | None


class _FlatBody:
    """The body as a function of Tensors: from the carried ones to a condition, the next ones, and pieces."""

    def __init__(self, loop: _Loop, state: Sequence[Value], collects: Sequence[bool]) -> None:
        self._loop, self._state, self._collects = loop, state, collects
        self.first, self._forms = flattened(
            x for x, is_collected in zip(state, collects, strict=True) if not is_collected
        )
        self._collected: dict[int, _Collected] = {}
        self._mark = Symbol("mark")

    def __call__(self, number: Tensor, tensors: Tensors) -> tuple[Tensor, Tensors, Tensors]:
        carried = iter(unflattened(tensors, self._forms))
        old: list[Any] = [
            Growing((), x.dtype) if is_collected and isinstance(x, AnySequence) else next(carried)
            for x, is_collected in zip(self._state, self._collects, strict=True)
        ]
        again, new = self._loop.iterate(number, old)
        self._collected = {}
        pieces = [y for i, x in enumerate(new) if self._collects[i] for y in self._pieces(i, x)]
        kept = [self._like(i, old[i], x) for i, x in enumerate(new) if not self._collects[i]]
        return again, flattened(kept)[0], pieces

    def _like(self, position: int, old: Value, new: Value) -> Value:
        """`new` with the structure of `old`."""
        if structure_of(new) == structure_of(old):
            return new
        if not all(isinstance(x, AnySequence) for x in (old, *_options(new))):
            need = "each carried value to keep its rank and type from its second iteration on"
            raise _StructureChangesError(str(ops.complain("Loop", need, described(old), described(new))))
        sequences: list[Any] = [old, *_options(new)]
        common = ragged.common_sizes(shape for x in sequences for shape in _item_shapes(x))
        if not isinstance(old, Ragged) or old.common != common:
            raise _Widen(position, common)
        return on_each_side(lambda x: [as_ragged(x, common)], [new])[0]

    def _pieces(self, position: int, grown: Value) -> list[Any]:
        options: list[Any] = _options(grown)
        items = [item for x in options for item in x.added]
        if not items:
            return []
        dtype, shapes = items[0].dtype, {item.shape for item in items}
        if any(item.dtype != dtype for item in items):
            raise ops.complain("Loop", "items of one element type", *(item.type for item in items), kind=DTypeError)
        if len(shapes) == 1 and all(sizes.is_older(n, self._mark) for n in items[0].shape):
            self._collected[position] = _Collected(dtype, None)
            nothing = ops.full((0, *items[0].shape), 0, carrier(dtype))
            return on_each_side(lambda x: [ops.stack(list(map(codes_of, x.added))) if x.added else nothing], [grown])
        common = ragged.common_sizes(shapes)
        self._collected[position] = _Collected(dtype, common)
        return on_each_side(
            lambda x: ragged.pieces_of(list(map(codes_of, x.added)), len(common), carrier(dtype)), [grown]
        )

    def results(self, last: Tensors, joined: Tensors) -> list[Value]:
        carried, pieces = iter(unflattened(last, self._forms)), iter(joined)
        state: list[Any] = [
            x if is_collected else next(carried) for x, is_collected in zip(self._state, self._collects, strict=True)
        ]
        for position, (dtype, common) in self._collected.items():
            elements = typed(next(pieces), dtype)
            more = Sliced(elements) if common is None else ragged.from_pieces(elements, next(pieces), common)
            state[position] = extended(state[position], more)
        return state


def _options(value: Value) -> list[Value]:
    """What it may be, for a look at the types."""
    if not isinstance(value, Either):
        return [value]
    return [
        x
        for option in value.options
        for x in _options(with_leaves(lambda x: Tensor(TensorType(x.dtype, x.shape[1:])), option))
    ]


def _item_shapes(sequence: AnySequence) -> Iterable[ragged.Common]:
    return [item.shape for item in sequence.items] if isinstance(sequence, Listed) else [sequence.common]
