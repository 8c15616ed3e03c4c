"""Convolution, pooling and sliding windows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from plait import ops
from plait.formats.onnx.export.steps import Wire
from plait.formats.onnx.export.table import defined_as, operand_types, write_as, writes
from plait.formats.onnx.export.writer import Writer
from plait.ir import dtypes, sizes
from plait.ir.graph import Node, TensorType
from plait.ir.sizes import Size
from plait.ops import Padding, Slide, Tensor, Window
from plait.ops.axes import Axes, replaced, touched
from plait.ops.convolution import windows_of


def _has_kernels(x: Wire) -> bool:
    """The standard has no integer convolution, and onnxruntime none in float64."""
    return dtypes.working(x.dtype) == dtypes.float32


def _are_counts(*amounts: Size) -> bool:
    return all(isinstance(amount, int) and amount >= 0 for amount in amounts)


def _attributes(windows: Sequence[Window], *, padded: bool) -> dict[str, Any]:
    _, strides, dilations, low, high = zip(*windows, strict=True)
    return {"strides": strides, "dilations": dilations, **({"pads": low + high} if padded else {})}


def _padded(w: Writer, x: Wire, type: TensorType, paddings: Mapping[int, Padding], fill: float = 0) -> Wire:
    """For padding that an attribute cannot hold."""
    return write_as(w, lambda x: ops.pad(x, paddings, fill), [type], x)


def _margins(windows: Sequence[Window], sign: int = 1) -> dict[int, Padding]:
    return {axis: Padding(sign * window.low, sign * window.high) for axis, window in enumerate(windows, 2)}


@writes("conv")
def conv(w: Writer, node: Node, x: Wire, kernel: Wire) -> Wire:
    types = operand_types(node)
    if not _has_kernels(x) or not node.attrs["slides"]:
        return write_as(w, lambda *tensors: _by_matmul(*tensors, **node.attrs), types, x, kernel)
    windows = windows_of(types[1].shape, node.attrs["slides"])
    if not (padded := all(_are_counts(window.low, window.high) for window in windows)):
        x = _padded(w, x, types[0], _margins(windows))
    return w.op("Conv", x, kernel, group=node.attrs["groups"], **_attributes(windows, padded=padded))


def _by_matmul(x: Tensor, kernel: Tensor, *, slides: Sequence[Slide], groups: int) -> Tensor:
    taps = ops.unfold(x, dict(enumerate(windows_of(kernel.shape, slides), 2)))
    space, depth = taps.shape[2 : x.ndim], sizes.product(kernel.shape[1:])
    taps = ops.moveaxis(taps, range(2, x.ndim), range(-len(space), 0))
    columns = ops.reshape(taps, (x.shape[0], groups, depth, sizes.product(space)))
    rows = ops.reshape(kernel, (groups, kernel.shape[0] // groups, depth))
    return ops.reshape(rows @ columns, (x.shape[0], kernel.shape[0], *space))


@writes("conv_transpose")
def conv_transpose(w: Writer, node: Node, x: Wire, kernel: Wire) -> Wire | None:
    if not _has_kernels(x) or not node.attrs["slides"]:
        return None
    windows, shape = windows_of(node.operands[1].type.shape, node.attrs["slides"]), node.types[0].shape
    padded = all(_are_counts(window.low, window.high) for window in windows)
    y = w.op("ConvTranspose", x, kernel, group=node.attrs["groups"], **_attributes(windows, padded=padded))
    if padded:
        return y
    uncut = (n + window.low + window.high for n, window in zip(shape[2:], windows, strict=True))
    return _padded(w, y, TensorType(x.dtype, (*shape[:2], *uncut)), _margins(windows, -1))


@writes("max_pool", "sum_pool")
def pool(w: Writer, node: Node, x: Wire) -> Wire | None:
    """The standard operators take a batch, channels and up to three axes with windows of a fixed size."""
    axes, is_max = node.attrs["axes"], node.op.name == "max_pool"
    windows = [window or Window(1) for window in axes[2:]]
    taps = tuple(window.size for window in windows)
    if not _has_kernels(x) or any(axes[:2]) or not 1 <= len(windows) <= 3 or not _are_counts(*taps):
        return None
    # onnxruntime wants less padding than a window has taps.
    padded = all(_are_counts(low, high, size - 1 - low, size - 1 - high) for size, _, _, low, high in windows)
    if not padded:
        x = _padded(w, x, node.operands[0].type, _margins(windows), -math.inf if is_max else 0)
    attrs = {"kernel_shape": taps, **_attributes(windows, padded=padded)}
    if is_max:
        return w.op("MaxPool", x, **attrs)
    return w.op("Mul", w.op("AveragePool", x, count_include_pad=1, **attrs), math.prod(map(int, taps)))


def _places(count: Size, window: Window) -> Tensor:
    """Where each tap of each window lies."""
    return ops.expand_dims(ops.iota(count), 1) * window.stride + ops.iota(window.size) * window.dilation


def _unfold(x: Tensor, *, axes: Axes) -> Tensor:
    (axis,) = touched(axes)
    return ops.lookup(x, _places(axes[axis].length(x.shape[axis]), axes[axis]), axis)


def _fold(x: Tensor, *, axis: int, window: Window, length: Size) -> Tensor:
    places = _places(x.shape[axis], window)
    taps = ops.reshape(x, (*x.shape[:axis], places.size, *x.shape[axis + 2 :]))
    places = ops.reshape(places, replaced([1] * taps.ndim, axis, places.size))
    zeros = ops.full(replaced(taps.shape, axis, length), 0, x.dtype)
    return ops.scatter(zeros, ops.broadcast_to(places, taps.shape), taps, axis, "add")


writes("unfold")(defined_as(_unfold))
writes("fold")(defined_as(_fold))
