"""Pooling, over windows and over all of space."""

from collections.abc import Sequence

from plait import ops
from plait.formats.onnx.operators.windows import Ints, auto_padded, given_windows, padding_mode
from plait.formats.source.arguments import require_rank
from plait.formats.source.converters import converts
from plait.ops import Padding, Tensor, Window


def _rounded(x: Tensor, windows: dict[int, Window], ceil_mode: int, auto_pad: str) -> dict[int, Window]:
    # With automatic padding, the standard's two formulas give the same length.
    if not ceil_mode or padding_mode("pooling", auto_pad) != "NOTSET":
        return windows
    return {axis: window.rounded_up(x.shape[axis]) for axis, window in windows.items()}


def _flat_positions(x: Tensor, column_major: bool) -> Tensor:
    space = range(2, x.ndim)
    order = (0, 1, *(reversed(space) if column_major else space))
    return ops.permute_dims(ops.reshape(ops.iota(x.size), [x.shape[axis] for axis in order]), order)


@converts("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    outputs: int,
) -> list[Tensor]:
    windows = given_windows("MaxPool", x, kernel_shape, strides, dilations, pads)
    windows = _rounded(x, auto_padded("MaxPool", x, windows, auto_pad), ceil_mode, auto_pad)
    if outputs == 1:
        return [ops.max_pool(x, windows)]
    indices = ops.max_pool_labels(x, _flat_positions(x, False), windows)
    if storage_order:
        # Ties go to the first in row-major order, however the positions are then counted.
        renumbered = ops.reshape(_flat_positions(x, True), (x.size,))
        indices = ops.take(renumbered, ops.minimum(indices, x.size - 1))
    return [ops.max_pool(x, windows), indices]


@converts("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    windows = given_windows("AveragePool", x, kernel_shape, strides, dilations, pads)
    windows = auto_padded("AveragePool", x, windows, auto_pad)
    counted = {axis: Padding(w.low, w.high) for axis, w in windows.items()} if count_include_pad else None
    return ops.average_pool(x, _rounded(x, windows, ceil_mode, auto_pad), counted)


@converts("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: float = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    windows = given_windows("LpPool", x, kernel_shape, strides, dilations, pads)
    windows = _rounded(x, auto_padded("LpPool", x, windows, auto_pad), ceil_mode, auto_pad)
    return _root(ops.sum_pool(abs(ops.widened(x)) ** p, windows), p).astype(x.dtype)


def _root(x: Tensor, p: float) -> Tensor:
    """With the subgradient 0 at zero."""
    is_zero = (x == 0) & (p > 0)
    return ops.where(is_zero, 0, ops.where(is_zero, 1, x) ** (1 / ops.asarray(p, x.dtype)))


def _space(operation: str, x: Tensor) -> range:
    require_rank(operation, x, 2)
    return range(2, x.ndim)


@converts("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return ops.mean(x, _space("GlobalAveragePool", x), keepdims=True)


@converts("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return ops.max(x, _space("GlobalMaxPool", x), keepdims=True)


@converts("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    total = ops.sum(abs(ops.widened(x)) ** p, _space("GlobalLpPool", x), keepdims=True)
    return _root(total, p).astype(x.dtype)
