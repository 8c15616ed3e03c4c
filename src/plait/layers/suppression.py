"""Non-maximum suppression (NMS)."""

from plait import ops
from plait.ops import Tensor
from plait.ops.loops import Tensors


def non_max_suppression(
    corners: Tensor, scores: Tensor, limit: Tensor, overlap: Tensor, least_score: Tensor | None
) -> Tensor:
    """Rows of (image, class, box), from low and high `corners` [image, box, 4] and `scores` [image, class, box]."""
    batch, classes, count = scores.type.shape

    def choose(_: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
        """For one image and class: the chosen boxes in order of score, with -1 in the other places."""
        image, own = row
        (candidates,) = (ops.iota(count),) if least_score is None else ops.nonzero(own > ops.reshape(least_score, ()))
        candidates = ops.lookup(candidates, ops.argsort(ops.lookup(own, candidates, 0), descending=True), 0)
        sides = ops.lookup(ops.reshape(corners, (batch * count, 4)), image * count + candidates, 0).mT
        chosen_ones = ops.where(_greedy(sides, limit, overlap), candidates, -1)
        return [], [ops.scatter(ops.full([count], -1), ops.iota(candidates.type.size), chosen_ones, 0)]

    images = ops.broadcast_to(ops.iota(batch)[:, None], (batch, classes))
    rows = [ops.reshape(images, (batch * classes,)), ops.reshape(scores, (batch * classes, count))]
    _, (found,) = ops.scan(choose, [], rows, batch * classes)
    image, label, place = ops.nonzero(ops.reshape(found, scores.type.shape) >= 0)
    box = ops.lookup(ops.reshape(found, (found.type.size,)), (image * classes + label) * count + place, 0)
    return ops.stack([image, label, box], 1)


def _greedy(sides: Tensor, limit: Tensor, most_overlap: Tensor) -> Tensor:
    """Which boxes are kept. They come best first, as four rows: two of low sides, then two of high ones."""
    count = sides.type.shape[1]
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
