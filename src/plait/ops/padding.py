"""Padding with what is not a plain number: a traced value, or the tensor's own elements."""

from collections.abc import Mapping

from plait.ir import sizes
from plait.ir.sizes import Size
from plait.ops.checks import require_at_most
from plait.ops.composite import composite
from plait.ops.elementwise import clip, fmod, minimum, where
from plait.ops.gathering import lookup
from plait.ops.origins import Complaint
from plait.ops.primitive import ANY, example
from plait.ops.shapes import reshape
from plait.ops.slicing import Padding, Span, pad, strided_slice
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
    if axis < x.ndim - 1:
        return continuation(x, axis, Span(-low, low + length + high), mode)
    return CONTINUE_ROWS(x, low=low, high=high, mode=mode)


def continuation(x: Tensor, axis: int, span: Span, mode: str) -> Tensor:
    """A span of the axis, as it would go on before its start and after its end."""
    length, places = x.type.shape[axis], iota(span.size) + span.start
    if mode == "edge":
        places = clip(places, 0, length - 1)
    elif mode == "wrap":
        places = places % length
    else:
        period = sizes.maximum(2 * length - 2, 1)
        places = fmod(abs(places), period)
        places = minimum(places, period - places)
    return lookup(x, places, axis)


@composite(
    "continue_rows",
    example(lambda x: [continued(x, 1, Padding(3, 25), mode) for mode in ("edge", "wrap", "reflect")], (3, 21)),
    kinds=ANY,
)
def CONTINUE_ROWS(x: Tensor, *, low: Size, high: Size, mode: str) -> Tensor:
    """Padding of the last axis with its own elements. It keeps its name, since the middle can be copied as it is."""
    return continuation(x, x.ndim - 1, Span(-low, low + x.type.shape[-1] + high), mode)
