"""The operators of detectors: choosing among boxes, and reading an image at places that come from data."""

from collections.abc import Sequence

import numpy as np

from plait import ops
from plait.formats.onnx.operators.convolution import biased, conformed
from plait.formats.onnx.operators.windows import Ints, given_windows
from plait.formats.source.arguments import (
    chosen,
    from_start,
    require_at_least,
    require_length,
    require_rank,
    rounding_once,
)
from plait.formats.source.converters import converts
from plait.ir import dtypes, sizes
from plait.ir.sizes import Size
from plait.layers.sampling import real, sample_grid, taps_at, weighted
from plait.layers.suppression import non_max_suppression
from plait.ops import Complaint, Tensor
from plait.ops.loops import Tensors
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
    columns = ops.reshape(read, (batch, group, channels // group * count, points))
    y = ops.reshape(kernel, (group, kernel.shape[0] // group, kernel.shape[1] * count)) @ columns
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

    def samples(axis: int, bins: int) -> tuple[Tensor, Tensor]:
        """Places [box, bin, sample], and which of them count, since each box may need another number."""
        start, extent = boxes[:, 3 - axis], boxes[:, 5 - axis] - boxes[:, 3 - axis]
        step = (extent if transform == "half_pixel" else ops.maximum(extent, 1)) / bins
        each = ops.full([count], sampling_ratio) if sampling_ratio else ops.ceil(step).astype(dtypes.int64)
        within = ops.iota(sampling_ratio or ops.as_size(ops.maximum(ops.max(each), 1), "samples"))
        start, step, each = (t[:, None, None] for t in (start, step, each))
        places = start + ops.iota(bins)[:, None] * step + (within.astype(x.dtype) + 0.5) * step / each
        return places, within < each

    (down, down_counts), (across, across_counts) = samples(2, output_height), samples(3, output_width)
    counted = down_counts[:, :, :, None, None] & across_counts[:, None, None]
    shape = (count, *down.shape[1:], *across.shape[1:])
    # The images are stacked as one more axis, so that none is copied for each box.
    images = ops.checked(from_start(images, x.shape[0]), x.shape[0])
    which = ops.reshape(images, (count, 1, 1, 1, 1)).astype(x.dtype)
    taps = [taps_at(ops.reshape(ops.broadcast_to(which, shape), (1, sizes.product(shape))), "nearest")]
    for places, length in ((down[:, :, :, None, None], x.shape[2]), (across[:, None, None], x.shape[3])):
        # Up to one pixel outside, the edge is repeated; further out, the image is zero.
        places = ops.where((places < -1) | (places > length), -2, ops.clip(places, 0, length - 1))
        taps.append(taps_at(ops.reshape(ops.broadcast_to(places, shape), (1, sizes.product(shape)))))
    read = ops.reshape(weighted(ops.moveaxis(x, 0, 1)[None], taps), (x.shape[1], *shape, 4))
    total = ops.sum(counted, range(1, 5))[:, None, None]
    if chosen(name, "mode", mode, ("avg", "max")) == "avg":
        y = ops.sum(ops.where(counted[..., None], read, 0), (3, 5, 6)) / ops.maximum(total, 1)
    else:
        y = ops.where(total > 0, ops.max(ops.where(counted[..., None], read, -float("inf")), (3, 5, 6)), 0)
    return ops.moveaxis(y, 0, 1)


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
def max_roi_pool(x: Tensor, regions: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Tensor:
    name = "MaxRoiPool"
    require_rank(name, x, 4, 4)
    require_length(name, "pooled_shape", pooled_shape, 2)
    require_at_least(name, "pooled_shape", min(pooled_shape), 1)
    require_rank(name, regions, 2, 2)
    regions = ops.conform(regions, (regions.shape[0], 5), Complaint(name, "five numbers a region", (regions.type,)))

    def pool(_: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
        scaled = ops.widened(ops.stop_gradient(row[0][1:])) * spatial_scale
        left, top, right, bottom = ops.trunc(scaled + ops.sign(scaled) / 2)
        down = _bins(top, bottom, pooled_shape[0], x.shape[2])
        across = _bins(left, right, pooled_shape[1], x.shape[3])
        image = ops.take(x, from_start(row[0][0].astype(dtypes.int64), x.shape[0]))
        bands = ops.max(ops.where(down[:, :, None], image[:, None], -np.inf), 2)
        cells = ops.max(ops.where(across, bands[:, :, None], -np.inf), 3)
        return [], [ops.where(ops.max(down, 1)[:, None] & ops.max(across, 1), cells, 0)]

    return ops.scan(pool, [], [regions], regions.shape[0])[1][0]


def _bins(first: Tensor, last: Tensor, count: int, length: Size) -> Tensor:
    """For each of `count` bins from `first` to `last`, which places of an axis lie in it."""
    edges = ops.iota(count + 1)[:, None] * (ops.maximum(last - first + 1, 1) / count)
    places = ops.iota(length) - first
    return (ops.floor(edges[:-1]) <= places) & (places < ops.ceil(edges[1:]))
