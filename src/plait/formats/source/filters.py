"""Recognises the tensors of signal processing by their values: Fourier bases, filter banks, windows, low-pass filters.

Each test asks for a relation that a formula keeps to within rounding, and that training would destroy. None depends on
a library's choice of scale, window or frequencies. A few elements acquit nearly every weight, so that a large one is
not read.
"""

from collections.abc import Callable, Iterator

import numpy as np

from plait.ir import dtypes
from plait.ir.dtypes import Array

# A basis whose angles were computed in float32, or that was once stored as float16, is off by about half of this.
_TOLERANCE = 2.0**-9
_GLANCE = 16
# Shorter vectors are symmetric by chance too often.
_SHORTEST_WINDOW = 8


def is_fixed_transform(array: Array) -> bool:
    """Whether it is a basis of waves, a filter bank or a window, in any of their layouts."""
    array = np.squeeze(array)
    if array.ndim == 1:
        return _is_window(array)
    if array.ndim == 3 and 2 in array.shape:  # Real and imaginary parts.
        return all(map(is_fixed_transform, np.moveaxis(array, array.shape.index(2), 0)))
    tests: list[Callable[[Array], bool]] = [_is_basis, _is_triangular_bank, _is_constant_q_bank]
    return array.ndim == 2 and any(test(matrix) for test in tests for matrix in (array, array.T))


def is_fixed_kernel(kernel: Array) -> bool:
    """Whether the weights of a convolution blur, resample, emphasise or frame each channel by itself."""
    if kernel.ndim < 3 or (filters := _filters_by_channel(kernel)) is None:
        return False
    return _is_pre_emphasis(filters) or _is_framing(filters) or _is_low_pass(filters)


def _epsilon(array: Array) -> float:
    return 2.0**-7 if dtypes.is_bfloat16(array.dtype) else float(np.finfo(array.dtype).eps)


def _tolerance(array: Array) -> float:
    return max(_TOLERANCE, 2 * _epsilon(array))


