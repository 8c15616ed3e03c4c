"""Native code for the graphs that the search makes for its own use."""

from collections.abc import Callable, Sequence

from plait.ir.dtypes import Array
from plait.ir.graph import Graph
from plait.options import CompileOptions
from plait.runtime.program import Dispatcher, Program


def runner(graph: Graph, weights: Sequence[Array], threads: int | None) -> Callable[[Sequence[Array]], list[Array]]:
    """Runs `graph`, whose last inputs are frozen at `weights`, on arrays that are known to fit the others."""
    program = Program(graph, dict(enumerate(weights, len(graph.inputs) - len(weights))))
    return Dispatcher(program, CompileOptions(threads)).run
