"""Builds as much of an ONNX graph as can be built, and notes what each of its nodes gave."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

from plait.errors import Error
from plait.formats.source.converters import converter_for
from plait.formats.source.cutting import used_by
from plait.formats.source.element_types import carrier
from plait.formats.source.graph import SourceGraph, SourceNode
from plait.formats.source.handles import StringTable
from plait.formats.source.importer import Importer, every_graph
from plait.formats.source.values import flattened, typed, with_leaves
from plait.inspection.costs import Cost, tally
from plait.inspection.rows import Row, source_of
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, TensorType
from plait.model.boundary import port_of
from plait.model.inputs import Port
from plait.ops import Tensor


class Survey(Importer):
    """`types` holds those of the inputs, and any that the file states for other tensors. They stand in for the
    results of a node that cannot be built, so that the nodes after it can be. `values` are those of some inputs.
    """

    def __init__(self, source: SourceGraph, types: Mapping[str, TensorType], values: Mapping[str, Array]) -> None:
        super().__init__(nested=False)
        self._source = source
        self._results: dict[SourceNode, dict[str, Port | None]] = {}
        self._problems: dict[SourceNode, str] = {}
        self._unbuilt: set[SourceNode] = set()
        self._ends = [item.name for item in source.outputs]
        self._scope: ChainMap[str, Any] = ChainMap(dict(source.initializers))
        self.strings = StringTable()
        with self, self.strings:
            for name in (item.name for item in source.inputs if item.name in types):
                self._scope[name] = self._new(types[name], values.get(name))
            for node in source.nodes:
                if not self._attempt(node):
                    self._results[node] = {name: types.get(name) for name in node.outputs if name}
                    self._scope |= {name: self._new(types[name]) for name in node.outputs if name in types}
                    self._ends += sorted(used_by(node))
                    self._unbuilt.add(node)

    def _new(self, type: TensorType, known: Array | None = None) -> Any:
        return typed(self.input(TensorType(carrier(type.dtype), type.shape), known), type.dtype)

    def _attempt(self, node: SourceNode) -> bool:
        parts = [node, *(inner for body in _bodies(node) for graph in every_graph(body) for inner in graph.nodes)]
        if missing := [part for part in parts if converter_for(part) is None]:
            for part in missing:
                self._problems[part] = f"plait does not support it (domain {part.domain or 'ai.onnx'})"
            return False
        if not all(name in self._scope for name in used_by(node)):
            return False
        try:
            self.add(node, self._scope)
        except Error as error:
            self._problems[node] = " ".join(str(error).split())
            return False
        return True

    def add(self, node: SourceNode, scope: ChainMap[str, Any]) -> None:
        super().add(node, scope)
        self._results[node] = {name: _type(scope[name]) for name in node.outputs if name}

    def graph_of(self, names: list[str]) -> tuple[list[str], Graph]:
        """Those of the names that are tensors, and their graph. It takes the inputs and then the `weights`."""
        found = {name: x for name, x in self._values(names).items() if isinstance(x, Tensor)}
        return list(found), self.finish(found.values())

    def _values(self, names: list[str]) -> dict[str, Any]:
        with self, self.strings:
            return {name: self._tensor(self._scope[name]) for name in names if name in self._scope}

    def rows(self) -> tuple[list[Row], Cost]:
        """The rows, and the cost of what could be built."""
        cost, shares = tally(self.finish(flattened(self._values(self._ends).values())[0]), source_of)

        def rows_of(graph: SourceGraph, within: tuple[str, ...]) -> Iterator[Row]:
            for node in graph.nodes:
                outputs = self._results.get(node, dict.fromkeys(filter(None, node.outputs)))
                share = None if node in self._unbuilt or node not in self._results else shares.get(node.name, Cost())
                yields = tuple(item.name for body in _bodies(node) for item in body.outputs)
                inputs, problem = tuple(filter(None, node.inputs)), self._problems.get(node)
                yield Row(node.name, node.op_type, inputs, outputs, share, (node.name,), within, yields, problem)
                for body in _bodies(node):
                    yield from rows_of(body, (*within, node.name))

        return list(rows_of(self._source, ())), cost

    @property
    def is_whole(self) -> bool:
        return not self._unbuilt


def _bodies(node: SourceNode) -> list[SourceGraph]:
    return [attr for attr in node.attrs.values() if isinstance(attr, SourceGraph)]


def _type(item: Any) -> Port:
    return port_of(with_leaves(lambda x: x.type, item))
