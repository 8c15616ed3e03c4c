"""Chooses the range of each activation's codes from the values that it takes on samples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from plait.ir.dtypes import Array
from plait.transforms.quantization.inserting import Grid

_STEPS = 255
# Enough for a step to span several bins even where outliers widen the range ten times.
_BINS = 1 << 13
_PERCENTILE = 99.999
# The shares of each extreme that are tried as the end of the range.
_SHARES = np.geomspace(1, 1 / 32, 64)


class _Histogram(NamedTuple):
    """Of the values other than 0, which every grid holds exactly."""

    low: float
    high: float
    counts: Array

    @property
    def edges(self) -> Array:
        return np.linspace(self.low, self.high, _BINS + 1)

    def add(self, values: Array) -> None:
        places = (values[values != 0] - np.float64(self.low)) * (_BINS / ((self.high - self.low) or 1))
        self.counts[:] += np.bincount(places.astype(np.intp).clip(0, _BINS - 1), minlength=_BINS)


def _min_max(seen: _Histogram) -> tuple[float, float]:
    return seen.low, seen.high


def _percentile(seen: _Histogram) -> tuple[float, float]:
    below = np.cumsum(seen.counts)
    tail = below[-1] * (1 - _PERCENTILE / 100)
    first, last = np.searchsorted(below, tail, "right"), np.searchsorted(below, below[-1] - tail)
    return min(seen.edges[first], 0), max(seen.edges[last + 1], 0)


def _least_error(seen: _Histogram) -> tuple[float, float]:
    """The squared error is that of clipping the two tails, and a twelfth of a squared step for everything else."""
    centres = (seen.edges[:-1] + seen.edges[1:]) / 2
    lows, highs = seen.low * _SHARES[:, None], seen.high * _SHARES[:, None]
    below, above = (np.maximum(beyond, 0) ** 2 @ seen.counts for beyond in (lows - centres, centres - highs))
    errors = below[:, None] + above + seen.counts.sum() * ((highs.T - lows) / _STEPS) ** 2 / 12
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return lows[low, 0], highs[high, 0]


CALIBRATIONS = {"min-max": _min_max, "percentile": _percentile, "least-error": _least_error}


def calibrate(observe: Callable[[], Iterable[Sequence[Array]]], calibration: str) -> Iterator[Grid | None]:
    """A grid for each activation, or None if it is not finite. `observe` gives them all, for each sample in turn."""
    extremes = np.array([[(x.min(initial=0), x.max(initial=0)) for x in arrays] for arrays in observe()], np.float64)
    histograms = [
        _Histogram(low, high, np.zeros(_BINS, np.int64)) if np.isfinite([low, high]).all() else None
        for low, high in zip(extremes[..., 0].min(0), extremes[..., 1].max(0), strict=True)
    ]
    for arrays in observe() if calibration != "min-max" else ():
        for seen, array in zip(histograms, arrays, strict=True):
            if seen:
                seen.add(array)
    for seen in histograms:
        yield seen and _grid(*(CALIBRATIONS[calibration] if seen.counts.any() else _min_max)(seen))


def _grid(low: float, high: float) -> Grid:
    scale = np.float32((high - low) / _STEPS)
    return Grid(float(scale), round(-low / scale)) if scale >= np.finfo(np.float32).smallest_normal else Grid(1.0, 0)
