"""Joins calibration, ranking, the search and the report."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from plait.api.compiled import CompiledModel
from plait.api.inputs import require_plain
from plait.api.model import Model
from plait.api.quantization.calibration import CALIBRATIONS, calibrate
from plait.api.quantization.judging import Metric, Results, mean_of, relative_error, seconds_each
from plait.api.quantization.models import TrainableModel, quantized_model
from plait.api.quantization.report import LayerReport, Report
from plait.api.quantization.running import runner
from plait.api.quantization.samples import Sample, split_samples
from plait.api.quantization.search import METHODS, Plans, choices_for, first_within
from plait.api.quantization.sensitivity import Option, sensitivities
from plait.errors import ArgumentError, DTypeError, Error, UnsupportedError
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, Value, bare_symbols, live_nodes, quoted, subgraphs
from plait.ops import Tensor
from plait.ops.folding import stored_bytes
from plait.ops.sources import CONSTANT
from plait.transforms.quantization.inserting import Grid, Plan, Quantizer, format_of
from plait.transforms.quantization.layers import Layer, Survey


def quantize(
    model: Model,
    samples: Iterable[Mapping[str, Any]] | Mapping[str, Any],
    max_error: float = 0.05,
    *,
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

    `method` is "static" or "dynamic" for int8 arithmetic, "auto" for whichever suits each layer, or a format for
    the weights alone: "int8", "int4", "float16" or "bfloat16". `calibration` is "least-error", "percentile" or
    "min-max". A `trainable` copy keeps float weights behind its rounding, until its `convert` or `save`.
    """
    _require_model(model)
    _require_one_of("method", method, METHODS)
    _require_one_of("calibration", calibration, CALIBRATIONS)
    if not isinstance(max_error, Real) or not max_error >= 0:
        raise ArgumentError(f"max_error must be a number that is not negative, but got {max_error!r}.")
    if metric is not None and not callable(metric):
        raise DTypeError(f"metric must be a function of two dicts of outputs, but got {metric!r}.")
    search = _Search(model, samples, metric, threads)
    quantizer, errors = search.ranked(method, calibration)
    best = search.best(quantizer, errors, float(max_error))
    report = search.report(quantizer, errors, best, float(max_error))
    return TrainableModel(model, quantizer, best.plan) if trainable else best.model, report


def _require_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise DTypeError(
            f"quantize needs a Model, but got a {type(model).__name__}. plait.load and plait.trace make one."
        )
    require_plain("quantize", model.inputs, model.outputs)


def _require_one_of(argument: str, given: Any, choices: Collection[str]) -> None:
    if not isinstance(given, str) or given not in choices:
        raise ArgumentError(f"{argument} must be one of {', '.join(choices)}, but got {given!r}.")


class _Trial(NamedTuple):
    plan: Plan
    model: Model
    compiled: CompiledModel
    error: float


class _Search:
    def __init__(self, model: Model, samples: Any, metric: Metric | None, threads: int | None) -> None:
        self._model, self._threads, general = model, threads, model._variants.for_all_inputs()
        self._calibrating, self._held_out = split_samples(samples, model.inputs, general)
        self._weights = [weight.value.compute() for weight in general.weights]
        self._survey = Survey(general.graph, self._weights)
        if not self._survey.layers:
            raise UnsupportedError(
                "the model has no float32 weights of a matrix product, a convolution or a table to quantise.\n"
                '  If they are of another float type, convert it with .astype("float32").'
            )
        self._judge = relative_error if metric is None else partial(mean_of, metric, list(model.outputs))
        self._float = model.compile(threads=threads)
        self._float_results(self._calibrating, first=0)
        self._expected = self._float_results(self._held_out, first=1)

    def _run(self, compiled: CompiledModel, sample: Sample) -> list[Array]:
        return list(compiled.run(dict(zip(self._model.inputs, sample, strict=True))).values())

    def _float_results(self, samples: Sequence[Sample], first: int) -> Results:
        results = []
        for number, sample in zip(range(first, 2 * len(samples) + 1, 2), samples, strict=False):
            try:
                results.append(self._run(self._float, sample))
            except Error as error:
                raise type(error)(f"on sample {number}, {error}") from None
            for name, output in zip(self._model.outputs, results[-1], strict=True):
                if not np.isfinite(output).all():
                    raise ArgumentError(
                        f"on sample {number}, the float model gives NaN or infinity in output {quoted(name)},"
                        " so no error can be measured."
                    )
                output.flags.writeable = False  # A metric is shown it again and again.
        return results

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

    def best(self, quantizer: Quantizer, errors: Mapping[Option, float], budget: float) -> _Trial:
        sample = self._calibrating[0]
        places = bare_symbols(self._survey.graph.input_types[: len(sample)])
        plans = Plans(errors, {symbol: sample[position].shape[axis] for symbol, (position, axis) in places.items()})
        #: The latest that passed, and the latest that failed.
        trials: dict[bool, _Trial] = {}

        def measure(number: int) -> float:
            model = quantized_model(self._model, quantizer, plans[number])
            compiled = model.compile(threads=self._threads)
            error = self._judge(self._expected, [self._run(compiled, sample) for sample in self._held_out])
            trials[error <= budget] = _Trial(plans[number], model, compiled, error)
            return error

        if first_within(budget, plans.expected, measure) is None:
            ((layer, choice),) = trials[False].plan.items()
            raise ArgumentError(
                f"max_error={budget:g} cannot be met. With only its least sensitive layer quantised"
                f" ({quoted(self._name(layer))}, as {choice}), the model's error is {trials[False].error:.3g}.\n"
                "  Allow more" + ("." if choice == "float16" else ', or try method="float16".')
            )
        return trials[True]

    def _name(self, layer: Layer) -> str:
        origin = layer.node.origin
        if origin and origin.line is None:
            return origin.name
        general = self._model._variants.for_all_inputs()
        weights = dict(zip(reversed(general.graph.inputs), reversed(general.weights), strict=False))
        weight = weights.get(layer.weight.value) if layer.weight else None
        return next((name for name, x in self._model.variables().items() if x is weight), str(origin))

    def report(self, quantizer: Quantizer, errors: Mapping[Option, float], best: _Trial, budget: float) -> Report:
        def line(layer: Layer) -> LayerReport:
            choice, parts = best.plan.get(layer), []
            if layer.weight:
                stored = quantizer.stored(layer.weight, format_of(choice)) if choice else [layer.weight.value]
                parts = [part for part in stored if isinstance(part, Tensor | Value)]
            error, nbytes = errors[layer, choice] if choice else 0.0, sum(int(part.type.nbytes) for part in parts)
            return LayerReport(self._name(layer), layer.node.op.name, choice or "float", error, nbytes)

        runs = (partial(self._run, compiled, self._held_out[0]) for compiled in (best.compiled, self._float))
        return Report(
            tuple(map(line, dict.fromkeys(layer for layer, _ in errors))),
            *(best.error, budget, len(self._calibrating), len(self._held_out)),
            *(_stored_bytes(best.model), _stored_bytes(self._model)),
            *seconds_each(*runs),
        )


def _stored_bytes(model: Model) -> int:
    general, payloads = model._variants.for_all_inputs(), set()
    pending = [general.graph]
    while pending:
        for node in pending.pop().nodes:
            pending.extend(subgraphs(node))
            payloads.update([node.attrs["payload"]] if node.op is CONSTANT else [])
    return sum(int(x.value.type.nbytes) for x in general.weights) + sum(stored_bytes(x.array) for x in payloads)
