"""A model with every tensor brought out, so that its nodes can be run and judged one by one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from plait import ops
from plait.backends.cpu.backend import CPU
from plait.errors import UnsupportedError
from plait.formats.source.cutting import with_branch
from plait.formats.source.graph import Initializer, SourceGraph
from plait.formats.source.handles import StringTable
from plait.inspection.rows import Listing, source_of
from plait.inspection.surveying import Survey
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, Node, TensorType, Value, all_symbols, bare_symbols, live_nodes, subgraphs, type_of
from plait.ir.sizes import Symbol, symbols_in
from plait.model.inputs import as_inputs, describe, is_plain
from plait.model.model import Model, definition_of
from plait.ops import Tensor
from plait.ops.interpreter import interpret
from plait.ops.origins import originating
from plait.ops.primitive import Accuracy, Primitive
from plait.ops.shapes import BROADCAST
from plait.ops.tracing import Trace, apply_all, instantiate
from plait.ops.windows import UNFOLD
from plait.options import CompileOptions
from plait.runtime.program import Dispatcher, Program

_CORRECTLY_ROUNDED = (ops.add, ops.subtract, ops.multiply, ops.divide, ops.sqrt)


class Maker(NamedTuple):
    node: str
    op: str


class Probe:
    """The tensors of a model, outside its loops, for one set of inputs, in the order in which they are made."""

    def __init__(self, model: Model, inputs: Mapping[str, object]) -> None:
        declared = definition_of(model).variants.declared
        if not all(map(is_plain, declared.values())):
            raise UnsupportedError(
                f"comparing needs inputs that are numbers, but the model takes {describe(declared)}."
            )
        self.inputs = dict(zip(declared, as_inputs(declared, inputs), strict=True))
        arrays = list(self.inputs.values())
        variant = definition_of(model).variants.for_arrays(arrays)
        self.makers: dict[str, Maker]
        if file := definition_of(model).file:
            pinned = {name: self.inputs[name] for i, name in enumerate(declared) if i in variant.pinned}
            types = dict(zip(declared, variant.graph.input_types, strict=False))
            stored = file.arrays()
            self.source, survey = self._along_branches_taken(file.graph, stored, types, pinned)
            self.makers = {name: Maker(n.name, n.op_type) for n in self.source.nodes for name in n.outputs if name}
            names, self._graph = survey.graph_of([*self.makers, *model.outputs])
            weights, self._strings = [stored[item] for item in survey.weights], survey.strings
        else:
            values = _named_values(variant.graph, model)
            self.makers = {name: Maker(source_of(value.node), value.node.op.name) for name, value in values.items()}
            names, self._graph = list(values), Graph(variant.graph.inputs, variant.graph.nodes, tuple(values.values()))
            weights, self._strings = [weight.value.compute() for weight in variant.weights], StringTable()
        self.makers = {name: self.makers.get(name, Maker(name, "output")) for name in names}
        self._values = dict(zip(names, self._graph.outputs, strict=True))
        self._weights = dict(enumerate(weights, len(arrays)))

    def _along_branches_taken(
        self,
        source: SourceGraph,
        stored: Mapping[Initializer, Array],
        types: Mapping[str, TensorType],
        pinned: Mapping[str, Array],
    ) -> tuple[SourceGraph, Survey]:
        """The file's graph with each If replaced by the branch that runs, so that its nodes can be seen too."""
        while True:
            survey = Survey(source, types, pinned)
            if not (branching := [node for node in source.nodes if node.op_type == "If" and not node.domain]):
                return source, survey
            names, graph = survey.graph_of([node.inputs[0] for node in branching])
            with survey.strings:
                weights = (stored[item] for item in survey.weights)
                answers = dict(zip(names, interpret(graph, *self.inputs.values(), *weights), strict=True))
            before = source
            for node in branching:
                source = with_branch(
                    source, node, node.attrs["then_branch" if answers[node.inputs[0]] else "else_branch"]
                )
            if source is before:
                return source, survey

    def interpreted(self) -> dict[str, Array]:
        with self._strings:
            results = interpret(self._graph, *self.inputs.values(), *self._weights.values())
        return dict(zip(self.makers, results, strict=True))

    def together(self, name: str, options: CompileOptions) -> Array:
        """One tensor, from all that leads to it, fused and laid out as in any model."""
        outputs = (self._values[name],)
        return self._run(Graph(self._graph.inputs, live_nodes(self._graph.nodes, outputs), outputs), [], options)[0]

    def apart(self, reference: Mapping[str, Array], options: CompileOptions) -> dict[str, tuple[Array, Accuracy]]:
        """Each tensor of `reference`, made from the reference's own values of the nearest tensors before it.

        So no error reaches a later node. With each comes the loosest class of the operators that made it.
        """
        graph = instantiate(self._graph, [type_of(x) for x in self.inputs.values()])
        names: defaultdict[Value, list[str]] = defaultdict(list)
        for name, value in zip(self.makers, graph.outputs, strict=True):
            names[value] += [name] if name in reference else []
        results: dict[str, tuple[Tensor, Drift]] = {}
        given: list[Array] = []
        drifts = Drifts()
        with Trace(nested=False) as trace:
            made = {value: (trace.input(value.type), Drift.NONE) for value in graph.inputs}

            def swap(values: Iterable[Value]) -> None:
                for value, name in ((v, name) for v in values for name in names[v]):
                    x, _ = results[name] = made[value]
                    if drifts.fits(reference[name].shape, x.type):
                        with np.errstate(all="ignore"):
                            given.append(CPU.ready(reference[name].astype(x.dtype, copy=False)))
                        complaint = ops.Complaint("the result", "the reference's shape", (x.type, type_of(given[-1])))
                        made[value] = ops.conform(trace.input(type_of(given[-1])), x.shape, complaint), Drift.NONE

            swap(graph.inputs)
            for node in graph.nodes:
                drift = drifts.after(node, (made[value][1] for value in node.operands))
                with originating(node.origin):
                    found = apply_all(node.op, [made[value][0] for value in node.operands], node.attrs)
                    made |= {value: (x, drift) for value, x in zip(node.results, found, strict=True)}
                    swap(node.results)
            separated = trace.finish(x for x, _ in results.values())
        arrays = dict(zip(results, self._run(separated, given, options), strict=True))
        return {name: (arrays[name], results[name][1].accuracy) for name in self.makers if name in results}

    def accuracies(self) -> dict[str, Accuracy]:
        """The loosest class of all the operators that lead to each tensor."""
        found: defaultdict[Node, Drift] = defaultdict(lambda: Drift.NONE)
        drifts = Drifts()
        for node in self._graph.nodes:
            found[node] = drifts.after(node, (found[v.node] for v in node.operands))
        return {name: found[value.node].accuracy for name, value in self._values.items()}

    def ancestors(self, names: Sequence[str]) -> list[int]:
        """For each of the tensors, those of them that lead to it, itself included, as bits by position."""
        bits: defaultdict[Value, int] = defaultdict(int)
        for position, name in enumerate(names):
            bits[self._values[name]] |= 1 << position
        for node in self._graph.nodes:
            for result, operand in ((result, operand) for result in node.results for operand in node.operands):
                bits[result] |= bits[operand]
        # Of several names for one value, the earlier ones lead to the later.
        return [bits[self._values[name]] & ((2 << position) - 1) for position, name in enumerate(names)]

    def _run(self, graph: Graph, more: Sequence[Array], options: CompileOptions) -> list[Array]:
        dispatcher = Dispatcher(Program(graph, self._weights), options)
        with self._strings:
            return dispatcher.run([*self.inputs.values(), *more])


