"""The fast Fourier transform, as a few products with small matrices.

A complex tensor is a pair of real ones. Tables are constants, computed in float64 and rounded once.
"""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait.ir.dtypes import DType
from plait.ops.shapes import reshape
from plait.ops.slicing import Padding, pad
from plait.ops.sources import constant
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


def _roots(steps: NDArray[Any], length: int) -> NDArray[Any]:
    """exp(-2 pi i steps / length). Quarter turns are removed while the angles are still integers."""
    quarters = (8 * steps + length) // (2 * length)
    rest = np.exp(-0.5j * np.pi * ((4 * steps - quarters * length) / length))
    roots: NDArray[Any] = rest * np.array([1, -1j, -1, 1j])[quarters % 4]
    return roots


def _table(values: NDArray[Any], dtype: DType) -> Pair:
    return constant(values.real.astype(dtype)), constant(values.imag.astype(dtype))


def _forward(real: Tensor, imag: Tensor | None) -> Pair:
    length = int(real.shape[-1])
    radix = max(n for n in range(1, _GREATEST_RADIX + 1) if length % n == 0)
    if radix not in (1, length):
        return _cooley_tukey(real, imag, radix, length // radix)
    return _direct(real, imag, length) if length <= _GREATEST_DIRECT else _bluestein(real, imag, length)


def _direct(real: Tensor, imag: Tensor | None, length: int) -> Pair:
    cos, sin = _table(_roots(np.outer(range(length), range(length)), length), real.dtype)
    if imag is None:
        return real @ cos, real @ sin
    return real @ cos - imag @ sin, real @ sin + imag @ cos


def _cooley_tukey(real: Tensor, imag: Tensor | None, rows: int, columns: int) -> Pair:
    """Lays the signal out as a matrix, transforms its columns and then its rows, and reads it by columns."""
    shape, folded = real.shape, (*real.shape[:-1], rows, columns)
    down = _direct(reshape(real, folded).mT, None if imag is None else reshape(imag, folded).mT, rows)
    twiddles = _table(_roots(np.outer(range(columns), range(rows)), rows * columns), real.dtype)
    real, imag = complex_product(down, twiddles)
    real, imag = _forward(real.mT, imag.mT)
    return reshape(real.mT, shape), reshape(imag.mT, shape)


def _bluestein(real: Tensor, imag: Tensor | None, length: int) -> Pair:
    """Since 2jk = j*j + k*k - (k-j)**2, the transform is a convolution, which any length can do."""
    padded = 1 << math.ceil(math.log2(2 * length - 1))
    roots = _roots(np.arange(length) ** 2 % (2 * length), 2 * length)
    kernel = np.concatenate([roots, np.zeros(padded - 2 * length + 1), roots[:0:-1]]).conj()
    chirp, response = _table(roots, real.dtype), _table(np.fft.fft(kernel) / padded, real.dtype)
    turned = (real * chirp[0], real * chirp[1]) if imag is None else complex_product((real, imag), chirp)
    real, imag = (pad(part, {part.ndim - 1: Padding(0, padded - length)}) for part in turned)
    real, imag = fourier(*complex_product(_forward(real, imag), response), inverse=True)
    return complex_product((real[..., :length], imag[..., :length]), chirp)
