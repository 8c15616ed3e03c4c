"""Operators from codes to codes. Most dequantise, apply the standard's operator, and quantise again."""

from collections.abc import Callable, Sequence
from typing import Any

from plait import ops
from plait.errors import FormatError
from plait.formats.onnx.operators.microsoft.domain import converts, plus
from plait.formats.onnx.operators.pooling import average_pool, global_average_pool
from plait.formats.onnx.operators.quantization import dequantize, integer_matmul, quantize, quantized_conv
from plait.formats.source.arguments import require_rank
from plait.formats.source.converters import CONVERTERS
from plait.formats.source.signatures import with_attributes_of
from plait.ops import Tensor


def _like(codes: Tensor, values: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """`values` as codes of the same type as `codes`."""
    return quantize(values, scale, ops.asarray(0, codes.dtype) if zero is None else zero)


def _with_channels(last: int, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return ops.moveaxis(function(ops.moveaxis(x, -1, 1)), 1, -1) if last else function(x)


def _of_one(function: Callable[..., Any]) -> Callable[..., Tensor]:
    @with_attributes_of(function)
    def converter(
        x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None, **attrs: Any
    ) -> Tensor:
        return _like(x, function(dequantize(x, x_scale, x_zero), **attrs), scale, zero)

    return converter


def _of_two(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def converter(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
    ) -> Tensor:
        return _like(a, function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), scale, zero)

    return converter


@with_attributes_of(average_pool, without=["dilations"])
def _average_pool(x: Tensor, *, channels_last: int = 0, **attrs: Any) -> Tensor:
    return _with_channels(channels_last, lambda x: average_pool(x, **attrs), x)


def _global_average_pool(x: Tensor, *, channels_last: int = 0) -> Tensor:
    return _with_channels(channels_last, global_average_pool, x)


def _mean(x: Tensor, *, axes: Sequence[int], keepdims: int) -> Tensor:
    return ops.mean(x, axes or None, bool(keepdims))


converts("QLinearAdd")(_of_two(ops.add))
converts("QLinearMul")(_of_two(ops.multiply))
converts("QLinearAveragePool")(_of_one(_average_pool))
converts("QLinearGlobalAveragePool")(_of_one(_global_average_pool))
converts("QLinearReduceMean")(_of_one(_mean))
# QLinearSoftmax has an attribute `opset`, which says whose Softmax it stands for.
for _name in ("LeakyRelu", "Sigmoid", "Softmax"):
    converts(f"QLinear{_name}")(_of_one(CONVERTERS["", _name][1]))


@converts("QuantizeLinear")
def quantize_along(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return quantize(x, scale, zero, axis=axis)


@converts("DequantizeLinear")
def dequantize_along(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return dequantize(x, scale, zero, axis=axis)


@converts("QLinearConcat")
def concat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    if not triples or len(triples) % 3:
        need = "a tensor, a scale and a zero point for each piece"
        raise ops.complain("QLinearConcat", need, f"{len(triples)} inputs", kind=FormatError)
    pieces = zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    return ops.concat([quantize(dequantize(*piece), scale, zero) for piece in pieces], axis)


@converts("QLinearWhere")
def where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    return quantize(ops.where(condition, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), scale, zero)


@converts("QLinearConv")
@with_attributes_of(quantized_conv)
def conv(x: Tensor, *others: Tensor, channels_last: int = 0, **attrs: Any) -> Tensor:
    if len(others) not in (7, 8):
        raise ops.complain("QLinearConv", "8 or 9 inputs", 1 + len(others), kind=FormatError)
    return _with_channels(channels_last, lambda x: quantized_conv(x, *others, **attrs), x)


@converts("QGemm")
def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """The result is floats unless it is given a scale."""
    for operand in (a, b):
        require_rank("QGemm", operand, 2, 2)
    sums = plus(integer_matmul(a.mT if transA else a, b.mT if transB else b, a_zero, b_zero), bias)
    values = sums * (alpha * a_scale * b_scale)
    return values if scale is None else _like(a, values, scale, zero)
