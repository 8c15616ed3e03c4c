"""A while loop whose values change size, as a decoder's KV cache does, and which collects what it yields.

It is compiled once. The sizes that change are symbols of its body, which each iteration binds anew.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from plait.errors import DTypeError, UnsupportedError
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Attrs, Graph, TensorType, quiet, with_sizes
from plait.ir.sizes import Size, Symbol
from plait.ops import forward, reductions
from plait.ops.checks import as_size, conform, retype
from plait.ops.composite import cost_of
from plait.ops.loops import WHILE, Tensors, scan, while_loop
from plait.ops.nesting import HoldsGraphs, sizes_decided_in
from plait.ops.origins import Complaint, complain
from plait.ops.primitive import FLOAT, Example, Site, Tangents, example
from plait.ops.shapes import reshape
from plait.ops.slicing import concat
from plait.ops.sources import asarray, full
from plait.ops.tensor import Tensor
from plait.ops.tracing import Closure, Trace, apply_all, current_trace, instantiate, known

#: From the carried values to the next ones, and to what the iteration yields.
Step: TypeAlias = Callable[[Tensors], tuple[Tensors, Tensors]]
#: The most iterations that a transform writes out one by one.
MOST_UNROLLED = 4096


class DynamicWhile(HoldsGraphs):
    """Operands: `carried` values that keep their size, of which the first says whether to go on; `resized` ones that
    need not; and captured ones.

    The body takes them all. It returns the next values, and then pieces, which are joined along their leading axis
    into further results. `types` has a new symbol for each size that only the run can tell.
    """

    kinds = FLOAT
    binds_sizes = True

    def own_operands(self, attrs: Attrs) -> int:
        return int(attrs["carried"] + attrs["resized"])

    def infer(
        self, *operands: TensorType, body: Graph, carried: int, resized: int, types: tuple[TensorType, ...]
    ) -> tuple[TensorType, ...]:
        assert operands[0] == TensorType(dtypes.bool_, ()) and len(body.outputs) == len(types)
        assert operands[:carried] == body.input_types[:carried] == body.output_types[:carried] == types[:carried]
        assert operands[carried + resized :] == body.input_types[carried + resized :]
        return types

    def new_symbols(self, attrs: Attrs) -> Iterable[Symbol]:
        lengths = (y.shape[0] for y in attrs["types"][self.own_operands(attrs) :])
        return [*(symbol for size in resized_axes(attrs) for symbol in (size.inner, size.outer)), *lengths]

    def reference(self, *operands: Array, body: Callable[..., Any], carried: int, resized: int, types: Any) -> Any:
        count = carried + resized
        carry, pieces = operands[:count], [[np.empty((0, *y.shape[1:]), y.dtype)] for y in types[count:]]
        while carry[0]:
            results = body(*carry, *operands[count:])
            carry = results[:count]
            for earlier, piece in zip(pieces, results[count:], strict=True):
                earlier.append(piece)
        return (*carry, *map(np.concatenate, pieces))

    def jvp_with_results(self, site: Site, tangents: Tangents) -> tuple[Tensors, Tangents]:
        return site.transforms.jvp(static_form(site.operands, site.attrs), site.operands, tangents)

    def batch(self, site: Site, size: Size) -> Tensors:
        members = [
            type if is_batched else x
            for x, type, is_batched in zip(site.operands, site.member_types, site.marked, strict=True)
        ]
        return site.transforms.batch(static_form(members, site.attrs), site.operands, site.marked, size)

    def cost(self, operands: Sequence[TensorType], results: Sequence[TensorType], attrs: Attrs) -> Size:
        """Of the first iteration."""
        return cost_of(instantiate(attrs["body"], operands))

    def examples(self) -> Sequence[Example]:
        def grow(x: Tensor) -> Tensors:
            def step(carry: Tensors) -> tuple[Tensors, Tensors]:
                _, count, grown = carry
                return [count < 2, count + 1, concat([grown, x * reductions.sum(grown)])], [grown[::2]]

            last, pieces = dynamic_while(step, [asarray(True), asarray(0), x[:1]])
            return [last[2], *pieces]

        return [example(grow, (3,))]


DYNAMIC_WHILE = DynamicWhile("dynamic_while")


class Resized(NamedTuple):
    """One size of a carried value that changes."""

    position: int
    axis: int
    #: What it is called in the body and after the loop.
    inner: Symbol
    outer: Symbol


def resized_axes(attrs: Attrs) -> list[Resized]:
    inputs, types, first = attrs["body"].input_types, attrs["types"], attrs["carried"]
    return [
        Resized(position, axis, inner, outer)
        for position in range(first, first + attrs["resized"])
        for axis, (inner, outer) in enumerate(zip(inputs[position].shape, types[position].shape, strict=True))
        if inner != outer
    ]


def dynamic_while(step: Step, carry: Tensors) -> tuple[list[Tensor], list[Tensor]]:
    """Runs `carry, pieces = step(carry)` while `carry[0]` is true. Returns the last carry, and the joined pieces.

    Carried values keep their rank. A piece may have any length, but its other sizes must be known outside the loop.
    `step` is traced until it is known which sizes change, and its last call is the one that counts.
    """
    inputs = [x.type for x in carry]
    while not isinstance(traced := _traced(step, carry, inputs), Closure):
        inputs = traced
    graph, count = traced.graph, len(carry)
    order = sorted(range(count), key=lambda i: inputs[i] != carry[i].type)
    carried = sum(type == x.type for type, x in zip(inputs, carry, strict=True))
    body = Graph(
        (*(graph.inputs[i] for i in order), *graph.inputs[count:]),
        graph.nodes,
        (*(graph.outputs[i] for i in order), *graph.outputs[count:]),
    )
    operands, pieces = [*(carry[i] for i in order), *traced.captured], graph.output_types[count:]
    if carried == count and not pieces:
        return list(apply_all(WHILE, operands, {"body": body, "carried": count})), []
    inner = sizes.symbols_in(n for type in inputs for n in type.shape)
    inner -= sizes.symbols_in(n for x in carry for n in x.type.shape)
    rests = [TensorType(y.dtype, y.shape[1:]) for y in pieces]
    if sizes_decided_in(body, rests) or inner & sizes.symbols_in(n for y in rests for n in y.shape):
        raise complain("a loop", "pieces that differ only in their length", *pieces)
    outer = {symbol: Symbol("n", from_data=True) for symbol in sizes.in_order(inner)}
    joined = (TensorType(y.dtype, (Symbol("n", from_data=True), *y.shape)) for y in rests)
    types = (*with_sizes(body.input_types[:count], outer), *joined)
    attrs = {"body": body, "carried": carried, "resized": count - carried, "types": types}
    trace = current_trace()
    if (trace is None or trace.eager) and all(x._has_elements for x in operands):
        # Python may look at the results, so their sizes have to be numbers.
        results: Tensors = forward.inline(static_form(operands, attrs), operands)
    else:
        results = apply_all(DYNAMIC_WHILE, operands, attrs)
    return [results[order.index(i)] for i in range(count)], list(results[count:])


def _traced(step: Step, carry: Tensors, inputs: Sequence[TensorType]) -> Closure | list[TensorType]:
    """The body for these inputs, or if it changes a size that they take to be fixed, inputs with a symbol for that."""
    with Trace() as trace:
        new, pieces = step([trace.input(type) for type in inputs])
        if [(x.dtype, x.ndim) for x in new] != [(type.dtype, type.ndim) for type in inputs]:
            need = "a body that returns the element types and ranks that it is given"
            raise complain("a loop", need, tuple(inputs), tuple(x.type for x in new), kind=DTypeError)
        wider, outputs = [], []
        for first, given, made in zip(carry, inputs, new, strict=True):
            axes = list(zip(first.type.shape, given.shape, made.type.shape, strict=True))
            shape = (
                old if old != start or trace.knows_equal(old, now) else Symbol("n", from_data=True)
                for start, old, now in axes
            )
            wider.append(TensorType(given.dtype, tuple(shape)))
            outputs.append((made, tuple(old if old == start else now for start, old, now in axes)))
        if wider != inputs:
            return wider
        return trace.closure([*(retype(x, shape) for x, shape in outputs), *pieces])


def static_form(operands: Sequence[Tensor | TensorType], attrs: Attrs) -> Graph:
    """The loop as nodes that have rules for the transforms.

    It is unrolled if its conditions are known already. Otherwise it becomes a scan, whose sizes must not change.
    """
    with Trace(nested=False) as trace:
        inputs = [trace.input(x) if isinstance(x, TensorType) else trace.input(x.type, known(x)) for x in operands]
        if (results := _unrolled(inputs, attrs)) is not None:
            return trace.finish(results)
    with Trace(nested=False) as trace:
        return trace.finish(_as_scan([trace.input(x.type) for x in inputs], attrs))


def _iterate(body: Graph, operands: Tensors) -> list[Tensor]:
    results: list[Tensor] = forward.inline(instantiate(body, [x.type for x in operands]), operands)
    return results


def _unrolled(operands: Tensors, attrs: Attrs) -> Tensors | None:
    count = DYNAMIC_WHILE.own_operands(attrs)
    carry, pieces = operands[:count], [[full((0, *y.shape[1:]), 0, y.dtype)] for y in attrs["types"][count:]]
    for _ in range(MOST_UNROLLED):
        if (going := known(carry[0])) is None:
            break
        if not going:
            return [*carry, *map(concat, pieces)]
        results = _iterate(attrs["body"], [*carry, *operands[count:]])
        carry = results[:count]
        for earlier, piece in zip(pieces, results[count:], strict=True):
            earlier.append(piece)
    return None


def _as_scan(operands: Tensors, attrs: Attrs) -> Tensors:
    """A scan needs its length beforehand, so the loop runs twice."""
    count, body = DYNAMIC_WHILE.own_operands(attrs), attrs["body"]
    first, captured = operands[:count], operands[count:]

    def like(results: Tensors, types: Sequence[TensorType]) -> list[Tensor]:
        need = "a constant number of iterations, or sizes that stay the same in each"
        complaints = (
            Complaint("the derivative or vmap of a loop", need, (x.type, type), UnsupportedError)
            for x, type in zip(results, types, strict=False)
        )
        return list(map(conform, results, (type.shape for type in types), complaints))

    def counting(going: Tensor, trips: Tensor, *rest: Tensor) -> Tensors:
        going, *new = like(_iterate(quiet(body), [going, *rest, *captured]), types[:count])
        return [going, trips + 1, *new]

    def collecting(carry: Tensors, _: Tensors) -> tuple[Tensors, Tensors]:
        results = like(_iterate(body, [*carry, *captured]), types)
        return results[:count], results[count:]

    # Only the first iteration can tell a length that the body takes from data.
    sample = quiet(instantiate(body, [x.type for x in operands]))
    pieces = sample.output_types[count:]
    if sizes_decided_in(sample, pieces):
        pieces = [y.type for y in _iterate(sample, operands)[count:]]
    types = [*(x.type for x in first), *pieces]
    trips = as_size(while_loop(counting, [first[0], asarray(0), *first[1:]])[1], "trips")
    last, stacked = scan(collecting, first, [], trips)
    return [*last, *(reshape(y, (trips * y.type.shape[1], *y.type.shape[2:])) for y in stacked)]