def _named_values(graph: Graph, model: Model) -> dict[str, Value]:
    """The results of a traced graph, by the names that `inspect` shows, without views that repeat elements."""
    inputs = [*model.inputs, *["weight"] * (len(graph.inputs) - len(model.inputs))]
    listing = Listing(graph, inputs, list(model.outputs))
    nodes = (n for n in graph.nodes if n.operands and n.op not in (BROADCAST, UNFOLD) and not n.op.binds_sizes)
    values = {listing.names[value]: value for node in nodes for value in node.results}
    return values | dict(zip(model.outputs, graph.outputs, strict=True))


class Drift(IntEnum):
    """IEEE 754 fixes the result of one sum or product. A formula of several may be arranged in other ways."""

    NONE = 0
    ONE_STEP = 1
    ROUNDING = 2
    RANDOM = 3

    @property
    def accuracy(self) -> Accuracy:
        return (Accuracy.EXACT, Accuracy.EXACT, Accuracy.ROUNDING, Accuracy.RANDOM)[self]


class Drifts:
    """Follows the nodes of a graph in their order."""

    def __init__(self) -> None:
        self._random_sizes: set[Symbol] = set()

    def after(self, node: Node, operands: Iterable[Drift]) -> Drift:
        if not self._random_sizes.isdisjoint(all_symbols(node)):
            return Drift.RANDOM
        own, before = _own(node), max(operands, default=Drift.NONE)
        if node.op.binds_sizes and Drift.RANDOM in (own, before):
            self._random_sizes |= bare_symbols(node.types).keys()
        return Drift.ROUNDING if own is before is Drift.ONE_STEP else max(own, before)

    def fits(self, shape: Sequence[int], type: TensorType) -> bool:
        """Whether an array may stand for a value. A size from data is checked in the run, unless it is random."""
        same = (a == b for a, b in zip(shape, type.shape, strict=False) if isinstance(b, int))
        return len(shape) == type.ndim and all(same) and self._random_sizes.isdisjoint(symbols_in(type.shape))


def _own(node: Node) -> Drift:
    if graphs := subgraphs(node):
        inner = max((_own(inner) for graph in graphs for inner in graph.nodes), default=Drift.NONE)
        return Drift.ROUNDING if inner is Drift.ONE_STEP else inner
    assert isinstance(node.op, Primitive)
    if node.op.accuracy is Accuracy.RANDOM:
        return Drift.RANDOM
    if not any(dtypes.is_float(value.type.dtype) for value in (*node.operands, *node.results)):
        return Drift.NONE
    if node.op.accuracy is Accuracy.ROUNDING:
        return Drift.ROUNDING
    return Drift.ONE_STEP if node.op in _CORRECTLY_ROUNDED else Drift.NONE
