"""Tracing a user's function for a transform, with its nested arguments and results, and its state."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from plait.api.trees import Tree
from plait.ir.graph import Graph, TensorType
from plait.ops import Tensor
from plait.ops.tracing import Trace
from plait.state.variable import Scope, Variable


class Staged(NamedTuple):
    #: From the given inputs and then `captured`, to the tensors of `results` and then the values of `written`.
    graph: Graph
    captured: list[Tensor]
    results: Tree
    written: list[Variable]
    made: set[Variable]

    def finish(self, outputs: Sequence[Tensor]) -> Any:
        """Makes the function's assignments, and returns its results, from the graph's outputs."""
        count = len(self.results.tensors)
        for variable, value in zip(self.written, outputs[count:], strict=True):
            variable._store(value)
        return self.results.holding(outputs[:count])


def stage(function: Callable[[Sequence[Tensor], Scope], Any], inputs: Sequence[Tensor | TensorType]) -> Staged:
    """Traces `function`. Where the inputs are tensors with elements, it may look at what it computes."""
    with Trace(eager=all(isinstance(x, Tensor) for x in inputs)) as trace, Scope() as scope:
        traced = [trace.input_like(x) if isinstance(x, Tensor) else trace.input(x) for x in inputs]
        results = Tree(function(traced, scope))
        graph, captured = trace.closure([*results.tensors, *scope.written.values()])
    return Staged(graph, captured, results, list(scope.written), scope.made)
