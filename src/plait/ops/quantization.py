"""Floats as 8-bit codes, and back. A code stands for `(code - zero) * scale`.

A scale and its zero point are scalars, or vectors that run along `axis`. A zero point of None is 0.
"""

from plait.ir import dtypes
from plait.ir.dtypes import DType
from plait.ops import reductions
from plait.ops.composite import composite
from plait.ops.elementwise import clip, maximum, minimum, round, stop_gradient, where, widened
from plait.ops.primitive import INTEGER, Sample, example
from plait.ops.shapes import reshape
from plait.ops.tensor import Tensor
from plait.ops.tracing import apply_all

BYTES = (dtypes.int8, dtypes.uint8)
#: An int32 holds the sum of this many products of codes, less any zero points.
MOST_PRODUCTS = 2**31 // 255**2

_FLOATS, _CODES = Sample((3, 37), dtype="float32"), Sample((3, 37), 0, 256, "uint8")
_SCALE, _SCALES = Sample((), 0.01, 0.1, "float32"), Sample((3,), 0.01, 0.1, "float32")
_ZERO, _ZEROS = Sample((), 0, 256, "uint8"), Sample((3,), -128, 128, "int8")


def aligned(values: Tensor, axis: int | None, x: Tensor) -> Tensor:
    """Scales or zero points, shaped to broadcast against `x`."""
    return values if axis is None else reshape(values, (values.type.size, *(1,) * (x.ndim - 1 - axis)))


def to_codes(steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """Rounds ties to even. The cast saturates."""
    rounded = round(widened(steps))
    return (rounded if zero is None else rounded + zero).astype(dtype)


def centred(codes: Tensor, zero: Tensor | None) -> Tensor:
    wide = codes.astype(dtypes.int32)
    return wide if zero is None else wide - zero.astype(dtypes.int32)


@composite(
    "quantize",
    example(lambda x, scale, zero: quantize(x, scale, zero, zero.dtype), _FLOATS, _SCALE, _ZERO),
    example(lambda x, scale: quantize(x, scale, None, dtypes.int8, 0), _FLOATS, _SCALES),
)
def QUANTIZE(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, dtype: DType, axis: int | None) -> Tensor:
    return to_codes(x / aligned(scale, axis, x), None if zero is None else aligned(zero, axis, x), dtype)


@composite(
    "dequantize",
    example(lambda codes, scale, zero: dequantize(codes, scale, zero), _CODES, _SCALE, _ZERO),
    example(
        lambda codes, scale, zero: dequantize(codes, scale, zero, 0), _CODES._replace(dtype="int8"), _SCALES, _ZEROS
    ),
    kinds=INTEGER,
)
def DEQUANTIZE(codes: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int | None) -> Tensor:
    steps = centred(codes, None if zero is None else aligned(zero, axis, codes))
    return (steps * widened(aligned(scale, axis, codes))).astype(scale.dtype)


@composite("quantize_dynamically", example(lambda x: quantize_dynamically(x), _FLOATS))
def QUANTIZE_DYNAMICALLY(x: Tensor) -> list[Tensor]:
    low, high = minimum(reductions.min(x), 0), maximum(reductions.max(x), 0)
    scale = where(high == low, 1, (high - low) / 255)
    zero = to_codes(-low / scale, None, dtypes.uint8)
    return [to_codes(x / scale, zero, dtypes.uint8), scale, zero]


@composite(
    "integer_matmul",
    example(lambda *given: integer_matmul(*given), _CODES, Sample((37, 3), -128, 128, "int8"), _ZERO, _ZEROS),
    kinds=INTEGER,
)
def INTEGER_MATMUL(a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor) -> Tensor:
    return centred(a, a_zero) @ centred(b, b_zero)


def quantize(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType, axis: int | None = None) -> Tensor:
    """The nearest codes of `dtype`."""
    return QUANTIZE(x, scale, *([] if zero is None else [zero]), dtype=dtype, axis=axis)


def dequantize(codes: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int | None = None) -> Tensor:
    """The floats that `codes` stand for, in the type of `scale`."""
    return DEQUANTIZE(codes, scale, *([] if zero is None else [zero]), axis=axis)


def quantize_dynamically(x: Tensor) -> tuple[Tensor, ...]:
    """uint8 codes, and the scale and zero point with which they just span `x` and 0."""
    return apply_all(QUANTIZE_DYNAMICALLY, [x], {})


def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor) -> Tensor:
    """The int32 product of codes less their zero points, which broadcast."""
    return INTEGER_MATMUL(a, b, a_zero, b_zero)


def straight_through(rounded: Tensor, x: Tensor) -> Tensor:
    """The values of `rounded` with the derivative of `x`, which must be finite."""
    return stop_gradient(rounded) + (x - stop_gradient(x))


def fake_quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """`x` as its codes give it back. The derivative is 1 within their range, and 0 outside."""
    # Half a step of margin, since the ends of the range would otherwise tie with their bounds.
    low, high = ((end - zero.astype(scale.dtype)) * scale for end in _edges(zero.dtype))
    return straight_through(dequantize(quantize(x, scale, zero, zero.dtype), scale, zero), clip(x, low, high))


def _edges(dtype: DType) -> tuple[float, float]:
    low, high = dtypes.limits(dtype)
    return low - 0.5, high + 0.5
