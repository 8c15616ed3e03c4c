"""Watches over a model's decisions during the search.

The search steers by a forecast from the calibration samples. The count on the held-out samples only accepts or
rejects the plan at which it ends, so that the search cannot pick a plan that is merely lucky on them.
"""

from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist

from plait.ir.dtypes import Array
from plait.quantization.decisions import Rule, forecast, wilson_limit
from plait.quantization.judging import Results
from plait.quantization.report import CONFIDENCE, DecisionReport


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
