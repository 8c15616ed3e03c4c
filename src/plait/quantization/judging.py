"""Judges a quantised model: how far its outputs are from the float model's, whether it decides alike, and its time.

The search steers by a forecast of changed decisions from the calibration samples. The count on held-out samples only
accepts or rejects the plan at which it ends, so that the search cannot pick a plan that is merely lucky on them.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import NormalDist
from typing import Any, TypeAlias

import numpy as np

from plait.errors import DTypeError
from plait.ir.dtypes import Array
from plait.quantization.decisions import Rule, forecast, wilson_limit
from plait.quantization.report import CONFIDENCE, DecisionReport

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


class Guard:
    """From the float model's outputs, which are called `names`, on the two halves of the samples."""

    def __init__(
        self, rules: Mapping[str, Rule], names: Sequence[str], calibrating: Iterable[Sequence[Array]], held_out: Results
    ) -> None:
        self._rules, self._names = rules, names
        self._calibrating = [
            {name: rule.decide(outputs[name]) for name, rule in rules.items()}
            for outputs in map(self._by_name, calibrating)
        ]
        self._held_out = list(map(self._by_name, held_out))
        self._tests = 0

    def _by_name(self, outputs: Sequence[Array]) -> dict[str, Array]:
        return dict(zip(self._names, outputs, strict=True))

    def _independent(self, name: str) -> int:
        return sum(self._rules[name].batch_size(outputs[name]) for outputs in self._held_out)

    def aim(self, budget: float) -> float:
        """The forecast at which a count is likely to pass: a standard deviation under the budget, or half of it."""
        fewest = min(map(self._independent, self._rules))
        return max(wilson_limit(budget, fewest, -1), budget / 2)

    def forecast(self, calibrating: Iterable[Sequence[Array]]) -> float:
        """The greatest share of an output's decisions that a model with these outputs is expected to change."""
        after: dict[str, list[Array]] = {name: [] for name in self._rules}
        for decided, outputs in zip(self._calibrating, map(self._by_name, calibrating), strict=True):
            for name, rule in self._rules.items():
                after[name].append(rule.margins(outputs[name], decided[name].choices))
        return max(
            forecast(rule, [decided[name].margins for decided in self._calibrating], after[name])
            for name, rule in self._rules.items()
        )

    def test(self, held_out: Results) -> tuple[DecisionReport, ...]:
        """Each test is another chance to be lucky. So each takes half of the doubt that the earlier ones left."""
        self._tests += 1
        deviations = NormalDist().inv_cdf(1 - (1 - CONFIDENCE) / 2**self._tests)
        reports = []
        for name, rule in self._rules.items():
            count = changed = 0
            for expected, got in zip(self._held_out, map(self._by_name, held_out), strict=True):
                choices = rule.choices(expected[name])
                count += len(choices)
                changed += rule.changes(got[name], choices)
            bound = min(wilson_limit(changed / count, self._independent(name), deviations), 1)
            reports.append(DecisionReport(name, rule.kind.value, rule.axis, count, changed, bound))
        return tuple(reports)
