"""The Models that a plan makes of a float one."""

import os
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from plait import ops
from plait.ir.graph import Graph
from plait.model.model import Model, definition_of
from plait.model.tracing import variants_of
from plait.model.variants import Definition, Variant
from plait.ops import Tensor
from plait.ops.tracing import record
from plait.state.module import frozen_like
from plait.state.variable import Variable
from plait.transforms.quantization.inserting import Plan, Quantizer
from plait.transforms.quantization.layers import Survey
from plait.transforms.quantization.widening import has_halves, widened_graph, widened_weight


def widened_model(source: Model) -> Model:
    """One with the same inputs and outputs, which computes in float32 where the source does in 16 bits."""
    general = definition_of(source).general
    if not has_halves(general.graph):
        return source
    copies = {
        weight: type(weight)(ops.constant(np.asarray(weight.value, widened_weight(weight.value.type).dtype)))
        for weight in general.weights
    }
    graph = widened_graph(general.graph, len(general.weights))
    variant = Variant(graph, tuple(copies[weight] for weight in general.weights))
    return frozen_like(source, Model(_with_graph(source, variant, copies)))


def quantized_model(source: Model, quantizer: Quantizer, plan: Plan) -> Model:
    return Model(_definition(source, lambda *inputs: quantizer.quantized(plan, inputs)))


class TrainableModel(Model):
    """Rounds as a quantised model does, but keeps float weights, to which derivatives pass straight through.

    They stop where an activation is clipped. The weights' scales follow the weights, while the choice for each layer
    and the static ranges stay as they were found. The report describes the model before training.
    """

    def __init__(self, source: Model, quantizer: Quantizer, plan: Plan) -> None:
        general = definition_of(source).general
        super().__init__(_definition(source, lambda *inputs: quantizer.simulated(plan, inputs)))
        names = {variable: name for name, variable in source.variables().items()}
        own = Variant(general.graph, tuple(self._weights.get(names[w], w) for w in general.weights))
        self._float = Model(definition_of(self)._replace(variants=variants_of(own, self.inputs)))
        self._plan, self._grids = plan, quantizer.grids
        frozen_like(source, self)

    def convert(self) -> Model:
        """The quantised model of the weights as they are now."""
        general = definition_of(self._float).general
        survey = Survey(general.graph, [weight.value.compute() for weight in general.weights])
        return quantized_model(self._float, Quantizer(survey, self._grids), self._plan)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves what `convert` gives."""
        self.convert().save(path)


def _definition(source: Model, function: Callable[..., Sequence[Tensor]]) -> Definition:
    """That of a Model of `function`, which takes what the source's graph takes. It has its own weights."""
    general = definition_of(source).general
    graph, count = record(function, general.graph.input_types), len(source.inputs)
    used = {*graph.outputs, *(value for node in graph.nodes for value in node.operands)}
    kept = {value: weight for value, weight in zip(graph.inputs[count:], general.weights, strict=True) if value in used}
    copies = {weight: type(weight)(ops.constant(np.array(weight.value))) for weight in kept.values()}
    variant = Variant(Graph((*graph.inputs[:count], *kept), graph.nodes, graph.outputs), tuple(copies.values()))
    return _with_graph(source, variant, copies)


def _with_graph(source: Model, variant: Variant, copies: Mapping[Variable, Variable]) -> Definition:
    named = {name: copies[weight] for name, weight in source.variables().items() if weight in copies}
    own = definition_of(source)
    users = {copies[weight]: names for weight, names in own.users.items() if weight in copies}
    return own._replace(weights=named, variants=variants_of(variant, source.inputs), users=users)
