"""Pooling over the last one to three axes."""

from typing import Any

from plait import ops
from plait.errors import ArgumentError
from plait.ir import dtypes, sizes
from plait.nn.arguments import PerAxis, Space, of_rank
from plait.nn.containers import Applied
from plait.ops import Padding, Tensor, Window
from plait.ops.sources import TensorLike, floating
from plait.settings import count


def _windows(
    space: Space, x: Tensor, size: PerAxis, stride: PerAxis | None, padding: PerAxis, dilation: PerAxis
) -> dict[int, Window]:
    margins = space.each("padding", padding, 0)
    settings = (
        space.each("kernel_size", size),
        space.each("stride", size if stride is None else stride),
        space.each("dilation", dilation),
    )
    windows = dict(zip(space.axes(x), map(Window, *settings, margins, margins), strict=True))
    if not all(sizes.at_most(2 * window.low, window.reach) for window in windows.values()):
        raise ops.complain(space.name, "padding of at most half the window", padding, kind=ArgumentError)
    return windows


def _rounded(x: Tensor, windows: dict[int, Window], ceil_mode: bool) -> dict[int, Window]:
    return {axis: window.rounded_up(x.type.shape[axis]) if ceil_mode else window for axis, window in windows.items()}


def _max_pool(
    space: Space,
    input: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The greatest element of each window. Elements that tie share the derivative evenly.

    `return_indices` adds, as int64, the flat position within its channel of the first such element.
    """
    x = ops.asarray(input)
    windows = _rounded(x, _windows(space, x, kernel_size, stride, padding, dilation), ceil_mode)
    greatest, plane = ops.max_pool(x, windows), x.type.shape[-space.rank :]
    if not return_indices:
        return greatest
    return greatest, ops.max_pool_labels(x, ops.reshape(ops.iota(sizes.product(plane)), plane), windows)


def _min_pool(
    space: Space,
    input: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Any:
    """The least element of each window. Padding is never the least."""
    x = ops.asarray(input)
    # Unlike negation, inversion reverses the order of all integers.
    reverse = ops.negative if dtypes.is_float(x.dtype) else ops.bitwise_invert
    return reverse(_max_pool(space, reverse(x), kernel_size, stride, padding, dilation, ceil_mode))


def _avg_pool(
    space: Space,
    input: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: PerAxis = 1,
) -> Tensor:
    """The mean of each window. What a window overhangs in `ceil_mode` never counts towards its divisor."""
    x = floating(input)
    windows = _windows(space, x, kernel_size, stride, padding, dilation)
    if divisor_override is not None:
        totals = ops.sum_pool(ops.widened(x), _rounded(x, windows, ceil_mode))
        return (totals / count("divisor_override", divisor_override)).astype(x.dtype)
    counted = {axis: Padding(window.low, window.high) for axis, window in windows.items() if count_include_pad}
    return ops.average_pool(x, _rounded(x, windows, ceil_mode), counted)


max_pool1d, max_pool2d, max_pool3d = of_rank(1, _max_pool), of_rank(2, _max_pool), of_rank(3, _max_pool)
min_pool1d, min_pool2d, min_pool3d = of_rank(1, _min_pool), of_rank(2, _min_pool), of_rank(3, _min_pool)
avg_pool1d, avg_pool2d, avg_pool3d = of_rank(1, _avg_pool), of_rank(2, _avg_pool), of_rank(3, _avg_pool)


# PyTorch's layers take `return_indices` before `ceil_mode`, and its functions after.
class MaxPool1d(Applied, function=max_pool1d, last="ceil_mode"): ...


class MaxPool2d(Applied, function=max_pool2d, last="ceil_mode"): ...


class MaxPool3d(Applied, function=max_pool3d, last="ceil_mode"): ...


class AvgPool1d(Applied, function=avg_pool1d): ...


class AvgPool2d(Applied, function=avg_pool2d): ...


class AvgPool3d(Applied, function=avg_pool3d): ...


class MinPool1d(Applied, function=min_pool1d): ...


class MinPool2d(Applied, function=min_pool2d): ...


class MinPool3d(Applied, function=min_pool3d): ...
