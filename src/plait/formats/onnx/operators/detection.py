"""Choosing among boxes, and pooling within them."""

from collections.abc import Sequence

import numpy as np

from plait import ops
from plait.formats.source.arguments import chosen, from_start, require_at_least, require_length, require_rank
from plait.formats.source.converters import converts
from plait.ir import dtypes
from plait.ir.sizes import Size
from plait.layers.suppression import non_max_suppression
from plait.ops import Complaint, Tensor
from plait.ops.loops import Tensors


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
