"""Quantised values: to them, from them, and products of them."""

from collections.abc import Callable
from typing import Any

from plait import ops
from plait.errors import DTypeError
from plait.formats.onnx.operators.convolution import conv
from plait.formats.source.arguments import named_type, require_at_least
from plait.formats.source.converters import converts
from plait.formats.source.signatures import with_attributes_of
from plait.ir import dtypes, sizes
from plait.ops import Complaint, Padding, Span, Tensor, quantization
from plait.ops.quantization import BYTES, centred, to_codes
from plait.ops.shapes import along


def spread(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """Scales or zero points, of the whole tensor or along an axis, shaped to broadcast against `x`."""
    if values.size == 1 or _is_per_tensor(x, axis):
        return ops.reshape(values, ())
    axis = ops.normalize_axis("quantisation", axis, x)
    return along(ops.conform(values, [x.shape[axis]], _mismatch(values, x, axis)), axis, x)


def with_scales(
    function: Callable[..., Tensor], x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block_size: int
) -> Tensor:
    """An element-wise `function(x, scale, zero)`, whose scales serve the whole tensor, an axis or its blocks."""
    require_at_least("quantisation", "block_size", block_size, 0)
    if not block_size:
        return function(x, spread(scale, x, axis), None if zero is None else spread(zero, x, axis))
    # Blocks get an axis of their own. Were the scales repeated instead, folding would store one for each weight.
    axis = ops.normalize_axis("quantisation", axis, x)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    count, size = sizes.ceil_divide(length, block_size), sizes.minimum(block_size, length)

    def by_block(values: Tensor) -> Tensor:
        return ops.expand_dims(ops.conform(values, (*before, count, *after), _mismatch(values, x, axis)), axis + 1)

    blocks = ops.reshape(ops.pad(x, {axis: Padding(high=count * size - length)}), (*before, count, size, *after))
    y = function(blocks, by_block(scale), None if zero is None else by_block(zero))
    return ops.strided_slice(ops.reshape(y, (*before, count * size, *after)), {axis: Span(0, length)})


def _whole_or_by_axis(
    x: Tensor, scale: Tensor, zero: Tensor | None, axis: int
) -> tuple[Tensor, Tensor | None, int | None]:
    """The scale, zero point and axis as `plait.ops.quantization` takes them."""
    if (scale.size == 1 and (zero is None or zero.size == 1)) or _is_per_tensor(x, axis):
        return ops.reshape(scale, ()), None if zero is None else ops.reshape(zero, ()), None
    axis = ops.normalize_axis("quantisation", axis, x)

    def matched(values: Tensor) -> Tensor:
        if values.size == 1:
            return ops.full([x.shape[axis]], alone(values))
        return ops.conform(values, [x.shape[axis]], _mismatch(values, x, axis))

    return matched(scale), None if zero is None else matched(zero), axis


def _is_per_tensor(x: Tensor, axis: int) -> bool:
    """A vector lacks the default axis."""
    return x.ndim == axis == 1


def _mismatch(values: Tensor, x: Tensor, axis: int) -> Complaint:
    return Complaint("quantisation", f"scales and zero points that match axis {axis}", (values.type, x.type))


def _centred(codes: Tensor, zero: Tensor | None) -> Tensor:
    if not dtypes.is_integer(codes.dtype):
        raise ops.complain("dequantisation", "integer codes", codes.type, kind=DTypeError)
    return centred(codes, zero)


@converts("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Tensor:
    implied = dtypes.uint8 if zero is None else zero.dtype
    dtype = named_type(output_dtype, "output_dtype") if output_dtype else implied
    if not dtypes.is_integer(dtype) or (zero is not None and zero.dtype != dtype):
        raise ops.complain("QuantizeLinear", "one integer type for codes", dtype, implied, kind=DTypeError)
    division = named_type(precision, "precision") if precision else scale.dtype
    division = division if dtypes.is_float(division) else dtypes.float64
    if dtype in BYTES and not block_size:
        scale, zero, along_axis = _whole_or_by_axis(x, scale.astype(division), zero, axis)
        return quantization.quantize(x.astype(division), scale, zero, dtype, along_axis)
    x, scale = x.astype(division), scale.astype(division)
    return with_scales(lambda x, scale, zero: to_codes(x / scale, zero, dtype), x, scale, zero, axis, block_size)


@converts("DequantizeLinear")
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    dtype = named_type(output_dtype, "output_dtype") if output_dtype else scale.dtype
    if _are_bytes(x, zero) and dtypes.is_float(dtype) and dtype == scale.dtype and not block_size:
        return quantization.dequantize(x, *_whole_or_by_axis(x, scale, zero, axis))
    values = with_scales(
        lambda x, scale, zero: _centred(x, zero) * scale, x, ops.widened(scale), zero, axis, block_size
    )
    return values.astype(dtype)


@converts("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> list[Tensor]:
    return list(quantization.quantize_dynamically(x))


def _are_bytes(codes: Tensor, zero: Tensor | None) -> bool:
    return codes.dtype in BYTES and (zero is None or zero.dtype == codes.dtype)


def by_row(values: Tensor) -> Tensor:
    return values[:, None] if values.ndim == 1 and values.size != 1 else alone(values)


def alone(values: Tensor) -> Tensor:
    return ops.reshape(values, ()) if values.size == 1 else values


@converts("MatMulInteger")
def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    a_zero = ops.asarray(0, a.dtype) if a_zero is None else by_row(a_zero)
    b_zero = ops.asarray(0, b.dtype) if b_zero is None else alone(b_zero)
    if _are_bytes(a, a_zero) and _are_bytes(b, b_zero):
        return quantization.integer_matmul(a, b, a_zero, b_zero)
    return _centred(a, a_zero) @ _centred(b, b_zero)


@converts("QLinearMatMul")
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    factor = ops.widened(by_row(a_scale)) * alone(b_scale) / by_row(scale)
    return to_codes(integer_matmul(a, b, a_zero, b_zero) * factor, by_row(zero), zero.dtype)


@converts("ConvInteger")
@with_attributes_of(conv)
def integer_conv(
    x: Tensor, kernel: Tensor, x_zero: Tensor | None = None, kernel_zero: Tensor | None = None, **attrs: Any
) -> Tensor:
    return conv(
        _centred(x, None if x_zero is None else ops.reshape(x_zero, ())),
        _centred(kernel, None if kernel_zero is None else spread(kernel_zero, kernel, 0)),
        **attrs,
    )


@converts("QLinearConv")
@with_attributes_of(conv)
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    kernel: Tensor,
    kernel_scale: Tensor,
    kernel_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **attrs: Any,
) -> Tensor:
    sums = integer_conv(x, kernel, x_zero, kernel_zero, **attrs)
    sums = sums if bias is None else sums + spread(bias, sums, 1)
    factor = ops.reshape(x_scale, ()) * spread(kernel_scale, sums, 1) / ops.reshape(scale, ())
    return to_codes(sums * factor, ops.reshape(zero, ()), zero.dtype)
