"""Circular and hyperbolic functions and their inverses, in forms that do not cancel or overflow early."""

import math
from collections.abc import Callable

from plait import ops
from plait.formats.onnx.converters import converts, rounding_once
from plait.ir import dtypes
from plait.ops import Tensor

# Past these, exp(-x) vanishes beside exp(x), and 1 beside x * x, even in float64.
_FAR, _HUGE = 20.0, 2.0**28


def _half_exp(x: Tensor) -> Tensor:
    root = ops.exp(x / 2)
    return root / 2 * root


def _sinh(x: Tensor) -> Tensor:
    return ops.where(abs(x) > _FAR, ops.sign(x) * _half_exp(abs(x)), (ops.expm1(x) - ops.expm1(-x)) / 2)


def _cosh(x: Tensor) -> Tensor:
    return ops.where(abs(x) > _FAR, _half_exp(abs(x)), (ops.exp(x) + ops.exp(-x)) / 2)


def _asinh(x: Tensor) -> Tensor:
    # Unlike `sign`, this leaves a slope at 0.
    side = ops.where(x < 0, -1, 1).astype(x.dtype)
    a = x * side
    return side * ops.where(
        a > _HUGE, ops.log(a) + math.log(2), ops.log1p(a + a * a / (1 + ops.sqrt(1 + a * a)))
    )


def _acosh(x: Tensor) -> Tensor:
    return ops.where(
        x > _HUGE, ops.log(x) + math.log(2), ops.log1p(x - 1 + ops.sqrt(x - 1) * ops.sqrt(x + 1))
    )


def _atan_within_one(t: Tensor) -> Tensor:
    """Two halvings of the angle leave |t| below 0.2, where each term of the series gains 4.6 bits."""
    for _ in range(2):
        t = t / (1 + ops.sqrt(1 + t * t))
    square, series = t * t, ops.asarray(0, t.dtype)
    for k in reversed(range(11 if t.dtype == dtypes.float64 else 5)):
        series = 1 / (2 * k + 1) - square * series
    return 4 * t * series


def _atan(x: Tensor) -> Tensor:
    steep = abs(x) > 1
    angle = _atan_within_one(ops.where(steep, 1 / ops.where(steep, x, 1), x))
    return ops.where(steep, ops.sign(x) * (math.pi / 2) - angle, angle)


_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Acos": lambda x: 2 * _atan(ops.sqrt(1 - x) / ops.sqrt(1 + x)),
    "Acosh": _acosh,
    "Asin": lambda x: 2 * _atan_within_one(x / (1 + ops.sqrt((1 - x) * (1 + x)))),
    "Asinh": _asinh,
    "Atan": _atan,
    "Atanh": lambda x: (ops.log1p(x) - ops.log1p(-x)) / 2,
    "Cosh": _cosh,
    "Sinh": _sinh,
    "Tan": lambda x: ops.sin(x) / ops.cos(x),
}
for _name, _function in _FUNCTIONS.items():
    converts(_name)(rounding_once(_function))
