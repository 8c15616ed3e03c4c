"""Operators that carry something along the whole signal: loops, running totals, and its first and last frames."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from plait import ops
from plait.ir import dtypes, sizes
from plait.ir.graph import Node, TensorType, all_symbols
from plait.ops import Tensor
from plait.ops.axes import replaced, touched
from plait.ops.tracing import replay
from plait.transforms.streaming.signals import Frames, Signal, Time, derived, plain_time, refusal, whole_number
from plait.transforms.streaming.step import Step
from plait.transforms.streaming.windows import on_other_axes


def _given(sources: Sequence[Signal], time: Time, new: Tensor) -> Signal:
    """A signal that can give only this step's frames, and so has to be stored."""
    return derived(sources, [time], lambda frames: new)


def _at_end(step: Step, sources: Sequence[Signal], time: Time, value: Tensor) -> Signal:
    step.awaited.append(time)
    return replace(derived(sources, [], lambda: value), lag=time.delay / time.rate)


def scan(step: Step, node: Node, *operands: Signal) -> list[Signal]:
    carried, mapped, body = node.attrs["carried"], node.attrs["mapped"], node.attrs["body"]
    firsts, xs, captured = operands[:carried], operands[carried : carried + mapped], operands[carried + mapped :]
    if node.attrs["reverse"]:
        raise refusal("it runs backwards in time, from the end of the signal")
    if any(x.times or x.lag is not None or x.uses_length for x in (*firsts, *captured)) or any(
        step.total in all_symbols(inner) for inner in body.nodes
    ):
        raise refusal("each iteration of its loop needs the whole signal, or its length")
    latest = max((plain_time(x, 0).delay for x in xs), default=None)
    clock = derived(operands, [step.time(0, node.attrs["length"], latest)], partial(_inside, step, node))
    time, frames, inside = step.advance(clock)

    def iteration(carry: Sequence[Tensor], row: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        results = replay(body, [*carry, *row[1:], *(x.read() for x in captured)])
        return [ops.where(row[0], new, old) for new, old in zip(results, carry, strict=False)], results[carried:]

    olds = [step.input(type) for type in node.types[:carried]]
    has_begun = ops.asarray(step.position(time, frames)) > 0
    carry = [ops.where(has_begun, old, first.read()) for old, first in zip(olds, firsts, strict=True)]
    lasts, ys = ops.scan(iteration, carry, [inside, *(x.read(frames) for x in xs)], frames.count)
    step.state += zip(olds, lasts, strict=True)
    return [*(_at_end(step, operands, time, last) for last in lasts), *(_given(operands, time, y) for y in ys)]


def _inside(step: Step, node: Node, frames: Frames) -> Tensor:
    return step.masked(ops.full([frames.count], True), step.time(0, node.attrs["length"]), frames, False)


def cumulative_sum(step: Step, node: Node, x: Signal) -> Signal:
    (axis,) = touched(node.attrs["axes"])
    time, frames, new = step.advance_along(x, axis)
    wide = dtypes.float64 if dtypes.is_float(new.dtype) else new.dtype
    old = step.input(TensorType(wide, replaced(new.shape, axis, 1)))
    totals = ops.cumulative_sum(step.masked(new, time, frames, 0).astype(wide), axis) + old
    step.state.append((old, ops.strided_slice(totals, {axis: ops.Span(frames.count - 1, 1)})))
    return _given([x], time._replace(uniform=False), totals.astype(new.dtype))


def held(step: Step, node: Node, x: Signal) -> Signal:
    """A slice of fixed length: some of the first frames, or of the last."""
    axis = x.time.axis
    (start, count, stride), (time, frames, new) = node.attrs["axes"][axis], step.advance_along(x, axis)
    count, from_end = whole_number(count, "the length of its slice"), step.is_timed(start)
    offset = whole_number(start - node.operands[0].type.shape[axis] if from_end else start, "the start of its slice")
    lowest = min(offset, offset + (count - 1) * stride)
    size = -lowest if from_end else max(offset, offset + (count - 1) * stride) + 1
    here = step.position(time, frames)

    def update(old: Tensor) -> Tensor:
        if from_end:
            # Only the frames within the signal push older ones out.
            valid = sizes.minimum(sizes.maximum(step.so_far(time.length) - here, 0), frames.count)
            return ops.strided_slice(ops.concat([old, new], axis), {axis: ops.Span(valid, size)})
        places = ops.iota(size) - here
        fresh = (places >= 0) & (places < frames.count)
        taken = ops.lookup(new, ops.where(fresh, places, 0), axis)
        return ops.where(ops.reshape(fresh, replaced((1,) * new.ndim, axis, size)), taken, old)

    _, kept = step.carry(TensorType(new.dtype, replaced(new.shape, axis, size)), update)
    part = ops.strided_slice(kept, {axis: ops.Span(offset + size * from_end, count, stride)})
    y = _at_end(step, [x], time, on_other_axes(node, part, axis))
    return y if from_end else replace(y, lag=None, ready=max(x.ready, (time.delay + size) / time.rate))
