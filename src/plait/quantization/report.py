"""What `quantize` chose, and what it measured."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from plait.ir.graph import quoted
from plait.text import table

#: With which a `DecisionReport` states its bound.
CONFIDENCE = 0.95


@dataclass(frozen=True)
class LayerReport:
    #: Its node's name in the file, or else its weight's.
    name: str
    operator: str
    #: One of the methods other than "auto", or "float".
    choice: str
    #: An estimate of the outputs' error, were only this layer quantised.
    error: float
    #: Of its weight, with the scales.
    nbytes: int


@dataclass(frozen=True)
class DecisionReport:
    """How many of one output's decisions changed.

    Logits, a softmax and its logarithm decide a "top class" for each input, token or pixel. A single logit or sigmoids
    decide by a "threshold", of 0 or 0.5. Each integer or boolean from an argmax or a comparison is a "label". What is
    normalised, squashed by tanh, rounded or read by another layer holds none, nor does a waveform. To be safe, any
    other result of a last layer counts as logits if it keeps that layer's channels as an axis.

    An output holds scores if its name contains `logit`, `prob` or `score`, and otherwise none if it contains `embed`,
    `hidden`, `feature`, `pooler`, `latent`, `present`, `cache`, `attention`, `audio`, `wav`, `spectro` or `box`.

    `bound` is Wilson's interval, widened for each rejected plan. The tokens or pixels of one input are one trial.
    """

    output: str
    #: "top class", "threshold" or "label".
    kind: str
    #: Along which the classes lie. None if each element is a decision.
    axis: int | None
    #: Of the decisions on the held-out samples.
    count: int
    #: How many of those differ from the float model's.
    changes: int
    #: With 95% confidence, no greater share changes on new data of the same kind.
    bound: float

    @property
    def changed(self) -> float:
        return self.changes / self.count


@dataclass(frozen=True)
class Report:
    """Print it for a table. `dataclasses.asdict` makes it fit for JSON."""

    layers: tuple[LayerReport, ...]
    #: Measured on the samples that were kept out of calibration.
    error: float
    max_error: float
    #: The greatest share of an output's decisions that changed on those samples. None if no output holds any.
    changed: float | None
    max_changed: float
    decisions: tuple[DecisionReport, ...]
    calibration_samples: int
    held_out_samples: int
    #: Of all the weights and constants.
    nbytes: int
    float_nbytes: int
    #: Of one run on the first held-out sample, on this machine.
    seconds: float
    float_seconds: float

    def __str__(self) -> str:
        rows = [
            ("layer", "operator", "choice", "error", "bytes"),
            *((quoted(x.name), x.operator, x.choice, f"{x.error:.2g}", f"{x.nbytes:,}") for x in self.layers),
        ]
        ratio = self.float_seconds / self.seconds
        verdict = f"{ratio:.2f} times as fast as float" if ratio > 1 else f"float is faster, by {1 / ratio:.2f} times"
        return "\n".join(
            [
                *table(rows),
                "",
                f"error  {self.error:.3g} on {self.held_out_samples} held-out samples, of {self.max_error:g} allowed",
                *self._decision_lines(),
                f"size   {self.nbytes:,} bytes, {self.nbytes / self.float_nbytes:.0%} of {self.float_nbytes:,}",
                f"speed  {self.seconds * 1e3:.3g} ms against {self.float_seconds * 1e3:.3g} ms: {verdict}",
            ]
        )

    def _decision_lines(self) -> Iterator[str]:
        if not self.decisions:
            yield "flips  not counted: no output was taken for scores over classes"
        allowed = f"of {_percent(self.max_changed)} allowed" if math.isfinite(self.max_changed) else "with no limit"
        for x in self.decisions:
            counted = f"{x.changes:,} of {x.count:,} held-out decisions ({x.kind} of {quoted(x.output)})"
            yield f"flips  {_percent(x.changed)}, {allowed}: {counted} changed"
            advice = ": too few samples to confirm the budget" if x.bound > self.max_changed else ""
            yield f"       at most {_percent(x.bound)} on new data, with {CONFIDENCE:.0%} confidence{advice}"


def _percent(share: float) -> str:
    return f"{share * 100:.3g}%"
