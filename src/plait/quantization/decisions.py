"""The decisions that an output stands for, and how many of them a quantised model changes.

An error that is small beside the outputs can still change them: logits often share a large offset, and only the
margin between the two highest matters.
"""

import math
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

from plait.ir.dtypes import Array

# Closer to 0 or 1 than these, 16-bit probabilities are too coarse for their logarithms to mean anything.
_LEAST_OF_SOFTMAX = 1e-7
_LEAST_OF_SIGMOID = 1e-3


class Kind(Enum):
    #: The position of the highest score.
    TOP_CLASS = "top class"
    #: Which of the scores are positive logits, or probabilities over a half.
    THRESHOLD = "threshold"
    #: An integer or a boolean: the model has decided itself.
    LABEL = "label"


class Decisions(NamedTuple):
    """What a model decides in one output, with a row for each decision."""

    choices: Array
    #: How far each is from changing, in logits.
    margins: Array


class Rule(NamedTuple):
    """How to read decisions from an output."""

    kind: Kind
    #: Along which the classes lie. Without one, each element is a decision.
    axis: int | None = None
    of_probabilities: bool = False

    def decide(self, output: Array) -> Decisions:
        choices = self.choices(output)
        return Decisions(choices, self.margins(output, choices))

    def choices(self, output: Array) -> Array:
        rows = self._rows(output)
        if self.kind is Kind.TOP_CLASS:
            return np.asarray(rows.argmax(1, keepdims=True))
        if self.kind is Kind.THRESHOLD:
            return rows > (0.5 if self.of_probabilities else 0)
        return rows

    def changes(self, output: Array, choices: Array) -> int:
        """How many of `choices` the output does not make."""
        made = self.choices(output)
        return int((made != choices).any(1).sum()) if made.shape == choices.shape else len(choices)

    def margins(self, output: Array, choices: Array) -> Array:
        """By how much the output favours each of `choices`. It is negative where it favours another."""
        rows = self._rows(output)
        if self.choices(output).shape != choices.shape or (self.kind is Kind.TOP_CLASS and _exceed(choices, rows)):
            return np.full(len(choices), -np.inf)
        if self.kind is Kind.LABEL:
            return np.where((rows == choices).all(1), 1.0, -1.0)
        logits = self._logits(rows.astype(np.float64))
        if self.kind is Kind.THRESHOLD:
            return np.asarray(np.where(choices, logits, -logits).min(1))
        chosen = np.take_along_axis(logits, choices, 1)[:, 0]
        np.put_along_axis(logits, choices, -np.inf, 1)
        with np.errstate(invalid="ignore"):  # Both may have overflowed.
            return np.asarray(chosen - logits.max(1))

    def batch_size(self, output: Array) -> int:
        """The decisions on one input, such as those of its pixels, tend to change together."""
        return len(output) if output.ndim and self.axis != 0 else 1

    def _rows(self, output: Array) -> Array:
        if self.axis is None or not output.size:
            return output.reshape(-1, 1)
        return np.moveaxis(output, self.axis, -1).reshape(-1, output.shape[self.axis])

    def _logits(self, scores: Array) -> Array:
        if not self.of_probabilities:
            return scores
        if self.kind is Kind.TOP_CLASS:
            return np.asarray(np.log(np.maximum(scores, _LEAST_OF_SOFTMAX)))
        odds = np.maximum(scores, _LEAST_OF_SIGMOID) / np.maximum(1 - scores, _LEAST_OF_SIGMOID)
        return np.asarray(np.log(odds))


def _exceed(classes: Array, rows: Array) -> bool:
    """The number of classes may depend on the data, as after a selection."""
    return bool(classes.max(initial=0) >= rows.shape[1])


def forecast(rule: Rule, before: Sequence[Array], after: Sequence[Array]) -> float:
    """The share of decisions that would change on new data, from the margins before and after quantising.

    A count on a few dozen samples is mostly luck. But every close decision shows how much margin quantising takes
    away, and the chance that such a loss changes a decision is the share of the margins that are smaller.
    """
    margins = np.concatenate(before)
    losses = margins - np.concatenate(after)
    if rule.kind is Kind.LABEL:
        return float(np.mean(losses > 0)) if margins.size else 0.0
    order = np.argsort(margins)
    order = order[margins[order] > 0]  # A tie, as in padding, says nothing about its neighbours.
    if not (count := order.size):
        return 0.0
    # The smallest margins are too few to trust, so their distribution is taken to be even up to this rank.
    rank = math.ceil(count ** (2 / 3))
    knots = np.append(0, margins[order[rank - 1 :]])
    shares = np.append(0, np.arange(rank, count + 1) / count)
    close_losses = losses[order[: math.ceil(count / 2)]]
    chances = np.interp(close_losses, knots, shares)
    return float(np.nan_to_num(chances, nan=1).mean())


def wilson_limit(share: float, count: int, deviations: float) -> float:
    """An end of Wilson's score interval for a share of `count` trials: the lower one if `deviations` is negative."""
    weight = deviations**2 / count
    spread = deviations * math.sqrt((share * (1 - share) + weight / 4) / count)
    return (share + weight / 2 + spread) / (1 + weight)
