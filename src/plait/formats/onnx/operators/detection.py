"""The operators of detectors: choosing among boxes, and reading an image at places that come from data."""

from collections.abc import Sequence

from plait import ops
from plait.formats.onnx.operators.convolution import biased, conformed
from plait.formats.onnx.operators.windows import Ints, given_windows
from plait.formats.source.arguments import (
    as_sizes,
    chosen,
    from_start,
    require_at_least,
    require_length,
    require_rank,
    rounding_once,
)
from plait.formats.source.converters import converts
from plait.ir import dtypes, sizes
from plait.layers import regions
from plait.layers.sampling import real, sample_grid, taps_at, weighted
from plait.layers.suppression import non_max_suppression
from plait.ops import Complaint, Tensor
from plait.ops.shapes import along
from plait.ops.windows import require_fit


@converts("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    name = "GridSample"
    mode = chosen(name, "mode", mode.removeprefix("bi"), ("nearest", "linear", "cubic"))
    chosen(name, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    require_rank(name, x, 3)
    require_rank(name, grid, x.ndim, x.ndim)
    batch, rank, space = x.shape[0], x.ndim - 2, grid.shape[1:-1]
    complaint = Complaint(name, f"a grid of {rank} coordinates for each image", (grid.type, x.type))
    grid = ops.reshape(ops.conform(real(grid), (batch, *space, rank), complaint), (batch, sizes.product(space), rank))
    return ops.reshape(sample_grid(x, grid, mode, padding_mode, align_corners), (*x.shape[:2], *space))


@converts("AffineGrid")
@rounding_once
def affine_grid(matrices: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    """The standard's own definition fails for a batch of one. As in PyTorch, an axis of one pixel is at 0."""
    name, shape = "AffineGrid", as_sizes(size, "size")
    if len(shape) not in (4, 5):
        raise ops.complain(name, "the size of a batch of 2-D or 3-D images", shape)
    batch, _, *space = shape
    rank = len(space)
    complaint = Complaint(name, f"a {rank} by {rank + 1} matrix for each image", (matrices.type, shape))
    columns = ops.expand_dims(ops.conform(matrices, (batch, rank, rank + 1), complaint), range(1, rank + 1))
    grid = columns[..., rank]
    for axis, length in enumerate(space):
        centred = (2 * ops.iota(length) + 1 - length).astype(grid.dtype)
        places = centred / (sizes.maximum(length - 1, 1) if align_corners else length)
        grid = grid + columns[..., rank - 1 - axis] * along(places, 1 + axis, grid)
    return grid


@converts("DeformConv")
@rounding_once
def deform_conv(
    x: Tensor,
    kernel: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    name = "DeformConv"
    kernel = conformed(name, kernel, kernel_shape)
    windows = given_windows(name, x, kernel.shape[2:], strides, dilations, pads)
    require_fit(name, x, windows)
    require_at_least(name, "groups", min(group, offset_group), 1)
    (batch, channels), rank, images = x.shape[:2], len(windows), x.shape[0] * offset_group
    space = tuple(window.length(x.shape[axis]) for axis, window in windows.items())
    count, points = sizes.product(kernel.shape[2:]), sizes.product(space)
    complaint = Complaint(name, "an offset for each tap and output", (offsets.type,))
    offsets = ops.conform(offsets, (batch, offset_group * count * rank, *space), complaint)
    offsets = ops.reshape(offsets.astype(x.dtype), (images, *kernel.shape[2:], rank, *space))
    taps = []
    for i, window in enumerate(windows.values()):
        moved = ops.take(offsets, i, 1 + rank)
        regular = ops.positions(moved.shape, 1 + i) * window.dilation - window.low
        regular = regular + ops.positions(moved.shape, 1 + rank + i) * window.stride
        taps.append(taps_at(ops.reshape(moved + regular, (images, count * points))))
    read = ops.sum(weighted(ops.reshape(x, (images, channels // offset_group, *x.shape[2:])), taps), 3)
    read = read if mask is None else read * ops.reshape(mask, (images, 1, count * points))
    # What is left is a convolution over the taps alone.
    columns = ops.reshape(read, (batch, channels, count, points))
    y = ops.conv(columns, ops.reshape(kernel, (*kernel.shape[:2], count, 1)), [ops.Slide()] * 2, group)
    return biased(name, ops.reshape(y, (batch, kernel.shape[0], *space)), bias)


@converts("RoiAlign")
@rounding_once
def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Tensor:
    name = "RoiAlign"
    transform = coordinate_transformation_mode or ("half_pixel" if opset >= 16 else "output_half_pixel")
    chosen(name, "coordinate_transformation_mode", transform, ("half_pixel", "output_half_pixel"))
    require_rank(name, x, 4, 4)
    require_at_least(name, "output sizes", min(output_height, output_width), 1)
    require_at_least(name, "sampling_ratio", sampling_ratio, 0)
    count = images.size
    boxes = ops.conform(boxes, (count, 4), Complaint(name, "four numbers for each box", (boxes.type, images.type)))
    boxes = boxes.astype(x.dtype) * spatial_scale - (0.5 if transform == "half_pixel" else 0)

    starts, extents = boxes[:, 1::-1], boxes[:, :1:-1] - boxes[:, 1::-1]
    bins = output_height, output_width
    steps = (extents if transform == "half_pixel" else ops.maximum(extents, 1)) / ops.asarray(bins, x.dtype)
    images = _image_numbers(ops.reshape(images, (count,)), x)
    mode = chosen(name, "mode", mode, ("avg", "max"))
    pooled = regions.roi_align(ops.moveaxis(x, 1, -1), images, starts, steps, bins, sampling_ratio, mode)
    return ops.moveaxis(pooled, -1, 1)


def _image_numbers(images: Tensor, x: Tensor) -> Tensor:
    return ops.checked(from_start(images, x.shape[0]), x.shape[0])


@converts("NonMaxSuppression")
def suppress(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    most_overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    name = "NonMaxSuppression"
    require_rank(name, scores, 3, 3)
    batch, _, count = scores.shape
    boxes = ops.conform(boxes, (batch, count, 4), Complaint(name, "a box for each score", (boxes.type, scores.type)))
    boxes, scores = ops.stop_gradient(boxes), ops.stop_gradient(scores)
    first, second = boxes[..., :2], boxes[..., 2:]
    if chosen(name, "center_point_box", str(center_point_box), ("0", "1")) == "1":
        first, second = first - second / 2, first + second / 2
    corners = ops.concat([ops.minimum(first, second), ops.maximum(first, second)], 2)
    limit, overlap = (ops.asarray(0) if x is None else ops.reshape(x, ()) for x in (most, most_overlap))
    return non_max_suppression(corners, scores, limit, overlap, least_score)


@converts("MaxRoiPool")
def max_roi_pool(x: Tensor, boxes: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Tensor:
    name = "MaxRoiPool"
    require_rank(name, x, 4, 4)
    require_length(name, "pooled_shape", pooled_shape, 2)
    require_at_least(name, "pooled_shape", min(pooled_shape), 1)
    require_rank(name, boxes, 2, 2)
    boxes = ops.conform(boxes, (boxes.shape[0], 5), Complaint(name, "five numbers a region", (boxes.type,)))
    scaled = ops.widened(ops.stop_gradient(boxes[:, 1:])) * spatial_scale
    corners = ops.trunc(scaled + ops.sign(scaled) / 2)
    images = _image_numbers(boxes[:, 0].astype(dtypes.int64), x)
    pooled = regions.roi_pool(ops.moveaxis(x, 1, -1), images, corners[:, 1::-1], corners[:, :1:-1], pooled_shape)
    return ops.moveaxis(pooled, -1, 1)
