"""Moving blocks of an image between space and channels."""

from plait import ops
from plait.formats.onnx.operators.windows import Ints, given_windows
from plait.formats.source.arguments import as_sizes, chosen, require_at_least, require_rank
from plait.formats.source.converters import converts
from plait.ir import sizes
from plait.ir.sizes import Size
from plait.ops import Complaint, Tensor, Window
from plait.ops.windows import require_fit


def _channels_vary_fastest(operation: str, x: Tensor, blocksize: int, mode: str) -> bool:
    require_rank(operation, x, 4, 4)
    require_at_least(operation, "blocksize", blocksize, 1)
    return chosen(operation, "mode", mode, ("DCR", "CRD")) == "DCR"


@converts("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    inner = _channels_vary_fastest("DepthToSpace", x, blocksize, mode)
    (batch, _, height, width), channels, block = x.shape, x.shape[1] // blocksize**2, (blocksize, blocksize)
    blocks = ops.reshape(x, (batch, *((*block, channels) if inner else (channels, *block)), height, width))
    blocks = ops.permute_dims(blocks, (0, 3, 4, 1, 5, 2) if inner else (0, 1, 4, 2, 5, 3))
    return ops.reshape(blocks, (batch, channels, height * blocksize, width * blocksize))


@converts("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    inner = _channels_vary_fastest("SpaceToDepth", x, blocksize, mode)
    batch, channels, height, width = *x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    blocks = ops.reshape(x, (batch, channels, height, blocksize, width, blocksize))
    blocks = ops.permute_dims(blocks, (0, 3, 5, 1, 2, 4) if inner else (0, 1, 3, 5, 2, 4))
    return ops.reshape(blocks, (batch, channels * blocksize**2, height, width))


@converts("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    require_rank("Col2Im", x, 3, 3)
    space, block = as_sizes(image_shape, "image_shape"), as_sizes(block_shape, "block_shape")
    batch, channels = x.shape[0], x.shape[1] // sizes.product(block)
    image = ops.full((batch, channels, *space), 0)
    windows = given_windows("Col2Im", image, block, strides, dilations, pads)
    require_fit("Col2Im", image, windows)
    counts = [window.length(image.shape[axis]) for axis, window in windows.items()]
    complaint = Complaint("Col2Im", "one column for each block of the image", (x.type, space, block))
    x = ops.conform(x, (batch, channels * sizes.product(block), sizes.product(counts)), complaint)
    y = ops.reshape(x, (batch, channels, *block, *counts))
    for i, window in enumerate(windows.values()):
        y = _overlapped(ops.moveaxis(y, (2, 2 + len(block) - i), (-2, -1)), window, space[i])
    return y.astype(x.dtype)


def _overlapped(x: Tensor, window: Window, length: Size) -> Tensor:
    """Adds [..., tap, window] up to [..., length]: each element sums the windows that have a tap on it."""
    count, taps = x.shape[-1], ops.iota(window.size)
    starts = ops.iota(length)[:, None] + window.low - taps * window.dilation
    which = ops.truncate_divide(starts, window.stride)
    lands = (starts >= 0) & (which * window.stride == starts) & (which < count)
    flat = ops.reshape(x, (*x.shape[:-2], window.size * count))
    return ops.sum(ops.where(lands, ops.lookup(flat, ops.where(lands, taps * count + which, 0), x.ndim - 2), 0), -1)
