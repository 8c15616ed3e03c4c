"""Operators that treat each frame by itself. Their axis maps say where time goes."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from plait import ops
from plait.ir import sizes
from plait.ir.graph import Node, TensorType, all_symbols, map_attr, rebuilt, subgraphs
from plait.ir.sizes import Size, Symbol
from plait.ops import Tensor
from plait.ops.axes import replaced, touched
from plait.ops.checks import CHECK, RETYPE, retype
from plait.ops.composite import Composite
from plait.ops.convolution import CONV
from plait.ops.gathering import CHECK_INDEX, TAKE
from plait.ops.linear import MATMUL
from plait.ops.loops import SCAN
from plait.ops.nesting import HoldsGraphs
from plait.ops.primitive import Primitive
from plait.ops.shapes import BROADCAST, RESHAPE, TRANSPOSE
from plait.ops.tracing import apply_all
from plait.ops.windows import FOLD, UNFOLD
from plait.transforms.streaming.signals import Frames, Signal, Time, derived, refusal
from plait.transforms.streaming.step import Step


def timed_axes(type: TensorType, total: Symbol) -> list[int]:
    return [axis for axis, size in enumerate(type.shape) if total in sizes.symbols_in([size])]


def is_framewise(node: Node, total: Symbol) -> bool:
    """Whether no frame of a result depends on another frame, or on where it lies."""
    op, types = node.op, [value.type for value in node.operands]
    if op in (RESHAPE, TRANSPOSE, BROADCAST, RETYPE):
        return True
    if op is MATMUL:
        return types[0].ndim - 1 not in timed_axes(types[0], total)
    if op is CONV:
        return timed_axes(types[0], total) in ([], [0]) and timed_axes(node.types[0], total) in ([], [0])
    if op is FOLD:
        return {node.attrs["axis"], node.attrs["axis"] + 1}.isdisjoint(timed_axes(types[0], total))
    if isinstance(op, Composite | HoldsGraphs):
        return _holds_framewise(node, total)
    if not isinstance(op, Primitive) or not op.aligned:
        return False
    along = set(touched(node.attrs.get("axes", ())))
    seen = types[:1] if op in (TAKE, UNFOLD) else [*types, *node.types]
    return all(along.isdisjoint(timed_axes(type, total)) for type in seen)


def _holds_framewise(node: Node, total: Symbol) -> bool:
    types = [value.type for value in node.operands]
    if node.op is SCAN and total in sizes.symbols_in([node.attrs["length"]]):
        return False
    graphs = [node.op.expansion(types, node.attrs)] if isinstance(node.op, Composite) else subgraphs(node)
    inner = [inner for graph in graphs for inner in graph.nodes if inner.op is not CHECK]
    every = [*types, *(type for each in inner for type in each.types)]
    found = [[type.shape[axis] for axis in timed_axes(type, total)] for type in every]
    # With one length throughout, time cannot have been merged with another axis, or met itself.
    return len({size for each in found for size in each}) == max(map(len, found)) == 1 and all(
        is_framewise(each, total) or not mentions(each, total) for each in inner
    )


def mentions(node: Node, total: Symbol) -> bool:
    return total in all_symbols(node) or any(timed_axes(value.type, total) for value in node.operands)


def framewise(step: Step, node: Node, operands: Sequence[Signal]) -> list[Signal]:
    if node.op is RESHAPE:
        return [_reshaped(step, node, operands[0])]
    if any(x.lag is not None for x in operands):
        raise refusal("each frame would need something that is known only at the end of the signal")
    if isinstance(node.op, Composite | HoldsGraphs):
        return _through_graphs(step, node, operands)
    #: For each time of each operand, the axis of the result that it becomes.
    places = [[_result_axis(node, time.axis) for time in x.times] for x in operands]
    times = [
        _met(
            step, node.result.type, axis, [t for x, at in zip(operands, places, strict=True) for t in _at(x, at, axis)]
        )
        for axis in timed_axes(node.result.type, step.total)
    ]
    if not {axis for at in places for axis in at} <= {time.axis for time in times}:
        raise refusal("it needs the signal to have a fixed length")

    def read(*frames: Frames) -> Tensor:
        wanted = {time.axis: (time, each) for time, each in zip(times, frames, strict=True)}
        tensors = [_read_as(x, [wanted[axis] for axis in at]) for x, at in zip(operands, places, strict=True)]
        attrs = dict(node.attrs)
        if node.op is RETYPE:
            shape = [tensors[0].shape[a] if a in wanted else n for a, n in enumerate(node.result.type.shape)]
            return retype(tensors[0], tuple(shape))
        if node.op is CHECK_INDEX:
            attrs["length"] = step.so_far(attrs["length"])
            for time, each in wanted.values():
                tensors = [step.masked(tensors[0], time, each, 0)]
        for axis, (time, each) in wanted.items() if node.op in (BROADCAST, TAKE) else ():
            if (entry := attrs["axes"][axis]) is not None:
                attrs["axes"] = replaced(attrs["axes"], axis, entry._replace(size=time.extent(each)))
        return apply_all(node.op, tensors, attrs)[0]

    return [derived(operands, times, read)]


def _at(signal: Signal, places: Sequence[int], axis: int) -> list[Time]:
    return [time for time, place in zip(signal.times, places, strict=True) if place == axis]


def _result_axis(node: Node, axis: int) -> int:
    if node.op is TRANSPOSE:
        return int(node.attrs["order"].index(axis))
    if node.op is UNFOLD:
        return axis + (axis > touched(node.attrs["axes"])[0])
    return axis - (node.op is FOLD and axis > node.attrs["axis"])


def _met(step: Step, type: TensorType, axis: int, times: Sequence[Time]) -> Time:
    """Paths that meet wait for the latest. With no path at all, a broadcast is making the axis."""
    size, real = type.shape[axis], [time for time in times if not time.uniform]
    if not real:
        length = sizes.substitute(size, dict.fromkeys(sizes.symbols_in([size]) - {step.total}, 1))
        outer = sizes.exact_quotient(size, length)
        length, outer = (size, 1) if outer is None else (length, outer)
        return step.time(axis, length)._replace(outer=outer, uniform=True)
    if len({(time.rate, time.outer, time.inner) for time in real}) > 1:
        raise refusal("it joins signals whose frames do not match")
    first, own = real[0], sizes.exact_quotient(size, real[0].outer * real[0].inner)
    time = step.time(axis, first.length if own is None else own, max(time.delay for time in real))
    if time.rate != first.rate:
        raise refusal(f"it needs a length of {first.length} to equal one of {time.length}")
    return time._replace(outer=first.outer, inner=first.inner)


def _read_as(signal: Signal, wanted: Sequence[tuple[Time, Frames]]) -> Tensor:
    return signal.read(
        *(
            Frames(0, time.extent(frames) // own.outer) if own.uniform else frames
            for own, (time, frames) in zip(signal.times, wanted, strict=True)
        )
    )


def _through_graphs(step: Step, node: Node, operands: Sequence[Signal]) -> list[Signal]:
    """The node stays whole, with one length replaced by another throughout."""
    times = [time for x in operands for time in x.times]
    size = next(v.type.shape[x.time.axis] for v, x in zip(node.operands, operands, strict=True) if x.times)
    results: dict[Frames, Sequence[Tensor]] = {}

    def is_kept(inner: Node) -> bool:
        return inner.op is not CHECK or not mentions(inner, step.total)

    def respelt(attr: Any, extent: Size) -> Any:
        return map_attr(
            attr,
            lambda old: extent if old == size else old,
            lambda g: rebuilt(g, lambda a: respelt(a, extent), is_kept),
        )

    def result(position: int, type: TensorType) -> Signal:
        if not (axes := timed_axes(type, step.total)):
            raise refusal("it has a result that time does not run through, beside others that it does")
        time = _met(step, type, axes[0], times)

        def read(frames: Frames) -> Tensor:
            if frames not in results:
                tensors = [_read_as(x, [(time, frames)] * len(x.times)) for x in operands]
                attrs = {name: respelt(attr, time.extent(frames)) for name, attr in node.attrs.items()}
                results[frames] = apply_all(node.op, tensors, attrs)
            return results[frames][position]

        return derived(operands, [time], read)

    return [result(position, type) for position, type in enumerate(node.types)]


def _reshaped(step: Step, node: Node, x: Signal) -> Signal:
    old, new = node.operands[0].type.shape, node.result.type.shape
    axes = timed_axes(node.result.type, step.total)
    if len(axes) != len(x.times):
        raise refusal("it spreads time over several axes, or gathers those into one")
    times, ratios = [], []
    for time, axis in zip(x.times, axes, strict=True):
        outer = sizes.exact_quotient(sizes.product(old[: time.axis]) * time.outer, sizes.product(new[:axis]))
        each, now_each = sizes.product(old[time.axis + 1 :]) * time.inner, sizes.product(new[axis + 1 :])
        found = _ratio(each, now_each)
        ratio, inner = (found, 1) if found else (Fraction(1), sizes.exact_quotient(each, now_each))
        length = None if outer is None or inner is None else sizes.exact_quotient(new[axis], outer * inner)
        if outer is None or inner is None or length is None or (ratio != 1 and len(axes) > 1):
            raise refusal("it cuts the signal into parts whose length depends on its own")
        delay = math.ceil(time.delay / ratio.denominator) * ratio.numerator
        times.append(step.time(axis, length, delay)._replace(outer=outer, inner=inner, uniform=time.uniform))
        ratios.append(ratio)

    def read(*frames: Frames) -> Tensor:
        whole, sources = [], []
        for wanted, ratio in zip(frames, ratios, strict=True):
            # The two sides' frames begin together only every so often.
            start = wanted.first // ratio.numerator
            blocks = sizes.ceil_divide(wanted.first + wanted.count, ratio.numerator) - start
            whole.append(Frames(start * ratio.numerator, blocks * ratio.numerator))
            sources.append(Frames(start * ratio.denominator, blocks * ratio.denominator))
        extents = {time.axis: time.extent(each) for time, each in zip(times, whole, strict=True)}
        y = ops.reshape(x.read(*sources), [extents.get(axis, size) for axis, size in enumerate(new)])
        for time, wanted, have in zip(times, frames, whole, strict=True):
            y = y if wanted == have else time.cut(y, have.count, wanted.first - have.first, wanted.count)
        return y

    return derived([x], times, read)


def _ratio(a: Size, b: Size) -> Fraction | None:
    """`a / b`, if that is the same for all values of the symbols."""
    ones = dict.fromkeys(sizes.symbols_in([a, b]), 1)
    up, down = int(sizes.substitute(a, ones)), int(sizes.substitute(b, ones))
    return Fraction(up, down) if up and down and a * down == b * up else None