def _spread(length: int) -> slice:
    return slice(None, None, length // _GLANCE + 1)


def _is_basis(matrix: Array) -> bool:
    """The rows are waves: in one block or two, or with cosines and sines by turns, or of any frequencies under Hann."""

    def layouts() -> Iterator[bool]:
        yield _are_waves(matrix, tolerance)
        yield _are_waves(matrix[::2], tolerance) and _are_waves(matrix[1::2], tolerance)
        # Here the rows are the samples. Towards the window's ends a quotient would be noise.
        middle = np.arange(len(matrix) // 4, len(matrix) - len(matrix) // 4)
        hann = np.sin(np.pi * middle[:, None] / len(matrix)) ** 2
        glance = matrix[middle[:5], _spread(matrix.shape[1])] / hann[:5]
        yield _may_be_waves(glance) and _are_waves(matrix[middle] / hann, tolerance)

    tolerance = _tolerance(matrix)
    return min(matrix.shape) >= 4 and any(layouts())


def _may_be_waves(matrix: Array) -> bool:
    """The test of `_are_waves` on four rows, with the cosine eliminated."""
    if len(matrix) < 4:
        return False
    a, b, c, d = matrix[:5][-4:, _spread(matrix.shape[1])].astype(dtypes.float64)
    error = abs((a + c) * c - (b + d) * b).max()
    return bool(error < max(abs(b).max(), abs(c).max()) ** 2 / 16 and (a != b).any())


def _are_waves(matrix: Array, tolerance: float) -> bool:
    """Each column is a sinusoid, so that `x[k - 1] + x[k + 1] = 2 cos(angle) x[k]`, and their angles differ.

    That holds of the DFT, the DCT and the MDCT with a row for each frequency, whatever window scales the columns.
    """
    if not _may_be_waves(matrix):
        return False
    rows = matrix.astype(dtypes.float64)
    inner = _regular_rows(len(rows))
    middles, neighbours = rows[inner], (rows[inner - 1] + rows[inner + 1]) / 2
    energies = np.square(middles).sum(0)
    cosines = (middles * neighbours).sum(0) / np.where(energies > 0, energies, 1)
    errors = np.square(neighbours - cosines * middles).mean(1)
    if not errors.max() < tolerance**2 / 4 * np.square(middles).mean():
        return False
    # Whatever is smooth fits too, but with cosines that are all near 1.
    return bool(np.ptp(cosines[energies > energies.max() * tolerance]) > 1 / 4)


def _regular_rows(count: int) -> Array:
    """Those away from the frequencies 0 and Nyquist, which may be scaled apart, and from the seam of two blocks."""
    inner = np.arange(1, count - 1)
    if count < 12:
        return inner[1:] if count > 4 else inner
    from_middle = inner - count // 2
    return inner[(inner > 1) & (inner < count - 2) & (abs(from_middle) > 2)]


def _is_triangular_bank(matrix: Array) -> bool:
    """The rows are filters as on the mel scale: in order, and each one rising just as the one before it falls."""
    if len(matrix) < 3 or not _has_foot(matrix):
        return False
    glance = matrix[_spread(len(matrix)), _spread(matrix.shape[1])]
    if (glance < 0).any() or np.count_nonzero(glance, axis=0).max() > 2:
        return False
    filters = matrix[matrix.any(axis=1)].astype(dtypes.float64)  # The narrowest may fall between two bins.
    # Rounding can leave a trace at a triangle's foot.
    support = abs(filters) > filters.max(initial=0) * 2.0**-16
    starts, ends = _bounds(support)
    is_banded = (support.sum(1) == ends - starts).all() and (np.diff(starts) >= 0).all() and (np.diff(ends) >= 0).all()
    if not is_banded or (filters[support] < 0).any() or support.sum(0).max() != 2 or (ends - starts).max() < 3:
        return False
    for falling, rising, start, end in zip(filters, filters[1:], starts[1:], ends, strict=False):
        # Divided by their heights, the two add up to 1.
        slopes = np.stack([falling[start:end], rising[start:end]], 1)
        if len(slopes) > 2:
            scales = np.linalg.lstsq(slopes, np.ones(len(slopes)), rcond=None)[0]
            if (scales <= 0).any() or abs(slopes @ scales - 1).max() > _tolerance(matrix):
                return False
    return True


def _has_foot(matrix: Array) -> bool:
    """Whether the last row is zeros and then something else, or failing that the one before it."""
    return any(not row[0] and row.any() for row in matrix[-2:])


def _bounds(support: Array) -> tuple[Array, Array]:
    """Where each row's support starts and ends."""
    return support.argmax(1), support.shape[1] - support[:, ::-1].argmax(1)


def _is_constant_q_bank(matrix: Array) -> bool:
    """The rows are wavelets around the middle, whose lengths shrink by one ratio."""
    if min(matrix.shape) < _SHORTEST_WINDOW or not _has_foot(matrix) or matrix[-1, -1]:
        return False
    starts, ends = _bounds(matrix != 0)
    lengths = ends - starts
    # A window's own zeros, and the rounding of its length, are worth a few elements.
    is_centred = abs(starts + ends - matrix.shape[1]).max() <= 4
    is_geometric = np.allclose(lengths, np.geomspace(lengths[0], lengths[-1], len(lengths)), rtol=2**-4, atol=4)
    return bool(is_centred and is_geometric and lengths[0] > 1.5 * lengths[-1] >= _SHORTEST_WINDOW)


def _is_symmetric(taps: Array, tolerance: float) -> bool:
    """About the middle of its support. A periodic window has one more element at its start."""
    allowed = tolerance * abs(taps).max()
    if taps.ndim > 1:
        return bool(abs(taps - np.flip(taps)).max() <= allowed)
    places = np.flatnonzero(abs(taps) > allowed)
    support = taps[places[0] : places[-1] + 1] if len(places) else taps[:0]
    parts = (support, support[1:], support[:-1]) if len(support) >= _SHORTEST_WINDOW else (support,)
    return any(len(part) > 1 and abs(part - part[::-1]).max() <= allowed for part in parts)


def _is_window(vector: Array) -> bool:
    """Symmetric, and rising from at most half its height to a single top."""
    if len(vector) < _SHORTEST_WINDOW or not 2 * max(abs(vector[0]), abs(vector[-1])) <= vector[len(vector) // 2]:
        return False
    taps, tolerance = vector.astype(dtypes.float64), _tolerance(vector)
    rises = np.diff(taps[: taps.argmax() + 1]).min(initial=0) >= -tolerance * taps.max()
    return bool(rises and np.count_nonzero(taps) > 2 and _is_symmetric(taps, tolerance))


def _filters_by_channel(kernel: Array) -> Array | None:
    """The filters of a kernel in which no channel meets another."""
    if kernel.shape[1] == 1:
        return kernel[:, 0]
    if kernel.shape[0] != kernel.shape[1] or kernel[0, 1].any() or not kernel[0, 0].any():
        return None
    diagonal = kernel[np.diag_indices(len(kernel))]
    return diagonal if np.count_nonzero(diagonal) == np.count_nonzero(kernel) else None


def _is_pre_emphasis(filters: Array) -> bool:
    """`x[t] - 0.97 x[t - 1]`, or nearly."""
    return filters.size == 2 and bool(filters.flat[1] == 1 and -1 <= filters.flat[0] <= -0.9)


def _is_framing(filters: Array) -> bool:
    """Each filter picks one sample of a frame, perhaps under a window."""
    matrix = np.squeeze(filters)
    if matrix.ndim != 2 or not _SHORTEST_WINDOW <= len(matrix) == matrix.shape[1] or matrix[0, 1]:
        return False
    diagonal = matrix.diagonal()
    is_diagonal = np.count_nonzero(matrix) == np.count_nonzero(diagonal)
    return bool(is_diagonal and ((diagonal == 1).all() or _is_window(diagonal)))


def _is_low_pass(filters: Array) -> bool:
    """A symmetric filter with a whole gain, for every channel, or followed by its other phases."""
    first = filters[0].astype(dtypes.float64)
    gain = np.round(first.sum())
    # Untrained kernels are often an impulse, or all ones.
    if gain < 1 or np.count_nonzero(first) < 2 or (gain > 1 and np.ptp(first) == 0):
        return False
    gains = filters.reshape(len(filters), -1).sum(1, dtype=dtypes.float64)
    rounding = max(2.0**-16, _epsilon(filters))
    return bool(abs(gains / gain - 1).max() < 2**-6 and _is_symmetric(first, rounding))
