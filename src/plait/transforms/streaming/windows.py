"""Operators that read a bounded stretch of frames for each of theirs: padding, slices and windows."""

import math
from collections.abc import Callable
from dataclasses import replace

from plait import ops
from plait.ir import sizes
from plait.ir.graph import Node
from plait.ir.sizes import Size
from plait.ops import Tensor, Window
from plait.ops.axes import replaced, touched
from plait.ops.convolution import windows_of
from plait.ops.tracing import apply
from plait.ops.windows import fold
from plait.transforms.streaming.signals import Frames, Signal, derived, plain_time, refusal, whole_number
from plait.transforms.streaming.step import Step, far_in


def on_other_axes(node: Node, x: Tensor, *axes: int) -> Tensor:
    """What a padding or a slice does apart from `axes`."""
    others = tuple(None if axis in axes else entry for axis, entry in enumerate(node.attrs["axes"]))
    return apply(node.op, x, **{**node.attrs, "axes": others}) if touched(others) else x


def _padded(step: Step, x: Signal, axis: int, low: Size, high: Size, fill: object) -> Signal:
    time, shift = plain_time(x, axis), whole_number(low, "its padding at the start")
    at_start, at_end = shift > 0, not sizes.at_most(high, 0)

    def read(frames: Frames) -> Tensor:
        inner = x.read(frames.moved(-shift))
        if not at_start and not at_end:
            return inner
        ends = "both" if at_start and at_end else "start" if at_start else "end"
        return step.masked(inner, time, frames.moved(-shift), fill, ends=ends)

    return derived([x], [step.time(axis, low + time.length + high, time.delay - shift)], read)


def _windowed(step: Step, x: Signal, length: Size, window: Window, compute: Callable[[Tensor], Tensor]) -> Signal:
    """`compute` makes one frame from each unpadded window."""
    reach = whole_number(window.reach, "its window")
    delay = math.ceil((x.time.delay + reach) / window.stride) - 1

    def read(frames: Frames) -> Tensor:
        return compute(x.read(Frames(frames.first * window.stride, (frames.count - 1) * window.stride + reach)))

    return derived([x], [step.time(x.time.axis, length, delay)], read)


def pad(step: Step, node: Node, x: Signal) -> Signal:
    axis = x.time.axis
    low, high, gap = node.attrs["axes"][axis]
    if gap:
        raise refusal("it puts gaps between frames")
    padded = _padded(step, x, axis, low, high, node.attrs["fill"].array)
    return padded.with_time(lambda frames: on_other_axes(node, padded.read(frames), axis))


def thinned(step: Step, node: Node, x: Signal) -> Signal:
    """A slice that grows with the signal."""
    axis = x.time.axis
    start, length, stride = node.attrs["axes"][axis]
    if stride < 0:
        raise refusal("it reverses time")
    start = whole_number(far_in(start, step.total), "the start of its slice")

    def compute(y: Tensor) -> Tensor:
        every = ops.strided_slice(y, {axis: ops.Span(0, sizes.ceil_divide(y.shape[axis], stride), stride)})
        return on_other_axes(node, every, axis)

    return _windowed(step, _padded(step, x, axis, -start, 0, 0), length, Window(1, stride), compute)


def conv(step: Step, node: Node, x: Signal, kernel: Signal) -> Signal:
    if kernel.times or kernel.lag is not None or x.time.axis < 2:
        raise refusal("it sums over all of time")
    axis, slides = x.time.axis, node.attrs["slides"]
    window = windows_of(node.operands[1].type.shape, slides)[axis - 2]
    unpadded = {**node.attrs, "slides": replaced(slides, axis - 2, slides[axis - 2]._replace(low=0, high=0))}
    padded = _padded(step, x, axis, window.low, window.high, 0)
    length = node.result.type.shape[axis]
    y = _windowed(step, padded, length, window, lambda frames: apply(node.op, frames, kernel.read(), **unpadded))
    return derived([y, kernel], y.times, y.read)


def unfold(step: Step, node: Node, x: Signal) -> Signal:
    (axis,) = touched(node.attrs["axes"])
    length, window = node.result.type.shape[plain_time(x, axis).axis], node.attrs["axes"][axis]
    return _windowed(step, x, length, window, lambda frames: apply(node.op, frames, **node.attrs))


def overlap_add(step: Step, node: Node, x: Signal) -> Signal:
    axis, window = node.attrs["axis"], node.attrs["window"]
    time, stride, reach = plain_time(x, axis), window.stride, whole_number(window.reach, "its window")

    def read(frames: Frames) -> Tensor:
        first = (frames.first - max(reach, stride)) // stride + 1
        inner = Frames(first, sizes.ceil_divide(frames.first + frames.count, stride) - first)
        windows = step.masked(x.read(inner), time, inner, 0)
        whole = fold(windows, axis, window, (inner.count - 1) * stride + max(reach, stride))
        return ops.strided_slice(whole, {axis: ops.Span(frames.first - first * stride, frames.count)})

    return derived([x], [step.time(axis, node.attrs["length"], time.delay * stride)], read)


def concat(step: Step, node: Node, *pieces: Signal) -> Signal:
    """A signal with fixed pieces before and after it, such as the frames that a model carries between calls."""
    (axis,), timed = touched(node.attrs["axes"]), [i for i, piece in enumerate(pieces) if piece.times]
    if len(timed) != 1:
        raise refusal("it puts one whole signal after another")
    before, x, after = pieces[: timed[0]], pieces[timed[0]], pieces[timed[0] + 1 :]
    if any(piece.lag is not None for piece in before):
        raise refusal("it puts the end of the signal before its start")
    time, lengths = plain_time(x, axis), [value.type.shape[axis] for value in node.operands]
    shift = whole_number(sizes.total(lengths[: timed[0]]), "the length that it puts before the signal")

    def read(frames: Frames) -> Tensor:
        y = x.read(frames.moved(-shift))
        places = step.positions(time, frames)
        for side, start in ((before, 0), (after, shift + step.so_far(time.length))):
            if side:
                edge, offsets = ops.concat([piece.read() for piece in side], axis), places - start
                inside = (offsets >= 0) & (offsets < edge.shape[axis])
                taken = ops.lookup(edge, ops.where(inside, offsets, 0), axis)
                y = ops.where(ops.reshape(inside, replaced((1,) * y.ndim, axis, frames.count)), taken, y)
        return y

    delay = max([time.delay, *(math.ceil(piece.lag * time.rate) for piece in after if piece.lag is not None)])
    return replace(derived(pieces, [step.time(axis, node.result.type.shape[axis], delay - shift)], read), lag=x.lag)


def table(step: Step, node: Node, x: Signal) -> Signal:
    """Fixed axes, such as those of a table of positions or a stored mask, cut to the signal's length."""
    spans = {axis: span for axis, span in enumerate(node.attrs["axes"]) if span and step.is_timed(span.size)}
    starts = {axis: whole_number(span.start, "the start of its slice") for axis, span in spans.items()}
    new_times = [step.time(axis, span.size) for axis, span in spans.items()]
    times = sorted([*x.times, *new_times], key=lambda time: time.axis)

    def read(*frames: Frames) -> Tensor:
        wanted = {time.axis: each for time, each in zip(times, frames, strict=True)}
        y = on_other_axes(node, x.read(*(wanted[time.axis] for time in x.times)), *spans)
        for time in new_times:
            places = starts[time.axis] + step.positions(time, wanted[time.axis]) * spans[time.axis].step
            y = ops.lookup(y, ops.clip(places, 0, y.shape[time.axis] - 1), time.axis)
        return y

    return derived([x], times, read)
