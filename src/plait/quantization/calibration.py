"""Calibration: chooses the range of each activation's codes from half of the user's samples. The rest are held out."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from plait.errors import ArgumentError, DTypeError, Error, ShapeError
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import quoted, type_of
from plait.model.inputs import Port, as_inputs, describe
from plait.model.variants import Variant
from plait.transforms.quantization.inserting import Grid

#: One array for each input.
Sample: TypeAlias = Sequence[Array]
_STEPS = 255
# Enough for a step to span several bins even where outliers widen the range ten times.
_BINS = 1 << 13
_PERCENTILE = 99.999
# The shares of each extreme that are tried as the end of the range.
_SHARES = np.geomspace(1, 1 / 32, 64)


def split_samples(given: Any, ports: Mapping[str, Port], general: Variant) -> tuple[list[Sample], list[Sample]]:
    """The samples to calibrate with, and those to measure with. They alternate, in case they come sorted."""
    if isinstance(given, Mapping):
        feeds = _unstacked(given, ports)
    elif isinstance(given, Iterable) and not isinstance(given, str | bytes | np.ndarray):
        feeds = list(given)
    else:
        raise DTypeError(
            f"samples must be dicts of inputs, but got a {type(given).__name__}.\n  The model takes {describe(ports)}."
        )
    samples = [_checked(number, feed, ports, general) for number, feed in enumerate(feeds)]
    if len(samples) == 1 and not isinstance(given, Mapping):
        return split_samples(feeds[0], ports, general)
    if len(samples) < 2:
        raise ArgumentError(
            f"quantising needs at least 2 samples, half to calibrate with and half to measure the error on, but got"
            f" {len(samples) or 'none'}.\n  The model takes {describe(ports)}."
        )
    return samples[::2], samples[1::2]


def _unstacked(stacked: Mapping[str, Any], ports: Mapping[str, Port]) -> list[Mapping[str, Any]]:
    """Samples lie along a new first axis, or else along the input's own. A scalar serves all of them."""
    parts: dict[str, Sequence[Array]] = {}
    arrays = dict(zip(ports, as_inputs(ports, stacked), strict=True))
    for (name, port), array in zip(ports.items(), arrays.values(), strict=True):
        if array.ndim and port.shape is not None and array.ndim == len(port.shape):
            rows = max(port.shape[0], 1) if isinstance(port.shape[0], int) else 1
            parts[name] = [array[start : start + rows] for start in range(0, len(array), rows)]
        elif array.ndim:
            parts[name] = list(array)
    if len(counts := set(map(len, parts.values()))) > 1:
        got = ", ".join(f"{len(part)} of {quoted(name)}" for name, part in parts.items())
        raise ShapeError(f"the inputs need equally many samples along their first axes, but got {got}.")
    return [arrays | {name: part[i] for name, part in parts.items()} for i in range(max(counts, default=1))]


def _checked(number: int, feeds: Any, ports: Mapping[str, Port], general: Variant) -> Sample:
    try:
        arrays = as_inputs(ports, feeds)
    except Error as error:
        raise type(error)(f"in sample {number}, {error}") from None
    types = list(map(type_of, arrays))
    if not general.signature.accepts(types):
        got = describe(dict(zip(ports, types, strict=True)))
        raise ShapeError(f"the model takes {describe(ports)},\n  but sample {number} has {got}.")
    if (shaped := [array for array in arrays if array.ndim]) and not any(array.size for array in shaped):
        raise ShapeError(f"samples must hold something to measure an error on, but sample {number} is empty.")
    for name, array in zip(ports, arrays, strict=True):
        if dtypes.is_float(array.dtype) and np.isnan(array).any():
            raise ArgumentError(f"samples must be numbers, but sample {number} has NaN in input {quoted(name)}.")
    return arrays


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
