"""Floats that are a formula of random bits. All but `uniform` are computed in float64, and rounded once."""

import math
from typing import Any

from plait import ops
from plait.array.arguments import ShapeLike, float_type
from plait.array.floats import lerp
from plait.ir import dtypes
from plait.ir.dtypes import DType
from plait.ir.sizes import Shape
from plait.ops import Tensor
from plait.ops.sources import TensorLike
from plait.random.keys import as_key, bits, draw_shape

_DIGITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


def open_unit(words: Tensor) -> Tensor:
    """A float64 strictly between 0 and 1, from the top 52 bits."""
    return ((words >> 12).astype(dtypes.int64).astype(dtypes.float64) + 0.5) * 2.0**-52


def standard_normal(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """In float64, by Box and Muller's method, with enough random digits for `dtype`."""
    first = bits(key, shape)
    # One word serves a narrower type: 40 bits for the radius, and 24 for the angle.
    second = bits(key, shape, 1) if dtype == dtypes.float64 else first << 40
    return ops.sqrt(-2 * ops.log(open_unit(first))) * ops.cos(2 * math.pi * open_unit(second))


def uniform(
    key: TensorLike,
    shape: ShapeLike | None = None,
    dtype: Any = None,
    minval: TensorLike = 0.0,
    maxval: TensorLike = 1.0,
) -> Tensor:
    """Floats from `minval` up to but not including `maxval`."""
    dtype = float_type("uniform", dtype)
    low, high = (ops.asarray(bound, dtype) for bound in (minval, maxval))
    words, digits = bits(as_key("uniform", key), draw_shape("uniform", shape, low, high)), _DIGITS[dtype.name]
    # Narrow integers convert faster.
    whole = (words >> (64 - digits)).astype(dtypes.int32 if digits < 32 else dtypes.int64)
    unit = whole.astype(dtypes.working(dtype)) * 2.0**-digits
    result = lerp(ops.widened(low), ops.widened(high), unit).astype(dtype)
    # Rounding can reach the upper bound.
    return ops.where(result == high, low, result)


def normal(key: TensorLike, shape: ShapeLike = (), dtype: Any = None) -> Tensor:
    """Normal floats of mean 0 and variance 1."""
    dtype = float_type("normal", dtype)
    return standard_normal(as_key("normal", key), draw_shape("normal", shape), dtype).astype(dtype)


def lognormal(key: TensorLike, sigma: TensorLike = 1.0, shape: ShapeLike | None = None, dtype: Any = None) -> Tensor:
    """Floats whose logarithm is normal, with mean 0 and standard deviation `sigma`."""
    dtype, sigma = float_type("lognormal", dtype), ops.asarray(sigma, dtypes.float64)
    draws = standard_normal(as_key("lognormal", key), draw_shape("lognormal", shape, sigma), dtype)
    return ops.exp(sigma * draws).astype(dtype)


def exponential(key: TensorLike, shape: ShapeLike = (), dtype: Any = None) -> Tensor:
    """Exponential floats of mean 1."""
    words = bits(as_key("exponential", key), draw_shape("exponential", shape))
    return (-ops.log(open_unit(words))).astype(float_type("exponential", dtype))
