"""Which input sizes a graph is good for."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from plait.ir import sizes
from plait.ir.graph import Graph, TensorType, bare_symbols, must_run, subgraphs, with_sizes
from plait.ir.sizes import Size
from plait.ops.checks import CHECK

#: A size, and a test that its value must pass.
Condition: TypeAlias = tuple[Size, Callable[[int], bool]]


class Signature:
    """The types of a graph's first `count` inputs, the checks that it makes at the top level, and `more`."""

    def __init__(self, graph: Graph, count: int, more: Iterable[Condition] = ()) -> None:
        self.types = graph.input_types[:count]
        checks = (node.attrs for node in graph.nodes if node.op is CHECK)
        self._conditions = [
            *more,
            *((check["margin"], (0).__eq__ if check["zero"] else (0).__le__) for check in checks),
        ]
        in_bodies = any(must_run(inner) for node in graph.nodes for body in subgraphs(node) for inner in body.nodes)
        #: Whether the graph may also make checks that only a run can tell: in bodies, or of sizes from data.
        self.is_partial = in_bodies or any(sizes.comes_from_data(size) for size, _ in self._conditions)

    def accepts(self, types: Sequence[TensorType]) -> bool:
        """A condition that also depends on data, or on symbols in `types`, is left for the run to check."""
        if any(a.ndim != b.ndim for a, b in zip(self.types, types, strict=True)):
            return False
        bound = {symbol: types[i].shape[axis] for symbol, (i, axis) in bare_symbols(self.types).items()}
        if with_sizes(self.types, bound) != tuple(types):
            return False
        values = ((sizes.substitute(size, bound), test) for size, test in self._conditions)
        return all(test(value) for value, test in values if isinstance(value, int))
