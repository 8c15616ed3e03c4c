"""Builds the graph of an ONNX model for given input types."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from plait import ops
from plait.errors import FormatError, UnsupportedError
from plait.formats.onnx.converters import NotYetKnownError, convert, converter_for
from plait.formats.onnx.source import Initializer, SourceGraph, SourceNode
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, Origin, TensorType, quoted, type_of, with_sizes
from plait.ir.sizes import Size, Symbol
from plait.ops import Tensor
from plait.ops.origins import originating
from plait.ops.tracing import Trace, ancestors


@dataclass(frozen=True)
class Imported:
    #: Its inputs are the model's, then one for each of `weights`.
    graph: Graph
    weights: tuple[Initializer, ...]


class NeedsInputsError(UnsupportedError):
    """The graph can be built only for particular input sizes, and particular values of the inputs named."""

    def __init__(self, message: str, names: frozenset[str]) -> None:
        super().__init__(message)
        self.names = names


def every_graph(source: SourceGraph) -> Iterator[SourceGraph]:
    yield source
    for node in source.nodes:
        for attr in node.attrs.values():
            if isinstance(attr, SourceGraph):
                yield from every_graph(attr)


def require_supported(source: SourceGraph) -> None:
    """Refuses a model that has operators without a converter, and names them all."""
    missing: dict[tuple[str, str, int], list[SourceNode]] = {}
    for graph in every_graph(source):
        for node in graph.nodes:
            if converter_for(node) is None:
                missing.setdefault((node.op_type, node.domain or "ai.onnx", node.opset), []).append(node)
    if missing:
        lines = (
            f"  {quoted(op_type)} (domain {quoted(domain)}, version {opset}) {Origin(nodes[0].name)}"
            + (f" and {len(nodes) - 1} more" if len(nodes) > 1 else "")
            for (op_type, domain, opset), nodes in missing.items()
        )
        raise UnsupportedError("\n".join(["the model uses operators that plait does not support:", *lines]))


def is_weight(initializer: Initializer) -> bool:
    return dtypes.is_float(initializer.array.dtype) and initializer.array.ndim > 0


def import_graph(source: SourceGraph, types: Sequence[TensorType], values: Mapping[str, Array]) -> Imported:
    """The graph for inputs of `types`, of which those in `values` are also known by value.

    A free size of an input that the operators tie to other sizes is replaced by what they imply.
    """
    while True:
        with Importer(nested=False) as importer:
            inputs = [importer.input(t, values.get(d.name)) for d, t in zip(source.inputs, types, strict=True)]
            try:
                graph = importer.finish(importer.build(source, ChainMap(), *inputs))
            except NotYetKnownError as error:
                behind = ancestors(error.tensor)
                names = (d.name for d, x in zip(source.inputs, importer.inputs, strict=False) if x in behind)
                raise NeedsInputsError(str(error), frozenset(names)) from None
        solved = _solve(importer.zeros, sizes.symbols_in(size for type in types for size in type.shape))
        if not solved:
            return _without_unused_weights(graph, list(importer.weights))
        types = with_sizes(tuple(types), solved)


class Importer(Trace):
    def __init__(self, *, nested: bool) -> None:
        super().__init__(nested=nested)
        self.weights: dict[Initializer, Tensor] = {}

    def build(self, source: SourceGraph, outer: ChainMap[str, Any], *inputs: Tensor) -> list[Tensor]:
        if len(inputs) != len(source.inputs):
            raise ops.complain("a subgraph", f"{len(inputs)} inputs", len(source.inputs), kind=FormatError)
        scope = outer.new_child(dict(source.initializers))
        scope.update({declared.name: x for declared, x in zip(source.inputs, inputs, strict=True)})
        for node in source.nodes:
            self.add(node, scope)
        return [self._tensor(scope[declared.name]) for declared in source.outputs]

    def add(self, node: SourceNode, scope: ChainMap[str, Any]) -> None:
        """Builds one node, and puts its outputs in `scope`."""
        with originating(Origin(node.name)):
            attrs = {
                name: partial(self.build, attr, scope) if isinstance(attr, SourceGraph) else attr
                for name, attr in node.attrs.items()
            }
            results = convert(node, [self._tensor(scope[n]) if n else None for n in node.inputs], attrs)
            if any(node.outputs[len(results) :]):
                need = f"at most {len(results)} outputs"
                raise ops.complain(node.op_type, need, len(node.outputs), kind=FormatError)
        scope.update(zip(node.outputs, results, strict=False))

    def _tensor(self, item: Tensor | Initializer) -> Tensor:
        if isinstance(item, Tensor):
            return item
        if not is_weight(item):
            return ops.constant(item.array)
        if item not in self.weights:
            self.weights[item] = self.input(type_of(item.array), item.array)
        return self.weights[item]


def _solve(zeros: Sequence[Size], unknowns: frozenset[Symbol]) -> dict[Symbol, Size]:
    solved: dict[Symbol, Size] = {}
    for zero in zeros:
        solution = sizes.solve(sizes.substitute(zero, solved), 0, unknowns)
        # An input's size must stay a number or a symbol, so that a run can read the symbols off the inputs.
        if solution and (isinstance(solution[1], int) or solution[1] in unknowns):
            solved = {symbol: sizes.substitute(size, dict([solution])) for symbol, size in solved.items()}
            solved.update([solution])
    return solved


def _without_unused_weights(graph: Graph, weights: Sequence[Initializer]) -> Imported:
    """Drops what served only while building, such as the scales of a Resize."""
    used = {*graph.outputs, *(value for node in graph.nodes for value in node.operands)}
    first = len(graph.inputs) - len(weights)
    kept = {value: weight for value, weight in zip(graph.inputs[first:], weights, strict=True) if value in used}
    return Imported(Graph((*graph.inputs[:first], *kept), graph.nodes, graph.outputs), tuple(kept.values()))
