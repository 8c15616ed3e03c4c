"""Loops: nodes that run a graph again and again, carrying values from one iteration to the next."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, TypeAlias

import numpy as np

from plait.errors import DTypeError, UnsupportedError
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import Attrs, Graph, TensorType, calls_python, quiet
from plait.ir.sizes import Size
from plait.ops import reductions
from plait.ops.checks import conform
from plait.ops.composite import cost_of
from plait.ops.elementwise import tanh, where
from plait.ops.nesting import (
    HoldsGraphs,
    Packing,
    carried_tangents,
    floats_among,
    jvp_of,
    sizes_decided_in,
    spread,
    standing_in,
    transpose_of,
)
from plait.ops.origins import Complaint, complain
from plait.ops.primitive import FLOAT, Cotangents, Example, Primitive, Site, Tangents, example
from plait.ops.shapes import expand_dims, moveaxis
from plait.ops.sources import all_batched, asarray, dense
from plait.ops.tensor import Tensor
from plait.ops.tracing import apply_all, close_over, replay

Tensors: TypeAlias = Sequence[Tensor]


class Scan(HoldsGraphs):
    """Operands: `carried` values, `mapped` ones whose leading axis has `length`, and captured ones.

    The body takes the carried values, one slice of each mapped one and the captured ones. It returns the
    next carried values, and slices that are stacked into further results.
    """

    kinds = FLOAT

    def own_operands(self, attrs: Attrs) -> int:
        return int(attrs["carried"] + attrs["mapped"])

    def infer(
        self, *operands: TensorType, body: Graph, carried: int, mapped: int, length: Size, reverse: bool, slices: Any
    ) -> tuple[TensorType, ...]:
        carry, xs, captured = _parts(operands, carried, mapped)
        assert all(x.shape[0] == length for x in xs)
        assert body.input_types == (*carry, *map(_slice_of, xs), *captured) and body.output_types == (*carry, *slices)
        return (*carry, *(TensorType(y.dtype, (length, *y.shape)) for y in slices))

    def reference(
        self,
        *operands: Array,
        body: Callable[..., Any],
        carried: int,
        mapped: int,
        length: int,
        reverse: bool,
        slices: Any,
    ) -> Any:
        carry, xs, captured = _parts(operands, carried, mapped)
        ys = [np.empty((length, *y.shape), y.dtype) for y in slices]
        for iteration in range(length)[:: -1 if reverse else 1]:
            results = body(*carry, *(x[iteration, ...] for x in xs), *captured)
            carry = results[:carried]
            for y, result in zip(ys, results[carried:], strict=True):
                y[iteration] = result
        return (*carry, *ys)

    def jvp_with_results(self, site: Site, tangents: Tangents) -> tuple[Tensors, Tangents]:
        """The loop keeps what it carried into each iteration. From that a second, linear loop repeats the body."""
        body, carried, mapped, length, reverse = _scan_attrs(site)
        carry, xs, captured = _parts(site.operands, carried, mapped)
        d_carry, d_xs, d_captured = _parts(tangents, carried, mapped)

        def remembering(carry: Tensors, x: Tensors) -> tuple[Tensors, Tensors]:
            results = replay(body, [*carry, *x, *captured])
            return results[:carried], [*carry, *results[carried:]]

        last, stacked = scan(remembering, carry, xs, length, reverse=reverse)
        history, results = stacked[:carried], [*last, *stacked[carried:]]
        varied, moving = carried_tangents(body, tangents, carried), [t is not None for t in d_xs]
        floats = floats_among(carry)

        def linear(d_carry: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
            primal, d_x = slices[: carried + mapped], slices[carried + mapped :]
            found = jvp_of(
                site, body, [*primal, *captured], [*spread(d_carry, varied), *spread(d_x, moving), *d_captured]
            )
            return list(compress(found, compress(varied, floats))), found[sum(floats) :]

        first = list(compress(map(dense, d_carry, (x.type for x in carry)), varied))
        d_last, d_ys = scan(
            linear, first, [*history, *xs, *(t for t in d_xs if t is not None)], length, reverse=reverse
        )
        return results, spread([*d_last, *d_ys], [*varied, *floats_among(results[carried:])])

    def transpose_masked(self, site: Site, cotangents: Cotangents) -> Cotangents:
        """Runs the other way. It carries the cotangents of the carried values, and sums of the captured ones'."""
        body, carried, mapped, length, reverse = _scan_attrs(site)
        carry, xs, captured = _parts(site.operands, carried, mapped)
        _, linear_xs, linear_captured = _parts(site.marked, carried, mapped)
        carry_types = [x.type for x in carry]
        slice_types = [_slice_of(x.type) for x in compress(xs, linear_xs)]
        shared_types = [x.type for x in compress(captured, linear_captured)]
        fixed = [x for x, linear in zip(xs, linear_xs, strict=True) if not linear]
        c_ys = [c for c in cotangents[carried:] if c is not None]
        packing = Packing(site, cotangents)
        totals_start = carried * packing.width

        def backward(state: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
            known = iter(slices)
            x = [_slice_of(whole.type) if linear else next(known) for whole, linear in zip(xs, linear_xs, strict=True)]
            c_y = spread(packing.unpacked(list(known)), (c is not None for c in cotangents[carried:]))
            operands = [*carry_types, *x, *site.linear_as_types[carried + mapped :]]
            found = transpose_of(site, body, operands, [*packing.unpacked(state[:totals_start]), *c_y])
            c_carry, c_x, c_captured = _parts(found, carried, len(slice_types))
            totals = packing.summed(state[totals_start:], packing.packed(c_captured, shared_types))
            return [*packing.packed(c_carry, carry_types), *totals], packing.packed(c_x, slice_types)

        last = packing.packed([*cotangents[:carried], *[None] * len(shared_types)], [*carry_types, *shared_types])
        stacked = packing.packed(c_ys, (c.value.type for c in c_ys))
        first, c_xs = map(packing.unpacked, scan(backward, last, [*fixed, *stacked], length, reverse=not reverse))
        return [*first[:carried], *spread(c_xs, linear_xs), *spread(first[carried:], linear_captured)]

    def batch(self, site: Site, size: Size) -> Tensors:
        body, carried, mapped, length, reverse = _scan_attrs(site)
        _, xs, captured = _parts(site.operands, carried, mapped)
        marked = [*[True] * carried, *site.marked[carried:]]

        def step(carry: Tensors, x: Tensors) -> tuple[Tensors, Tensors]:
            results = site.transforms.batch(body, [*carry, *x, *captured], marked, size)
            return results[:carried], results[carried:]

        xs = [moveaxis(x, 0, 1) if batched else x for x, batched in zip(xs, marked[carried:], strict=False)]
        last, ys = scan(step, all_batched(site, size)[:carried], xs, length, reverse=reverse)
        return [*last, *(moveaxis(y, 0, 1) for y in ys)]

    def cost(self, operands: Sequence[TensorType], results: Sequence[TensorType], attrs: Attrs) -> Size:
        length: Size = attrs["length"]
        return length * cost_of(attrs["body"])

    def examples(self) -> Sequence[Example]:
        def recur(h: Tensor, xs: Tensor, w: Tensor, reverse: bool) -> Tensors:
            def step(carry: Tensors, x: Tensors) -> tuple[Tensors, Tensors]:
                return [tanh(carry[0] * w + x[0]), carry[1] + 1], [carry[0] * carry[1], x[0]]

            last, ys = scan(step, [h, asarray(0)], [xs], xs.type.shape[0], reverse=reverse)
            return [*last, *ys]

        return [example(partial(recur, reverse=reverse), (3,), (n, 3), (3,)) for n, reverse in ((4, False), (5, True))]


class While(HoldsGraphs):
    """Operands: `carried` values and captured ones. The body, which takes them all and returns the next
    carried values, runs for as long as the first of those, a boolean scalar, is true."""

    kinds = FLOAT

    def own_operands(self, attrs: Attrs) -> int:
        return int(attrs["carried"])

    def infer(self, *operands: TensorType, body: Graph, carried: int) -> tuple[TensorType, ...]:
        assert operands[0] == TensorType(dtypes.bool_, ())
        assert body.input_types == operands and body.output_types == operands[:carried]
        return body.output_types

    def reference(self, *operands: Array, body: Callable[..., Any], carried: int) -> Any:
        carry = operands[:carried]
        while carry[0]:
            carry = body(*carry, *operands[carried:])
        return carry

    def jvp_with_results(self, site: Site, tangents: Tangents) -> tuple[Tensors, Tangents]:
        body, carried = site.attrs["body"], site.attrs["carried"]
        carry, captured = site.operands[:carried], site.operands[carried:]
        varied = carried_tangents(body, tangents, carried)

        def step(*state: Tensor) -> Tensors:
            d_carry = [*spread(state[carried:], varied), *tangents[carried:]]
            results, found = site.transforms.jvp(quiet(body), [*state[:carried], *captured], d_carry)
            return [*results, *compress(map(dense, found, (x.type for x in results)), varied)]

        last = while_loop(step, [*carry, *compress(map(dense, tangents, (x.type for x in carry)), varied)])
        return apply_all(self, site.operands, site.attrs), spread(last[carried:], varied)

    def transpose_masked(self, site: Site, cotangents: Cotangents) -> Cotangents:
        need = "a known number of iterations for a reverse derivative (use scan, or jvp and jacfwd)"
        raise complain("while_loop", need, "one that depends on data", kind=UnsupportedError)

    def batch(self, site: Site, size: Size) -> Tensors:
        """Runs until every member has finished. One that has repeats its last iteration, which is known to be safe."""
        body, carried = site.attrs["body"], site.attrs["carried"]
        if calls_python(body):
            return member_by_member(self, site, size)
        marked = [*[True] * carried, *site.marked[carried:]]
        first = all_batched(site, size)[:carried]
        operands = standing_in([*first, *site.operands[carried:]], marked, first[0])

        def chosen(flags: Tensor, new: Tensors, old: Tensors) -> Tensors:
            return [where(expand_dims(flags, range(1, a.ndim)), a, b) for a, b in zip(new, old, strict=True)]

        def step(_: Tensor, *state: Tensor) -> Tensors:
            results = site.transforms.batch(body, [*state[:carried], *operands[carried:]], marked, size)
            return [reductions.max(results[0]), *chosen(results[0], results, state[:carried]), *results]

        last = while_loop(step, [reductions.max(first[0]), *operands[:carried], *first])
        return chosen(first[0], last[1 + carried :], first)

    def cost(self, operands: Sequence[TensorType], results: Sequence[TensorType], attrs: Attrs) -> Size:
        """Of one iteration."""
        return cost_of(attrs["body"])

    def examples(self) -> Sequence[Example]:
        def grow(x: Tensor, rate: Tensor) -> Tensors:
            def step(_: Tensor, x: Tensor) -> Tensors:
                return [reductions.sum(x) < 40, x * (1.5 + rate * rate / 9)]

            return while_loop(step, [asarray(True), x * x + 1])

        return [example(grow, (3,), (3,))]


SCAN, WHILE = Scan("scan"), While("while")


def _parts(items: Sequence[Any], first: int, second: int) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
    return items[:first], items[first : first + second], items[first + second :]


def _scan_attrs(site: Site) -> tuple[Graph, int, int, Size, bool]:
    attrs = site.attrs
    return attrs["body"], attrs["carried"], attrs["mapped"], attrs["length"], attrs["reverse"]


def _slice_of(type: TensorType) -> TensorType:
    return TensorType(type.dtype, type.shape[1:])


def _carried_on(operation: str, new: Tensors, old: Tensors) -> list[Tensor]:
    """Requires an iteration to hand on values of the types that it was given."""
    need = "a body that returns the types that it is given"
    given = (tuple(x.type for x in side) for side in (old, new))
    if [x.dtype for x in new] != [x.dtype for x in old]:
        raise complain(operation, need, *given, kind=DTypeError)
    return [
        conform(a, b.type.shape, Complaint(operation, need, (b.type, a.type))) for a, b in zip(new, old, strict=True)
    ]


def scan(
    step: Callable[[Tensors, Tensors], tuple[Tensors, Tensors]],
    carry: Tensors,
    xs: Tensors,
    length: Size,
    *,
    reverse: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """Runs `carry, y = step(carry, x)` along the leading axis of `xs`. Returns the last carry and the ys."""
    complaint = Complaint("scan", "inputs with one length along their leading axes", (length, *(x.type for x in xs)))
    xs = [conform(x, (length, *x.type.shape[1:]), complaint) for x in xs]

    def iteration(*inputs: Tensor) -> Tensors:
        new, y = step(inputs[: len(carry)], inputs[len(carry) :])
        return [*_carried_on("scan", new, carry), *y]

    body, captured = close_over(iteration, [*(x.type for x in carry), *(_slice_of(x.type) for x in xs)])
    slices = body.output_types[len(carry) :]
    if sizes_decided_in(body, slices):
        raise complain("scan", "results of one size in every iteration", *slices)
    attrs = {
        "body": body,
        "carried": len(carry),
        "mapped": len(xs),
        "length": length,
        "reverse": reverse,
        "slices": slices,
    }
    results = apply_all(SCAN, [*carry, *xs, *captured], attrs)
    return list(results[: len(carry)]), list(results[len(carry) :])


def member_by_member(op: Primitive, site: Site, size: Size) -> Tensors:
    """A batching rule that applies `op` once for each member."""

    def step(_: Tensors, members: Tensors) -> tuple[Tensors, Tensors]:
        each = iter(members)
        operands = [next(each) if batched else x for x, batched in zip(site.operands, site.marked, strict=True)]
        return [], apply_all(op, operands, site.attrs)

    return scan(step, [], list(compress(site.operands, site.marked)), size)[1]


def while_loop(step: Callable[..., Tensors], carry: Tensors) -> list[Tensor]:
    """Runs `carry = step(*carry)` for as long as `carry[0]`, a boolean scalar, is true."""
    body, captured = close_over(lambda *old: _carried_on("while_loop", step(*old), carry), [x.type for x in carry])
    return list(apply_all(WHILE, [*carry, *captured], {"body": body, "carried": len(carry)}))
