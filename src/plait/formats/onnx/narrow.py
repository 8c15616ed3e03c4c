"""Arithmetic between numbers and the codes of the narrow types."""

from functools import cache
from typing import NamedTuple

import numpy as np

from plait import ops
from plait.errors import DTypeError
from plait.formats.source.element_types import bit_width, is_narrow
from plait.formats.source.values import AnyTensor, Coded
from plait.ir import dtypes
from plait.ir.dtypes import DType
from plait.ops import Tensor

ROUND_MODES = ("up", "down", "nearest")
# The type that is all exponent.
_POWERS, _POWERS_BIAS, _POWERS_NAN = "float8_e8m0fnu", 127, 255


class _Floats(NamedTuple):
    fraction_bits: int
    least_exponent: int
    # Codes: of the largest number, of whatever stands for those beyond it, of NaN, and of -0.
    largest: int
    overflow: int
    nan: int
    negative_zero: int


@cache
def _floats(dtype: DType) -> _Floats:
    import ml_dtypes

    about = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call, unused-ignore]
    with np.errstate(all="ignore"):
        codes = np.array([float(about.max), np.inf, np.nan, -0.0]).astype(dtype).view(np.uint8)
    return _Floats(about.nmant, about.minexp, *codes.tolist())


def is_integer(dtype: DType) -> bool:
    """`dtypes.is_integer`, for narrow types too."""
    return "int" in dtype.name


def integer_limits(dtype: DType) -> tuple[int, int]:
    count = 1 << bit_width(dtype)
    low = 0 if dtype.name.startswith("u") else -count // 2
    return low, low + count - 1


def numbers(x: AnyTensor) -> Tensor:
    """The elements of a narrow tensor, exactly, as int8, uint8 or float32. Any other stays as it is."""
    if isinstance(x, Tensor):
        return x
    if not is_narrow(x.dtype):
        raise ops.complain("the operator", "numbers", x.type, kind=DTypeError)
    if not is_integer(x.dtype):
        codes = x.codes.astype(dtypes.int32)
        return _from_powers(codes) if x.dtype.name == _POWERS else _from_floats(codes, x.dtype)
    # The bits above the code are not to be trusted.
    spare = 8 - bit_width(x.dtype)
    return (x.codes << spare).astype(dtypes.int8 if integer_limits(x.dtype)[0] else dtypes.uint8) >> spare


def _from_floats(codes: Tensor, dtype: DType) -> Tensor:
    form, sign = _floats(dtype), 1 << (bit_width(dtype) - 1)
    code = codes & (sign - 1)
    doublings = ops.maximum(code >> form.fraction_bits, 1) - 1
    steps = (code - (doublings << form.fraction_bits)).astype(dtypes.float32)
    size = steps * (1 << doublings).astype(dtypes.float32) * 2.0 ** (form.least_exponent - form.fraction_bits)
    if not form.negative_zero:
        size = ops.where(codes == form.nan, np.nan, size)
    elif form.largest < sign - 1:
        size = ops.where(code > form.largest, np.nan, size)
        size = size if form.overflow == form.nan else ops.where(code == form.overflow, np.inf, size)
    return ops.where(codes & sign == 0, size, -size)


def _from_powers(codes: Tensor) -> Tensor:
    # They are the exponent field of a float32, but for the two that it keeps for other uses.
    powers = ops.maximum(ops.bitcast(codes << 23, dtypes.float32), 2.0**-_POWERS_BIAS)
    return ops.where(codes == _POWERS_NAN, np.nan, powers)


def narrowed(x: Tensor, dtype: DType, *, saturate: bool = True, round_mode: str = "up", opset: int) -> Coded:
    """`x` as Cast converts it. Integers wrap. `round_mode` is for float8e8m0; other floats round ties to even."""
    if is_integer(dtype):
        whole = x.astype(dtypes.int32) if dtypes.is_float(x.dtype) else x
        return Coded(whole.astype(dtypes.uint8) & ((1 << bit_width(dtype)) - 1), dtype)
    x = ops.stop_gradient(x.astype(dtypes.float64 if x.dtype.itemsize == 8 else dtypes.float32))
    codes = _to_powers(x, saturate, round_mode) if dtype.name == _POWERS else _to_floats(x, dtype, saturate, opset)
    return Coded(codes.astype(dtypes.uint8), dtype)


def _bits(x: Tensor) -> Tensor:
    return ops.bitcast(x, dtypes.as_dtype(f"int{8 * x.dtype.itemsize}"))


def _binade(size: Tensor) -> tuple[Tensor, Tensor]:
    """The greatest power of two up to a positive normal number, and its exponent."""
    about = np.finfo(size.dtype)
    field = _bits(size) >> about.nmant
    return ops.bitcast(field << about.nmant, size.dtype), field - (about.maxexp - 1)


def _to_floats(x: Tensor, dtype: DType, saturate: bool, opset: int) -> Tensor:
    form, size = _floats(dtype), abs(x)
    power, exponent = _binade(ops.maximum(size, 2.0**form.least_exponent))
    # The steps include the leading 1, so rounding up past a power of two carries into the exponent by itself.
    steps = ops.round(size / power * 2**form.fraction_bits).astype(exponent.dtype)
    code = ((exponent - form.least_exponent) << form.fraction_bits) + steps
    code = ops.where(code > form.largest, form.largest if saturate else form.overflow, code)
    if opset < 24 and not form.negative_zero:
        code = ops.where(size == np.inf, form.nan, code)
    sign = 1 << (bit_width(dtype) - 1)
    code = ops.where(ops.isnan(x), form.nan, code)
    negative = ops.where(code == 0, form.negative_zero, code | sign)
    return ops.where(_bits(x) < 0, negative, code)


def _to_powers(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    # The least power is not a normal float32.
    size, least = abs(x).astype(dtypes.float64), 2.0**-_POWERS_BIAS
    power, exponent = _binade(ops.maximum(size, least))
    code = exponent + _POWERS_BIAS
    if round_mode != "down":
        code = code + (size > power if round_mode == "up" else size >= 1.5 * power).astype(code.dtype)
    code = ops.minimum(code, _POWERS_NAN - saturate)
    return ops.where(ops.isnan(x) if saturate else ~(size >= least), _POWERS_NAN, code)
