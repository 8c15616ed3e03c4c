"""The fast Fourier transform, as a few products with small matrices.

A complex tensor is a pair of real ones. Tables are computed in float64 and rounded once. They are part of the
graph, so the compiler folds them within its budget, and a huge length costs nothing until it runs.
"""

import math
from typing import TypeAlias

from plait.ir.dtypes import DType, float64
from plait.ops.elementwise import cos, fmod, sin, truncate_divide, where
from plait.ops.shapes import reshape
from plait.ops.slicing import Padding, concat, pad
from plait.ops.sources import iota
from plait.ops.tensor import Tensor

Pair: TypeAlias = tuple[Tensor, Tensor]

# A matrix product does this many steps for each element in about the time that another pass would take.
_GREATEST_RADIX = 32
# Up to here one product beats the three longer transforms of Bluestein's method.
_GREATEST_DIRECT = 128


def fourier(real: Tensor, imag: Tensor | None = None, *, inverse: bool = False) -> Pair:
    """The unscaled transform along the last axis, whose length must be a positive number, in O(n log n)."""
    if not inverse:
        return _forward(real, imag)
    real, imag = _forward(real, None if imag is None else -imag)
    return real, -imag


def complex_product(a: Pair, b: Pair) -> Pair:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _roots(steps: Tensor, length: int) -> Pair:
    """exp(-2 pi i steps / length). Quarter turns are removed while the angles are still integers."""
    quarters = truncate_divide(8 * steps + length, 2 * length)
    rest = (quarters * length - 4 * steps).astype(float64) * (math.pi / 2 / length)
    cosine, sine, odd, sign = cos(rest), sin(rest), (quarters & 1) == 1, 1 - (quarters & 2)
    return sign * where(odd, sine, cosine), sign * where(odd, -cosine, sine)


def _grid(rows: int, columns: int, length: int, dtype: DType) -> Pair:
    return _rounded(_roots(iota(rows)[:, None] * iota(columns), length), dtype)


def _rounded(pair: Pair, dtype: DType) -> Pair:
    return pair[0].astype(dtype), pair[1].astype(dtype)


def _forward(real: Tensor, imag: Tensor | None) -> Pair:
    length = int(real.type.shape[-1])
    radix = max(n for n in range(1, _GREATEST_RADIX + 1) if length % n == 0)
    if radix not in (1, length):
        return _cooley_tukey(real, imag, radix, length // radix)
    return _direct(real, imag, length) if length <= _GREATEST_DIRECT else _bluestein(real, imag, length)


def _direct(real: Tensor, imag: Tensor | None, length: int) -> Pair:
    cosines, sines = _grid(length, length, length, real.dtype)
    if imag is None:
        return real @ cosines, real @ sines
    return real @ cosines - imag @ sines, real @ sines + imag @ cosines


def _cooley_tukey(real: Tensor, imag: Tensor | None, rows: int, columns: int) -> Pair:
    """Lays the signal out as a matrix, transforms its columns and then its rows, and reads it by columns."""
    shape, folded = real.type.shape, (*real.type.shape[:-1], rows, columns)
    down = _direct(reshape(real, folded).mT, None if imag is None else reshape(imag, folded).mT, rows)
    real, imag = complex_product(down, _grid(columns, rows, rows * columns, real.dtype))
    real, imag = _forward(real.mT, imag.mT)
    return reshape(real.mT, shape), reshape(imag.mT, shape)


def _bluestein(real: Tensor, imag: Tensor | None, length: int) -> Pair:
    """Since 2jk = j*j + k*k - (k-j)**2, the transform is a convolution, which any length can do."""
    padded = 1 << math.ceil(math.log2(2 * length - 1))
    roots = _roots(fmod(iota(length) * iota(length), 2 * length), 2 * length)
    gap = {0: Padding(0, padded - 2 * length + 1)}
    kernel = (concat([pad(part, gap), part[:0:-1]]) / padded for part in (roots[0], -roots[1]))
    chirp, response = _rounded(roots, real.dtype), _rounded(_forward(*kernel), real.dtype)
    turned = (real * chirp[0], real * chirp[1]) if imag is None else complex_product((real, imag), chirp)
    real, imag = (pad(part, {part.ndim - 1: Padding(0, padded - length)}) for part in turned)
    real, imag = fourier(*complex_product(_forward(real, imag), response), inverse=True)
    return complex_product((real[..., :length], imag[..., :length]), chirp)
