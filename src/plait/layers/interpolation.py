"""Reading between the elements of an axis: what resizing and sampling a grid share."""

from plait import ops
from plait.ir import dtypes
from plait.ir.sizes import Size
from plait.ops import Tensor


def tent(distance: Tensor) -> Tensor:
    """The weight of an element at `distance` in linear interpolation."""
    return ops.maximum(1 - abs(distance), 0)


def cubic(distance: Tensor, a: float) -> Tensor:
    """Keys' kernel for cubic convolution, whose slope at a distance of 1 is `a`."""
    d = abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) * (d - 2)
    return ops.where(d <= 1, near, ops.where(d >= 2, 0, far))


def clamped(places: Tensor, length: Size) -> Tensor:
    """Whole numbers as indices into an axis that is not empty. NaN becomes 0."""
    return ops.clip(places.astype(dtypes.int64), 0, length - 1)


def real(x: Tensor) -> Tensor:
    """`x` as floats that can take its arithmetic."""
    if dtypes.is_float(x.dtype):
        return ops.widened(x)
    return x.astype(dtypes.float32 if x.dtype.itemsize <= 2 else dtypes.float64)
