"""A traced function's graph, in which each call of a loaded model is one node again, so that saving can restate it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from plait.formats.source.graph import FILE
from plait.ir.graph import Graph, Node, Value, live_nodes
from plait.ops import Tensor
from plait.ops.tracing import Trace


class _Call(NamedTuple):
    file: Any
    operands: tuple[Value, ...]
    results: tuple[Value, ...]


class Outlining(Trace):
    """The trace of `plait.trace`. A call inside a transform, a branch or a loop is in another, and is not noted."""

    def __init__(self) -> None:
        super().__init__(nested=False)
        #: Each call, by the number of nodes up to its end.
        self._calls: dict[int, _Call] = {}

    def note(self, file: Any, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """To be called when a model has just been inlined."""
        call = _Call(file, tuple(map(self.value, operands)), tuple(map(self.value, results)))
        self._calls.setdefault(len(self._nodes), call)

    def outline(self, graph: Graph) -> Graph | None:
        """From the finished graph. None if it calls no model."""
        if not self._calls:
            return None
        moved, nodes = {value: value for value in graph.inputs}, []

        def add(node: Node, replaced: Sequence[Value]) -> None:
            nodes.append(Node(node.op, tuple(moved[x] for x in node.operands), node.attrs, node.types, node.origin))
            moved.update(zip(replaced, nodes[-1].results, strict=True))

        for count, node in enumerate(self._nodes, 1):
            # ONNX has no checks, and they would keep the nodes of a model alive.
            if node.op.name != "check":
                add(node, node.results)
            if call := self._calls.get(count):
                add(Node(FILE, call.operands, {"file": call.file}, tuple(x.type for x in call.results)), call.results)
        outputs = tuple(moved[value] for value in graph.outputs)
        return Graph(graph.inputs, live_nodes(nodes, outputs), outputs)
