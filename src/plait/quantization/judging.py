"""How far a model's outputs are from the float model's, and how long it takes."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from plait.errors import DTypeError
from plait.ir.dtypes import Array

#: From the float model's outputs on one sample and the quantised model's, by name, to an error.
Metric: TypeAlias = Callable[[Mapping[str, Array], Mapping[str, Array]], Any]
#: For each sample, each output.
Results: TypeAlias = Sequence[Sequence[Array]]

_ROUNDS, _ROUND_SECONDS, _LEAST_RUNS = 3, 0.03, 3


def relative_error(expected: Results, got: Results) -> float:
    """The greatest relative L2 error of an output, pooled over the samples. It is infinite for NaN or a wrong shape."""
    worst = 0.0
    for wanted, found in zip(zip(*expected, strict=True), zip(*got, strict=True), strict=True):
        if [x.shape for x in wanted] != [x.shape for x in found]:
            return math.inf
        error = math.hypot(*(np.linalg.norm(_wide(a) - _wide(b)) for a, b in zip(wanted, found, strict=True)))
        length = math.hypot(*(np.linalg.norm(_wide(a)) for a in wanted))
        if error:
            worst = max(worst, error / length if length and math.isfinite(error) else math.inf)
    return worst


def _wide(x: Array) -> Array:
    return x.astype(np.float64).ravel()


def mean_of(metric: Metric, names: Sequence[str], expected: Results, got: Results) -> float:
    errors = []
    for pair in zip(expected, got, strict=True):
        error = metric(*(dict(zip(names, outputs, strict=True)) for outputs in pair))
        if np.size(error) != 1 or np.asarray(error).dtype.kind not in "biuf":
            got_text = f"a {type(error).__name__}" + (f" of shape {np.shape(error)}" if np.ndim(error) else "")
            raise DTypeError(f"metric must return one number, but gave {got_text}.")
        errors.append(float(np.asarray(error).item()))
    mean = float(np.mean(errors))
    return math.inf if math.isnan(mean) else mean


def seconds_each(*actions: Callable[[], object]) -> list[float]:
    """Each action's best median time. They take turns, so that a change in the machine's load falls on all."""
    rounds = [[_median_seconds(action) for action in actions] for _ in range(_ROUNDS)]
    return [min(column) for column in zip(*rounds, strict=True)]


def _median_seconds(action: Callable[[], object]) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + _ROUND_SECONDS
    while (start := time.perf_counter()) < deadline or len(times) < _LEAST_RUNS:
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
