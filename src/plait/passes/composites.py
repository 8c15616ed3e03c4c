"""Quicker forms of composites than their definitions, which are written for the transforms."""

import math
from functools import reduce

from plait import ops
from plait.ir import sizes
from plait.ops import Padding, Span, Tensor, Window
from plait.ops.axes import axis_map, touched
from plait.ops.padding import CONTINUE_ROWS, continuation
from plait.ops.tracing import apply
from plait.ops.windows import MAX_POOL, SUM_POOL
from plait.passes.engine import Call, Rules

# Storing a pass's result and reading it again costs about as much as this many taps.
_TAPS_PER_PASS = 6

RULES = Rules(optional=True)


@RULES.on(CONTINUE_ROWS)
def gather_only_the_ends(call: Call) -> Tensor:
    (x,), low, high = call.operands, call.attrs["low"], call.attrs["high"]
    ends = (
        continuation(x, x.ndim - 1, span, call.attrs["mode"]) for span in (Span(-low, low), Span(x.shape[-1], high))
    )
    return ops.concat([next(ends), x, next(ends)], -1)


@RULES.on(MAX_POOL, SUM_POOL)
def pool_in_passes(call: Call) -> Tensor | None:
    """So that the cost does not grow with the area of the window."""
    (x,), axes = call.operands, call.attrs["axes"]
    windows: dict[int, Window] = {axis: axes[axis] for axis in touched(axes)}
    if not windows or not isinstance(taps := sizes.product(window.size for window in windows.values()), int):
        return None
    reduction = ops.max if call.op is MAX_POOL else ops.sum
    *others, axis = windows
    size, stride, dilation, low, high = windows[axis]
    assert isinstance(size, int)

    def pool(x: Tensor, windows: dict[int, Window]) -> Tensor:
        return apply(call.op, x, axes=axis_map(x.ndim, windows))

    if others:
        # The last axis goes last, where there is least left to do, since vectors along it may be strided.
        if (taps // size) * stride + size + _TAPS_PER_PASS >= taps and size > 1:
            return None
        partly = pool(ops.widened(x), {other: windows[other] for other in others})
        return pool(partly, {axis: windows[axis]}).astype(x.dtype)

    # A long window is some runs of a shorter one, and a rest.
    run = max(math.isqrt(size // stride), 1)
    runs, rest = divmod(size, run)
    if 2 * (run * stride + runs + rest + _TAPS_PER_PASS) >= size:
        return None
    padded = ops.pad(ops.widened(x), {axis: Padding(low, high)}, reduction.identity(x.dtype))
    count = windows[axis].length(x.shape[axis])

    def part(source: Tensor, start: int, window: Window) -> Tensor:
        return pool(ops.strided_slice(source, {axis: Span(start, (count - 1) * stride + window.reach)}), {axis: window})

    parts = [part(pool(padded, {axis: Window(run, 1, dilation)}), 0, Window(runs, stride, run * dilation))]
    if rest:
        parts.append(part(padded, runs * run * dilation, Window(rest, stride, dilation)))
    return reduce(reduction.combine, parts).astype(x.dtype)
