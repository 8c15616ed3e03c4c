"""Pooling regions of an image into grids of one size: RoI align and RoI pool. Images are NHWC."""

from collections.abc import Sequence

from plait import ops
from plait.ir import dtypes, sizes
from plait.ir.sizes import Size
from plait.layers.sampling import clamped, taps_at
from plait.ops import Tensor
from plait.ops.loops import Tensors


def roi_align(
    x: Tensor, images: Tensor, starts: Tensor, steps: Tensor, bins: Sequence[int], samples: int, mode: str
) -> Tensor:
    """[box, down, across, channel], from each box's corner and the sides of its bins, both [box, axis].

    With `samples` 0, a bin is sampled about once a pixel. Boxes then take turns, so that none pays for the largest.
    """
    if samples:
        return _aligned(x, images, starts, steps, bins, (samples, samples), mode)

    def one_box(_: Tensors, box: Tensors) -> tuple[Tensors, Tensors]:
        counts = [ops.as_size(count, "samples") for count in ops.maximum(ops.ceil(box[2]).astype(dtypes.int64), 0)]
        image, start, step = (part[None] for part in box)
        return [], [_aligned(x, image, start, step, bins, counts, mode)[0]]

    return ops.scan(one_box, [], [images, starts, steps], images.type.shape[0])[1][0]


def _aligned(
    x: Tensor, images: Tensor, starts: Tensor, steps: Tensor, bins: Sequence[int], counts: Sequence[Size], mode: str
) -> Tensor:
    def taps(axis: int) -> list[Tensor]:
        """The pixels along one axis, their weights and whether they lie inside, each [box, bin, tap]."""
        start, step, length = starts[:, axis, None, None], steps[:, axis, None, None], x.type.shape[1 + axis]
        within = (ops.iota(counts[axis]).astype(x.dtype) + 0.5) * step / counts[axis]
        points = start + ops.iota(bins[axis])[:, None] * step + within
        # Up to one pixel outside, the edge is repeated; further out, the image is zero.
        places, weights = taps_at(ops.where((points < -1) | (points > length), -2, ops.clip(points, 0, length - 1)))
        parts = clamped(places, length), weights, ~((places < 0) | (places >= length))
        return [ops.reshape(part, (*points.type.shape[:2], 2 * counts[axis])) for part in parts]

    rows, row_weights, rows_inside = (part[:, :, None, :, None] for part in taps(0))
    columns, column_weights, columns_inside = (part[:, None, :, None, :] for part in taps(1))
    read = _pixels(x, images[:, None, None, None, None], rows, columns)
    terms = ops.where((rows_inside & columns_inside)[..., None], read * (row_weights * column_weights)[..., None], 0)
    count = sizes.product(counts)
    if mode == "avg":
        return ops.sum(terms, (3, 4)) / sizes.maximum(count, 1)
    return ops.where(ops.asarray(count) > 0, ops.max(terms, (3, 4)), 0)


def _pixels(x: Tensor, images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    batch, height, width, channels = x.type.shape
    table = ops.reshape(x, (batch * height * width, channels))
    return ops.lookup(table, (images * height + rows) * width + columns, 0)


def roi_pool(x: Tensor, images: Tensor, firsts: Tensor, lasts: Tensor, bins: Sequence[int]) -> Tensor:
    """The greatest in each bin, or 0 if it is empty, from each box's first and last pixels, both [box, axis]."""

    def taps(first: Tensor, last: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """The pixels of each bin, the last repeated to fill the longest; and which bins have any."""
        edges = ops.iota(bins[axis] + 1) * (ops.maximum(last[axis] - first[axis] + 1, 1) / bins[axis])
        length = x.type.shape[1 + axis]
        start, stop = (clamped(edge + first[axis], length + 1) for edge in (ops.floor(edges[:-1]), ops.ceil(edges[1:])))
        longest = ops.as_size(ops.maximum(ops.max(stop - start), 0), "taps")
        return clamped(ops.minimum(start[:, None] + ops.iota(longest), stop[:, None] - 1), length), start < stop

    def one_box(_: Tensors, box: Tensors) -> tuple[Tensors, Tensors]:
        (rows, has_rows), (columns, has_columns) = (taps(box[1], box[2], axis) for axis in range(2))
        read = _pixels(x, box[0], rows[:, None, :, None], columns[:, None, :])
        is_filled = (has_rows[:, None] & has_columns)[..., None]
        return [], [ops.where(is_filled, ops.max(read, (2, 3)), 0)]

    return ops.scan(one_box, [], [images, firsts, lasts], images.type.shape[0])[1][0]
