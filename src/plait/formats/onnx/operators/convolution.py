"""Convolution and its transpose."""

from collections.abc import Iterable

from plait import ops
from plait.formats.onnx.operators.windows import Ints, auto_padded, given_windows, padding_mode, shared_out
from plait.formats.source.arguments import (
    NotYetKnownError,
    chosen,
    require_at_least,
    require_length,
    require_one_type,
    require_rank,
)
from plait.formats.source.converters import converts
from plait.ir import sizes
from plait.ir.sizes import Shape
from plait.ops import Complaint, Slide, Span, Tensor, Window
from plait.ops.shapes import along


def conformed(operation: str, kernel: Tensor, kernel_shape: Ints) -> Tensor:
    if not kernel_shape:
        return kernel
    complaint = Complaint(operation, "weights that match kernel_shape", (kernel.type, tuple(kernel_shape)))
    return ops.conform(kernel, (*kernel.shape[:2], *kernel_shape), complaint)


def _slides(windows: Iterable[Window]) -> list[Slide]:
    return [Slide(*window[1:]) for window in windows]


def biased(operation: str, y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    complaint = Complaint(operation, "one bias for each output channel", (bias.type, y.type))
    return y + along(ops.conform(bias, y.shape[1:2], complaint), 1, y)


@converts("Conv")
def conv(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    require_one_type("Conv", x, kernel, bias)
    kernel = conformed("Conv", kernel, kernel_shape)
    windows = given_windows("Conv", x, kernel.shape[2:], strides, dilations, pads)
    slides = _slides(auto_padded("Conv", x, windows, auto_pad).values())
    return biased("Conv", ops.conv(x, kernel, slides, group), bias)


@converts("ConvTranspose")
def conv_transpose(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    name = "ConvTranspose"
    require_one_type(name, x, kernel, bias)
    kernel = conformed(name, kernel, kernel_shape)
    windows = given_windows(name, x, kernel.shape[2:], strides, dilations, pads)
    mode = padding_mode(name, auto_pad)
    extras = output_padding or (0,) * len(windows)
    require_length(name, "output_padding", extras, len(windows))
    wanted: Shape = ()
    if output_shape:
        # Some exporters include the batch and the channels.
        wanted = tuple(output_shape[2:] if len(output_shape) == x.ndim else output_shape)
        require_length(name, "output_shape", wanted, len(windows))
    elif mode.startswith("SAME"):
        wanted = tuple(x.shape[axis] * window.stride for axis, window in windows.items())

    trimmed = []
    for i, (axis, window) in enumerate(windows.items()):
        if wanted:
            excess = (x.shape[axis] - 1) * window.stride + window.reach + extras[i] - wanted[i]
            window = shared_out(window, sizes.maximum(excess, 0), mode)
            # An output longer than the full result grows at its high end.
            window = window._replace(high=excess - window.low)
        elif mode == "VALID":
            window = window._replace(low=0, high=0)
        trimmed.append(window._replace(high=window.high - extras[i]))
    return biased(name, ops.conv_transpose(x, kernel, _slides(trimmed), group), bias)


@converts("CausalConvWithState")
def causal_conv(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Tensor]:
    name = "CausalConvWithState"
    for operand in (x, kernel):
        require_rank(name, operand, 3, 3)
    (batch, channels, length), window = x.shape, Window(kernel.shape[2], dilation=dilation)
    require_at_least(name, "dilation", dilation, 1)
    if not isinstance(channels, int):
        raise NotYetKnownError(ops.asarray(channels), "a number of groups")
    remembered = (batch, channels, window.reach - 1)
    if past is not None:
        past = ops.conform(past, remembered, Complaint(name, "a state as long as the kernel's reach", (past.type,)))
    whole = ops.concat([ops.full(remembered, 0, x.dtype) if past is None else past, x], 2)
    # One more output than is wanted lets the input be empty.
    y = ops.conv(ops.widened(whole), ops.widened(kernel), [Slide(1, dilation, high=1)], max(channels, 1))
    y = biased(name, ops.strided_slice(y, {2: Span(0, length)}), bias)
    if chosen(name, "activation", activation, ("none", "silu", "swish")) != "none":
        y = y * ops.sigmoid(y)
    return [y.astype(x.dtype), ops.strided_slice(whole, {2: Span(length, window.reach - 1)})]
