"""From one element type to another."""

import math
from functools import partial
from typing import Any

import numpy as np

from plait import ops
from plait.errors import ArgumentError, DTypeError
from plait.formats.onnx.narrow import ROUND_MODES, narrowed, numbers
from plait.formats.onnx.operators.strings import for_each
from plait.formats.source.arguments import any_named_type, chosen
from plait.formats.source.converters import converts
from plait.formats.source.element_types import STRING, bit_width, carrier, is_narrow, spelt
from plait.formats.source.values import AnyTensor, codes_of, typed
from plait.ir import dtypes
from plait.ir.dtypes import DType
from plait.ir.graph import quoted


@converts("Cast", since=6)
def cast(x: AnyTensor, *, to: int, saturate: int = 1, round_mode: str = "up", opset: int) -> AnyTensor:
    return _cast(x, any_named_type(to, "to"), saturate, round_mode, opset)


@converts("CastLike")
def cast_like(x: AnyTensor, like: AnyTensor, *, saturate: int = 1, round_mode: str = "up", opset: int) -> AnyTensor:
    return _cast(x, like.dtype, saturate, round_mode, opset)


def _cast(x: AnyTensor, dtype: DType, saturate: int, round_mode: str, opset: int) -> AnyTensor:
    chosen("Cast", "round_mode", round_mode, ROUND_MODES)
    if x.dtype == dtype:
        return x
    if x.dtype == STRING:
        whole = dtypes.is_integer(dtype)
        x = for_each(partial(_number, whole), dtypes.int64 if whole else dtypes.float64, x)
    values = numbers(x)
    if dtype == STRING:
        texts: AnyTensor = for_each(_text, STRING, ops.widened(values))
        return texts
    if is_narrow(dtype):
        return narrowed(values, dtype, saturate=bool(saturate), round_mode=round_mode, opset=opset)
    return values.astype(dtype)


def _number(whole: bool, text: str) -> float:
    try:
        if not whole:
            return float(text)
        number = int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))
    except (ValueError, OverflowError):
        raise ops.complain("Cast", "a string that spells a number", quoted(text), kind=ArgumentError) from None
    return (number + 2**63) % 2**64 - 2**63


def _text(number: Any) -> str:
    """The shortest plain spelling that gives the number back."""
    if not isinstance(number, np.floating):
        return str(int(number))
    if math.isfinite(number):
        return np.format_float_positional(number, trim="-")
    return "NaN" if math.isnan(number) else "INF" if number > 0 else "-INF"


@converts("BitCast")
def bit_cast(x: AnyTensor, *, to: int) -> AnyTensor:
    dtype = any_named_type(to, "to")
    if bit_width(dtype) != bit_width(x.dtype) or STRING in (dtype, x.dtype):
        raise ops.complain("BitCast", "numbers of one width", spelt(x.dtype), spelt(dtype), kind=DTypeError)
    bits, wanted = codes_of(x), carrier(dtype)
    return typed(bits.astype(wanted) if dtypes.bool_ in (wanted, bits.dtype) else ops.bitcast(bits, wanted), dtype)
