"""Choosing among boxes, and pooling within them."""

from collections.abc import Sequence

import numpy as np

from plait import ops
from plait.formats.onnx.operators.loops import Tensors
from plait.formats.source.arguments import chosen, from_start, require_at_least, require_length, require_rank
from plait.formats.source.converters import converts
from plait.ir import dtypes
from plait.ir.sizes import Size
from plait.ops import Complaint, Tensor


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
    batch, classes, count = scores.shape
    boxes = ops.conform(boxes, (batch, count, 4), Complaint(name, "a box for each score", (boxes.type, scores.type)))
    boxes, scores = ops.stop_gradient(boxes), ops.stop_gradient(scores)
    first, second = boxes[..., :2], boxes[..., 2:]
    if chosen(name, "center_point_box", str(center_point_box), ("0", "1")) == "1":
        first, second = first - second / 2, first + second / 2
    corners = ops.concat([ops.minimum(first, second), ops.maximum(first, second)], 2)
    limit, overlap = (ops.asarray(0) if x is None else ops.reshape(x, ()) for x in (most, most_overlap))

    def choose(_: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
        """For one image and class: the chosen boxes in order of score, with -1 in the other places."""
        image, own = row
        (candidates,) = (ops.iota(count),) if least_score is None else ops.nonzero(own > ops.reshape(least_score, ()))
        candidates = ops.lookup(candidates, ops.argsort(ops.lookup(own, candidates, 0), descending=True), 0)
        sides = ops.lookup(ops.reshape(corners, (batch * count, 4)), image * count + candidates, 0).mT
        chosen_ones = ops.where(_greedy(sides, limit, overlap), candidates, -1)
        return [], [ops.scatter(ops.full([count], -1), ops.iota(candidates.size), chosen_ones, 0)]

    images = ops.broadcast_to(ops.iota(batch)[:, None], (batch, classes))
    rows = [ops.reshape(images, (batch * classes,)), ops.reshape(scores, (batch * classes, count))]
    _, (found,) = ops.scan(choose, [], rows, batch * classes)
    image, label, place = ops.nonzero(ops.reshape(found, scores.shape) >= 0)
    box = ops.lookup(ops.reshape(found, (found.size,)), (image * classes + label) * count + place, 0)
    return ops.stack([image, label, box], 1)


def _greedy(sides: Tensor, limit: Tensor, most_overlap: Tensor) -> Tensor:
    """Which boxes are kept. They come best first, as four rows: two of low sides, then two of high ones."""
    count = sides.shape[1]
    places, areas = ops.iota(count), (sides[2] - sides[0]) * (sides[3] - sides[1])

    def keep(_: Tensor, best: Tensor, kept: Tensor, alive: Tensor) -> Tensors:
        own = ops.lookup(sides, best, 1)
        height, width = (ops.minimum(sides[i + 2], own[i + 2]) - ops.maximum(sides[i], own[i]) for i in range(2))
        shared = ops.maximum(height, 0) * ops.maximum(width, 0)
        covered = shared / (areas + ops.lookup(areas, best, 0) - shared) > most_overlap
        alive = alive & ~(covered & (places > best))
        following = ops.min(ops.where(alive & (places > best), places, count))
        return [(following < count) & (kept + 1 < limit), following, kept + 1, alive]

    start = [(ops.asarray(count) > 0) & (limit > 0), ops.asarray(0), ops.asarray(0), ops.full([count], True)]
    _, end, _, alive = ops.while_loop(keep, start)
    return alive & (places < end)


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
