"""Joins calibration, ranking, the search and the report."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from plait.errors import ArgumentError, DTypeError, Error, UnsupportedError
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, Value, bare_symbols, live_nodes, quoted, subgraphs
from plait.model.compiled import CompiledModel
from plait.model.inputs import require_plain
from plait.model.model import Model, definition_of
from plait.ops import Tensor
from plait.ops.folding import stored_bytes
from plait.ops.sources import CONSTANT
from plait.quantization.calibration import CALIBRATIONS, Sample, calibrate, split_samples
from plait.quantization.judging import Guard, Metric, Results, mean_of, relative_error, seconds_each
from plait.quantization.models import TrainableModel, quantized_model, widened_model
from plait.quantization.outputs import find_rules, require_classes
from plait.quantization.report import DecisionReport, LayerReport, Report
from plait.quantization.search import METHODS, Plans, choices_for, first_within
from plait.quantization.sensitivity import Option, runner, sensitivities
from plait.transforms.quantization.inserting import Grid, Plan, Quantizer, formats_of
from plait.transforms.quantization.layers import Layer, Survey

# The share of decisions that may change by default. A few dozen held-out samples could test no smaller one.
_MAX_CHANGED = 0.05
# After a plan has changed too many held-out decisions, the search aims at this many times fewer.
_TIGHTENING = 2


def quantize(
    model: Model,
    samples: Iterable[Mapping[str, Any]] | Mapping[str, Any],
    max_error: float = 0.05,
    *,
    max_changed: float | None = None,
    classes: Mapping[str, int | None] | None = None,
    metric: Metric | None = None,
    method: str = "auto",
    calibration: str = "least-error",
    trainable: bool = False,
    threads: int | None = None,
) -> tuple[Model, Report]:
    """A quantised copy of `model` whose error is at most `max_error`, and a report on it.

    `samples` are dicts of inputs, or one dict in which they lie along the first axes. Half of them calibrate and
    rank the layers, and the error is measured on the others: the greatest relative L2 error of an output, or the
    mean of `metric(float_outputs, outputs)`. The most sensitive layers keep a higher precision until it is met.

    At most the share `max_changed` of an output's decisions, such as its top classes, may change on those samples.
    By default that is 0.05, or `max_error` if it is greater, and there is no limit with a `metric`. `classes` gives
    the axis of an output's classes, or None if it has none, where plait should not work that out.

    `method` is "static", "per-row" or "dynamic" for int8 arithmetic, "auto" for whichever suits each layer, or a
    format for the weights alone: "int8", "int4", "float16" or "bfloat16". `calibration` is "least-error",
    "percentile" or "min-max". A `trainable` copy keeps float weights behind its rounding, until its `convert` or
    `save`.

    In one dict, an array with one more axis than its input holds a sample at each index. Any other is split into
    batches of 1, or of the input's fixed size, and a scalar serves every sample. A list of one dict is split likewise.
    At least two samples are needed, without NaN, and the float model's outputs must be finite. The first, third and so
    on calibrate. "percentile" is the 99.999th. A 16-bit model keeps the types of its inputs, outputs and unquantised
    matrices, and computes in float32 in between.
    """
    _require_model(model)
    _require_one_of("method", method, METHODS)
    _require_one_of("calibration", calibration, CALIBRATIONS)
    _require_limit("max_error", max_error)
    if metric is not None and not callable(metric):
        raise DTypeError(f"metric must be a function of two dicts of outputs, but got {metric!r}.")
    if max_changed is None:
        max_changed = max(_MAX_CHANGED, max_error) if metric is None else math.inf
    _require_limit("max_changed", max_changed)
    budget = _Budget(float(max_error), float(max_changed) if max_changed < 1 else math.inf)
    search = _Search(model, samples, budget, {} if classes is None else classes, metric, threads)
    quantizer, errors = search.ranked(method, calibration)
    best = search.best(quantizer, errors)
    if best is None and method != "float16" and search.has_float32_weights:
        # Some decisions are so close that a single layer of codes changes them.
        quantizer, errors = search.ranked("float16", calibration)
        best = search.best(quantizer, errors)
    if best is None:
        raise search.too_many_changes()
    report = search.report(quantizer, errors, best)
    return TrainableModel(search.model, quantizer, best.plan) if trainable else best.model, report


def _require_limit(argument: str, given: Any) -> None:
    if not isinstance(given, Real) or not float(given) >= 0:
        raise ArgumentError(f"{argument} must be a number that is not negative, but got {given!r}.")


def _require_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise DTypeError(
            f"quantize needs a Model, but got a {type(model).__name__}. plait.load and plait.trace make one."
        )
    require_plain("quantize", model.inputs, model.outputs)


def _require_one_of(argument: str, given: Any, choices: Collection[str]) -> None:
    if not isinstance(given, str) or given not in choices:
        raise ArgumentError(f"{argument} must be one of {', '.join(choices)}, but got {given!r}.")


class _Budget(NamedTuple):
    error: float
    changed: float


class _Trial(NamedTuple):
    plan: Plan
    model: Model
    compiled: CompiledModel
    #: On the held-out samples.
    results: Results
    error: float
    #: Of the share of decisions that change.
    forecast: float
    #: Counted only for a plan at which the search ends.
    decisions: tuple[DecisionReport, ...] = ()


class _Search:
    def __init__(
        self,
        source: Model,
        samples: Any,
        budget: _Budget,
        classes: Mapping[str, int | None],
        metric: Metric | None,
        threads: int | None,
    ) -> None:
        self._source, self._budget, self._threads = source, budget, threads
        #: What is quantised. Errors are measured against the source.
        self.model = widened_model(source)
        general, names = definition_of(self.model).general, list(source.outputs)
        require_classes(classes, dict(zip(names, general.graph.output_types, strict=True)))
        self._calibrating, self._held_out = split_samples(samples, source.inputs, general)
        self._weights = [weight.value.compute() for weight in general.weights]
        self._survey = Survey(general.graph, self._weights)
        if not self._survey.layers:
            raise UnsupportedError(
                "the model has no float32 weights, or 16-bit ones, of a matrix product, a convolution or a table"
                ' to quantise.\n  If they are float64, convert it with .astype("float32").'
            )
        self._judge = relative_error if metric is None else partial(mean_of, metric, names)
        self._float = source.compile(threads=threads)
        self._expected = list(self._float_results(self._held_out, first=1))
        rules = find_rules(self._survey, names, self._expected, classes)
        self._guard = Guard(rules, names, self._float_results(self._calibrating, first=0), self._expected)
        self._bounds_decisions = bool(rules) and budget.changed < math.inf
        #: Of the latest plan that changed too many decisions, the output in which it changed most.
        self._rejected: DecisionReport | None = None

    @property
    def has_float32_weights(self) -> bool:
        return any(x.weight and x.weight.source.type.dtype == dtypes.float32 for x in self._survey.layers)

    def _run(self, compiled: CompiledModel, sample: Sample) -> list[Array]:
        return list(compiled.run(dict(zip(self.model.inputs, sample, strict=True))).values())

    def _float_results(self, samples: Sequence[Sample], first: int) -> Iterator[list[Array]]:
        for number, sample in zip(range(first, 2 * len(samples) + 1, 2), samples, strict=False):
            try:
                outputs = self._run(self._float, sample)
            except Error as error:
                raise type(error)(f"on sample {number}, {error}") from None
            for name, output in zip(self.model.outputs, outputs, strict=True):
                if not np.isfinite(output).all():
                    raise ArgumentError(
                        f"on sample {number}, the float model gives NaN or infinity in output {quoted(name)},"
                        " so no error can be measured."
                    )
                output.flags.writeable = False  # A metric is shown it again and again.
            yield outputs

    def ranked(self, method: str, calibration: str) -> tuple[Quantizer, dict[Option, float]]:
        options = [(layer, choice) for layer in self._survey.layers for choice in choices_for(layer, method)]
        static = list(dict.fromkeys(layer.activation for layer, choice in options if choice == "static"))
        quantizer = Quantizer(self._survey, self._grids(static, calibration) if static else {})
        options = [(x, choice) for x, choice in options if choice != "static" or x.activation in quantizer.grids]
        return quantizer, sensitivities(
            quantizer, options, self._weights, self._calibrating, self._judge, self._threads
        )

    def _grids(self, activations: Sequence[Value], calibration: str) -> dict[Value, Grid]:
        graph = self._survey.graph
        probe = Graph(graph.inputs, live_nodes(graph.nodes, activations), tuple(activations))
        grids = calibrate(partial(map, runner(probe, self._weights, self._threads), self._calibrating), calibration)
        return {value: grid for value, grid in zip(activations, grids, strict=True) if grid}

    def best(self, quantizer: Quantizer, errors: Mapping[Option, float]) -> _Trial | None:
        """An early plan that keeps to the budget. None if those that keep to its error change too many decisions."""
        sample = self._calibrating[0]
        places = bare_symbols(self._survey.graph.input_types[: len(sample)])
        plans = Plans(errors, {symbol: sample[position].shape[axis] for symbol, (position, axis) in places.items()})
        last = len(plans.expected) - 1
        aim = self._guard.aim(self._budget.changed) if self._bounds_decisions else math.inf
        rejected = None
        #: The latest that passed, and the latest that failed.
        trials: dict[bool, _Trial] = {}

        def measure(start: int, offset: int) -> float:
            """The share of the budget that a plan uses."""
            if (number := start + offset) == rejected:
                return _TIGHTENING
            trial = self._trial(quantizer, plans[number])
            used = _share_used(trial.error, self._budget.error)
            if number < last:  # There is nothing safer to steer to.
                used = max(used, _share_used(trial.forecast, aim))
            trials[used <= 1] = trial
            return used

        start = 0
        while (offset := first_within(1, plans.expected[start:], partial(measure, start))) is not None:
            found = trials[True]
            decisions = self._guard.test(found.results)
            worst = max(decisions, key=lambda x: x.changed, default=None)
            if worst is None or worst.changed <= self._budget.changed:
                return found._replace(decisions=decisions)
            self._rejected = worst
            rejected = start = start + offset
            aim = (found.forecast or aim) / _TIGHTENING
        if self._rejected is None:
            raise self._too_large_an_error(trials[False])
        return None

    def _trial(self, quantizer: Quantizer, plan: Plan) -> _Trial:
        model = quantized_model(self.model, quantizer, plan)
        compiled = model.compile(threads=self._threads)
        run = partial(self._run, compiled)
        results = list(map(run, self._held_out))
        forecast = self._guard.forecast(map(run, self._calibrating)) if self._bounds_decisions else 0
        return _Trial(plan, model, compiled, results, self._judge(self._expected, results), forecast)

    def _too_large_an_error(self, safest: _Trial) -> Error:
        ((layer, choice),) = safest.plan.items()
        suggests_halves = choice != "float16" and self.has_float32_weights
        return ArgumentError(
            f"max_error={self._budget.error:g} cannot be met. With only its least sensitive layer quantised"
            f" ({quoted(self._name(layer))}, as {choice}), the model's error is {safest.error:.3g}.\n"
            "  Allow more" + (', or try method="float16".' if suggests_halves else ".")
        )

    def too_many_changes(self) -> Error:
        worst = self._rejected
        assert worst is not None
        return ArgumentError(
            f"max_changed={self._budget.changed:g} cannot be met. Even the safest plan changes {worst.changes:,} of"
            f" {worst.count:,} decisions ({worst.kind} of {quoted(worst.output)}).\n"
            f"  Allow more or give more samples. If that output holds no decisions, say so with"
            f" classes={{{quoted(worst.output)}: None}}."
        )

    def _name(self, layer: Layer) -> str:
        origin = layer.node.origin
        if origin and origin.line is None:
            return origin.name
        general = definition_of(self.model).general
        weights = dict(zip(reversed(general.graph.inputs), reversed(general.weights), strict=False))
        weight = weights.get(layer.weight.source) if layer.weight else None
        return next((name for name, x in self.model.variables().items() if x is weight), str(origin))

    def report(self, quantizer: Quantizer, errors: Mapping[Option, float], best: _Trial) -> Report:
        formats = formats_of(best.plan)

        def line(layer: Layer) -> LayerReport:
            choice, parts = best.plan.get(layer), []
            if layer.weight:
                stored = quantizer.stored(layer.weight, formats[layer]) if choice else [layer.weight.source]
                parts = [part for part in stored if isinstance(part, Tensor | Value)]
            error, nbytes = errors[layer, choice] if choice else 0.0, sum(int(part.type.nbytes) for part in parts)
            return LayerReport(self._name(layer), layer.node.op.name, choice or "float", error, nbytes)

        runs = (partial(self._run, compiled, self._held_out[0]) for compiled in (best.compiled, self._float))
        seconds, float_seconds = seconds_each(*runs)
        return Report(
            layers=tuple(map(line, dict.fromkeys(layer for layer, _ in errors))),
            error=best.error,
            max_error=self._budget.error,
            changed=max((x.changed for x in best.decisions), default=None),
            max_changed=self._budget.changed,
            decisions=best.decisions,
            calibration_samples=len(self._calibrating),
            held_out_samples=len(self._held_out),
            nbytes=_stored_bytes(best.model),
            float_nbytes=_stored_bytes(self._source),
            seconds=seconds,
            float_seconds=float_seconds,
        )


def _share_used(amount: float, allowed: float) -> float:
    if allowed == math.inf:
        return 0
    if allowed == 0:
        return math.inf if amount > 0 else 0
    return amount / allowed


def _stored_bytes(model: Model) -> int:
    general, payloads = definition_of(model).general, set()
    pending = [general.graph]
    while pending:
        for node in pending.pop().nodes:
            pending.extend(subgraphs(node))
            payloads.update([node.attrs["payload"]] if node.op is CONSTANT else [])
    return sum(int(x.value.type.nbytes) for x in general.weights) + sum(stored_bytes(x.array) for x in payloads)
