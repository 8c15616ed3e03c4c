"""Circular and hyperbolic functions and their inverses, in forms that do not cancel or overflow early.

They take several steps, so give them float32 or float64. Those whose steps would meet 0 * inf at the end of their
domain are composites with a derivative of their own.
"""

import math

from plait.ops.composite import calling, composite
from plait.ops.elementwise import astype, atan2, cos, exp, expm1, log, log1p, sign, sin, sqrt, where
from plait.ops.primitive import Sample, example
from plait.ops.tensor import Tensor

# Past these, exp(-x) vanishes beside exp(x), and 1 beside x * x, even in float64.
_FAR, _HUGE = 20.0, 2.0**28


def tan(x: Tensor) -> Tensor:
    return sin(x) / cos(x)


def _other_leg(x: Tensor) -> Tensor:
    return sqrt((1 - x) * (1 + x))


@composite("asin", example(calling("asin"), Sample((3, 21), -0.9, 0.9)))
def asin(x: Tensor) -> Tensor:
    return atan2(x, _other_leg(x))


@composite("acos", example(calling("acos"), Sample((3, 21), -0.9, 0.9)))
def acos(x: Tensor) -> Tensor:
    return atan2(_other_leg(x), x)


def atan(x: Tensor) -> Tensor:
    return atan2(x, 1)


def _near_sinh(x: Tensor) -> Tensor:
    return (expm1(x) - expm1(-x)) / 2


@composite("sinh", example(calling("sinh"), (3, 21)))
def sinh(x: Tensor) -> Tensor:
    far, root = abs(x) > _FAR, exp(abs(x) / 2)
    return where(far, sign(x) * (root / 2 * root), _near_sinh(where(far, 0, x)))


@composite("cosh", example(calling("cosh"), (3, 21)))
def cosh(x: Tensor) -> Tensor:
    # Unlike exp(x), this overflows no sooner than the result does.
    half = _near_sinh(x / 2)
    return 1 + 2 * half * half


def asinh(x: Tensor) -> Tensor:
    # Unlike `sign`, this leaves a slope at 0.
    side = astype(where(x < 0, -1, 1), x.dtype)
    size = x * side
    huge = size > _HUGE
    near = where(huge, 0, size)
    return side * where(huge, _log_of_twice(size, huge), log1p(near * (1 + near / (1 + sqrt(1 + near * near)))))


@composite("acosh", example(calling("acosh"), Sample((3, 21), 1.2, 4)))
def acosh(x: Tensor) -> Tensor:
    huge = x > _HUGE
    near = where(huge, 2, x)
    return where(huge, _log_of_twice(x, huge), log1p(near - 1 + sqrt(near - 1) * sqrt(near + 1)))


def _log_of_twice(x: Tensor, chosen: Tensor) -> Tensor:
    return log(where(chosen, x, 1)) + math.log(2)


def atanh(x: Tensor) -> Tensor:
    return (log1p(x) - log1p(-x)) / 2


@composite("asin_slope", example(calling("asin_slope"), Sample((3, 21), -0.9, 0.9)))
def _asin_slope(x: Tensor) -> Tensor:
    """`1 / sqrt(1 - x * x)`, the derivative of `asin`."""
    return 1 / _other_leg(x)


_asin_slope.define_jvp(lambda tangent, result, x: tangent * (x * result**3))
asin.define_jvp(lambda tangent, result, x: tangent * _asin_slope(x))
acos.define_jvp(lambda tangent, result, x: tangent * -_asin_slope(x))
sinh.define_jvp(lambda tangent, result, x: tangent * cosh(x))
cosh.define_jvp(lambda tangent, result, x: tangent * sinh(x))
acosh.define_jvp(lambda tangent, result, x: tangent * ((1 / sqrt(x - 1)) * (1 / sqrt(x + 1))))
