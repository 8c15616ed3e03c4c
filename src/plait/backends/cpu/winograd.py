"""Winograd's convolution, for 3x3 kernels at stride 1.

A square of m x m outputs takes (m + 2)**2 products in place of 9 * m**2: a quarter as many for m = 4. The price
is weights that many times larger, and a few more roundings. A NaN or an infinity would spread over its square, so a
run that meets one does the convolution again directly.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from plait import ops
from plait.backends.cpu import tuning
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array
from plait.ir.sizes import Shape
from plait.lowering.winograd_transform import MIX
from plait.ops import Slide, Tensor, Window
from plait.ops.calls import BARRIER

# Where the polynomials are evaluated, besides at infinity. These round less than 0, 1, -1, 2, -2 do.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -0.5)}


class _Transforms(NamedTuple):
    data: Array
    kernel: Array
    result: Array


def _transforms(side: int) -> _Transforms:
    """The matrices of Toom and Cook's construction."""
    points = _POINTS[side]
    others = [polyfromroots([q for q in points if q != p]) for p in points]
    data = np.array([*(np.append(row, 0) for row in others), polyfromroots(points)])
    kernel = [np.power(p, [0, 1, 2]) / polyval(p, row) for p, row in zip(points, others, strict=True)]
    result = np.column_stack([*(np.power(float(p), range(side)) for p in points), np.eye(side)[-1]])
    return _Transforms(data, np.array([*kernel, (0, 0, 1)]), result)


def square_side(x: Tensor, kernel: Tensor, slides: Sequence[Slide], lanes: int) -> int | None:
    """The side of the squares for which a convolution in one group is fastest, or None for doing it directly."""
    if x.dtype != dtypes.float32 or kernel.shape[2:] != (3, 3) or any(slide[:2] != (1, 1) for slide in slides):
        return None
    if (weights := ops.known(kernel)) is None or not np.isfinite(weights).all():
        return None
    # The transforms must be repaid by the products of each channel, and reading the weights by those of each square.
    # Both wait for memory, so the faster the arithmetic, the more it takes.
    (outputs, inputs), fewest = weights.shape[:2], 2 * max(lanes, 8)
    if outputs * inputs < fewest * (outputs + inputs):
        return None
    for side in (4, 2):
        squares = sizes.product(sizes.ceil_divide(n, side) for n in x.shape[2:])
        if isinstance(squares, int):
            pays_off = squares >= fewest
        else:  # The image's size is not known yet.
            pays_off = side == 2 or min(outputs, inputs) < tuning.MANY_CHANNELS
        if pays_off:
            return side
    return None


def winograd(
    x: Tensor, kernel: Tensor, slides: Sequence[Slide], side: int, product: Callable[[Tensor, Tensor, int], Tensor]
) -> Tensor:
    """The convolution, as NHWC. `product` contracts with a given number of batch axes."""
    transforms, weights = _transforms(side), ops.known(kernel)
    assert weights is not None
    spectra = np.einsum("ai,oxij,bj->abxo", transforms.kernel, weights, transforms.kernel, optimize=True)
    lengths = [Window(3, *slide).length(n) for slide, n in zip(slides, x.shape[2:], strict=True)]
    counts = [sizes.ceil_divide(n, side) for n in lengths]
    windows = {
        axis: Window(side + 2, side, 1, slide.low, slide.high + count * side - n)
        for axis, slide, count, n in zip((1, 2), slides, counts, lengths, strict=True)
    }
    squares = _mixed(ops.moveaxis(ops.unfold(ops.moveaxis(x, 1, -1), windows), 3, -1), transforms.data, 3)
    products = product(ops.moveaxis(squares, (3, 4), (0, 1)), ops.constant(spectra.astype(np.float32)), 2)
    results = ops.permute_dims(_mixed(products, transforms.result, 0), (2, 3, 0, 4, 1, 5))
    whole = ops.reshape(results, (x.shape[0], *(count * side for count in counts), kernel.shape[0]))
    fast = ops.strided_slice(whole, {axis: ops.Span(0, n) for axis, n in enumerate(lengths, 1)})
    # Each product sums over all the input's channels, so one of its own channels is enough to look at.
    is_spoilt = ops.isnan(ops.sum(products[..., 0] * 0))
    return ops.where(is_spoilt, _redone(is_spoilt, x, kernel, slides, fast.shape), fast)


def _redone(is_needed: Tensor, x: Tensor, kernel: Tensor, slides: Sequence[Slide], shape: Shape) -> Tensor:
    """The direct convolution if it is needed, and otherwise padding, which costs neither time nor memory.

    A branch around the fast result itself would part that from its epilogue.
    """
    channels_last = ops.moveaxis(x, 1, -1)

    def direct() -> list[Tensor]:
        # Behind a barrier the weights are packed only when this runs, and are not taken for Winograd's method again.
        weights = ops.apply(BARRIER, kernel, token=None)
        return [ops.moveaxis(ops.conv(ops.moveaxis(channels_last, -1, 1), weights, slides), 1, -1)]

    (found,) = ops.cond(is_needed, direct, lambda: [ops.full((0, *shape[1:]), 0, x.dtype)])
    return ops.pad(found, {0: ops.Padding(high=shape[0] - found.shape[0])})


def _mixed(x: Tensor, matrix: Array, first_axis: int) -> Tensor:
    for axis in (first_axis, first_axis + 1):
        x = ops.apply(MIX, x, axis=axis, matrix=tuple(map(tuple, matrix.tolist())))
    return x
