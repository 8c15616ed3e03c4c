"""Native code for the graphs that the search makes for its own use."""

from collections.abc import Callable, Sequence

from plait.api.devices import HOST
from plait.ir.dtypes import Array
from plait.ir.graph import Graph
from plait.options import CompileOptions


def runner(graph: Graph, weights: Sequence[Array], threads: int | None) -> Callable[[Sequence[Array]], list[Array]]:
    """Runs `graph`, whose last inputs are frozen at `weights`, on arrays that are known to fit the others."""
    executable = HOST.compiler(CompileOptions(threads))(
        graph, dict(enumerate(weights, len(graph.inputs) - len(weights)))
    )
    return lambda arrays: executable.run(executable.prepare([array.shape for array in arrays]), arrays)
