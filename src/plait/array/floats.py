"""Element-wise functions that look at how floats are stored."""

import math

from plait import ops
from plait.ops import Tensor
from plait.ops.elementwise import promoted
from plait.ops.sources import TensorLike

__all__ = ["copysign", "isfinite", "isinf", "isnan", "nextafter", "signbit"]


def as_floats(*operands: TensorLike) -> list[Tensor]:
    """The operands in one float type, which is float32 if none of them has one."""
    return promoted(0.0, *operands)[1:]


def _bits(x: Tensor) -> Tensor:
    return ops.bitcast(x, f"int{x.dtype.itemsize * 8}")


def isnan(x: TensorLike, /) -> Tensor:
    """Whether each element is NaN."""
    return ops.isnan(ops.asarray(x))


def isinf(x: TensorLike, /) -> Tensor:
    """Whether each element is plus or minus infinity."""
    return abs(*as_floats(x)) == math.inf


def isfinite(x: TensorLike, /) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    return abs(*as_floats(x)) < math.inf


def signbit(x: TensorLike, /) -> Tensor:
    """Whether the sign bit is set, as it is in -0.0."""
    return _bits(*as_floats(x)) < 0


def copysign(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The size of `x1` with the sign of `x2`."""
    a, b = as_floats(x1, x2)
    return ops.where(signbit(a) == signbit(b), a, -a)


def nextafter(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The float that follows `x1` in the direction of `x2`. Its derivative is zero."""
    a, b = map(ops.stop_gradient, as_floats(x1, x2))
    # Floats of one sign are in the order of their bits, and a zero leaves on the side of `b`.
    bits = _bits(ops.where(a == 0, copysign(a, b), a))
    outwards = (a == 0) | ((a < b) == (a > 0))
    following = ops.bitcast(ops.where(outwards, bits + 1, bits - 1), a.dtype)
    return ops.where(ops.isnan(a) | ops.isnan(b), math.nan, ops.where(a == b, b, following))
