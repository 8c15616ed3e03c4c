"""Padding with what is not a plain number: a traced value, or the tensor's own elements."""

from collections.abc import Mapping

from plait.ir import sizes
from plait.ir.sizes import Size
from plait.ops.checks import require_at_most
from plait.ops.elementwise import clip, fmod, minimum, where
from plait.ops.gathering import lookup
from plait.ops.origins import Complaint
from plait.ops.shapes import reshape
from plait.ops.slicing import Padding, Span, concat, pad, strided_slice
from plait.ops.sources import full, iota
from plait.ops.tensor import Tensor


def filled(x: Tensor, paddings: Mapping[int, Padding], fill: Tensor) -> Tensor:
    """Pads with a scalar that may be traced, and may be differentiated by."""
    padded = pad(x, paddings)
    for axis, padding in paddings.items():
        inside = pad(full([x.type.shape[axis]], True), {0: padding})
        padded = where(reshape(inside, (inside.type.size, *(1,) * (x.ndim - axis - 1))), padded, fill)
    return padded


def continued(x: Tensor, axis: int, padding: Padding, mode: str) -> Tensor:
    """Pads with elements of `x`, by "edge", "wrap" or "reflect". Negative amounts are removed first."""
    low, high = (sizes.maximum(amount, 0) for amount in padding[:2])
    length = x.type.shape[axis] + padding.low - low + padding.high - high
    complaint = Complaint("pad", f"an element to repeat along axis {axis}", (x.type, padding[:2]))
    require_at_most(sizes.minimum(low + high, 1), length, complaint)
    x = strided_slice(x, {axis: Span(low - padding.low, length)})

    def elements(first: Size, count: Size) -> Tensor:
        places = iota(count) + first
        if mode == "edge":
            places = clip(places, 0, length - 1)
        elif mode == "wrap":
            places = places % length
        else:
            period = sizes.maximum(2 * length - 2, 1)
            places = fmod(abs(places), period)
            places = minimum(places, period - places)
        return lookup(x, places, axis)

    if axis < x.ndim - 1:
        return elements(-low, low + length + high)
    # Along the last axis each element is gathered by itself, so only the ends are.
    return concat([elements(-low, low), x, elements(length, high)], axis)
