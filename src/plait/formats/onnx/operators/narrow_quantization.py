"""Quantisation from the opsets on in which codes and scales may be of narrow types."""

from plait import ops
from plait.errors import DTypeError
from plait.formats.onnx import narrow
from plait.formats.onnx.narrow import numbers
from plait.formats.onnx.operators import quantization
from plait.formats.onnx.operators.quantization import alone, by_row, with_scales
from plait.formats.source.arguments import any_named_type, named_type
from plait.formats.source.converters import converts
from plait.formats.source.element_types import is_narrow, spelt
from plait.formats.source.values import AnyTensor, Coded, codes_of
from plait.ir import dtypes
from plait.ir.dtypes import DType
from plait.ops import Tensor


def _codes(steps: Tensor, zero: Tensor | None, dtype: DType, saturate: bool, opset: int) -> AnyTensor:
    steps = ops.round(steps) if narrow.is_integer(dtype) else steps
    steps = steps if zero is None else steps + zero
    if not is_narrow(dtype):
        return steps.astype(dtype)
    steps = ops.clip(steps, *narrow.integer_limits(dtype)) if narrow.is_integer(dtype) else steps
    return narrow.narrowed(steps, dtype, saturate=saturate, opset=opset)


def _decoded(steps: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return (steps if zero is None else steps - zero) * scale


@converts("QuantizeLinear", since=19)
def quantize(
    x: Tensor,
    scale: AnyTensor,
    zero: AnyTensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    opset: int,
) -> AnyTensor:
    implied = dtypes.uint8 if zero is None else zero.dtype
    dtype = any_named_type(output_dtype, "output_dtype") if output_dtype else implied
    if zero is not None and dtype != implied:
        raise ops.complain("QuantizeLinear", "one type for codes", spelt(dtype), spelt(implied), kind=DTypeError)
    scale, zero = numbers(scale), None if zero is None else numbers(zero)
    if not is_narrow(dtype):
        return quantization.quantize(
            x, scale, zero, axis=axis, block_size=block_size, output_dtype=output_dtype, precision=precision
        )
    division = named_type(precision, "precision") if precision else scale.dtype
    division = division if dtypes.is_float(division) else dtypes.float64

    def encode(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
        return codes_of(_codes(ops.widened(x / scale), zero, dtype, bool(saturate), opset))

    return Coded(with_scales(encode, x.astype(division), scale.astype(division), zero, axis, block_size), dtype)


@converts("DequantizeLinear", since=19)
def dequantize(
    x: AnyTensor,
    scale: AnyTensor,
    zero: AnyTensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    codes, scale, zero = numbers(x), numbers(scale), None if zero is None else numbers(zero)
    if not is_narrow(x.dtype) or narrow.is_integer(x.dtype):
        return quantization.dequantize(codes, scale, zero, axis=axis, block_size=block_size, output_dtype=output_dtype)
    values = with_scales(_decoded, codes, ops.widened(scale), zero, axis, block_size)
    return values.astype(named_type(output_dtype, "output_dtype") if output_dtype else scale.dtype)


@converts("QLinearMatMul", since=21)
def quantized_matmul(
    a: AnyTensor,
    a_scale: Tensor,
    a_zero: AnyTensor,
    b: AnyTensor,
    b_scale: Tensor,
    b_zero: AnyTensor,
    scale: Tensor,
    zero: AnyTensor,
    *,
    opset: int,
) -> AnyTensor:
    dtype, all_bytes = zero.dtype, all(isinstance(x, Tensor) for x in (a, b, zero))
    a, a_zero, b, b_zero, zero = map(numbers, (a, a_zero, b, b_zero, zero))
    if all_bytes:
        return quantization.quantized_matmul(a, a_scale, a_zero, b, b_scale, b_zero, scale, zero)
    product = (a.astype(dtypes.float32) - by_row(a_zero)) @ (b.astype(dtypes.float32) - alone(b_zero))
    factor = ops.widened(by_row(a_scale)) * alone(b_scale) / by_row(scale)
    return _codes(product * factor, by_row(zero), dtype, True, opset)
