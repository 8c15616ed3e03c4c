"""The attributes that convolution and pooling share."""

from collections.abc import Sequence

from plait import ops
from plait.errors import ArgumentError
from plait.formats.source.arguments import chosen, require_length, require_rank
from plait.ir import sizes
from plait.ir.sizes import Size
from plait.ops import Tensor, Window

Ints = Sequence[int] | None


def given_windows(
    operation: str, x: Tensor, kernel_shape: Sequence[Size], strides: Ints, dilations: Ints, pads: Ints
) -> dict[int, Window]:
    """The window along each spatial axis of `x`, with the padding that `pads` gives."""
    require_rank(operation, x, 3)
    rank = x.ndim - 2
    strides, dilations, pads = strides or (1,) * rank, dilations or (1,) * rank, pads or (0,) * (2 * rank)
    for what, items in (("a kernel shape", kernel_shape), ("strides", strides), ("dilations", dilations)):
        require_length(operation, what, items, rank)
    require_length(operation, "pads", pads, 2 * rank)
    if min(*strides, *dilations) < 1:
        need = "strides and dilations of at least 1"
        raise ops.complain(operation, need, tuple(strides), tuple(dilations), kind=ArgumentError)
    return {2 + i: Window(kernel_shape[i], strides[i], dilations[i], pads[i], pads[rank + i]) for i in range(rank)}


def padding_mode(operation: str, auto_pad: str) -> str:
    return chosen(operation, "auto_pad", auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


def shared_out(window: Window, total: Size, auto_pad: str) -> Window:
    """Splits padding between the two ends. Only SAME_UPPER puts an odd one at the high end."""
    low = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return window._replace(low=low, high=total - low)


def auto_padded(operation: str, x: Tensor, windows: dict[int, Window], auto_pad: str) -> dict[int, Window]:
    """The windows with the padding that `auto_pad` asks for, which overrides any other."""
    if (mode := padding_mode(operation, auto_pad)) == "NOTSET":
        return windows

    def total(length: Size, window: Window) -> Size:
        last = (sizes.ceil_divide(length, window.stride) - 1) * window.stride
        return 0 if mode == "VALID" else sizes.maximum(last + window.reach - length, 0)

    return {axis: shared_out(window, total(x.shape[axis], window), mode) for axis, window in windows.items()}
