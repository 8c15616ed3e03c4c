"""Convolution and its transpose."""

from collections.abc import Iterable

from plait import ops
from plait.formats.onnx.converters import along, converts, require_length
from plait.formats.onnx.operators.windows import Ints, auto_padded, given_windows, padding_mode, shared_out
from plait.ir import sizes
from plait.ir.sizes import Shape
from plait.ops import Complaint, Slide, Tensor, Window


def _conformed(operation: str, kernel: Tensor, kernel_shape: Ints) -> Tensor:
    if not kernel_shape:
        return kernel
    complaint = Complaint(operation, "weights that match kernel_shape", (kernel.type, tuple(kernel_shape)))
    return ops.conform(kernel, (*kernel.shape[:2], *kernel_shape), complaint)


def _slides(windows: Iterable[Window]) -> list[Slide]:
    return [Slide(*window[1:]) for window in windows]


def _biased(operation: str, y: Tensor, bias: Tensor | None) -> Tensor:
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
    kernel = _conformed("Conv", kernel, kernel_shape)
    windows = given_windows("Conv", x, kernel.shape[2:], strides, dilations, pads)
    slides = _slides(auto_padded("Conv", x, windows, auto_pad).values())
    return _biased("Conv", ops.conv(x, kernel, slides, group), bias)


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
    kernel = _conformed(name, kernel, kernel_shape)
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
    return _biased(name, ops.conv_transpose(x, kernel, _slides(trimmed), group), bias)
