"""Graphs as text, one node a line."""

import itertools
from collections.abc import Iterable, Iterator

from plait.ir.graph import Graph, Value, map_attr, subgraphs


def show(graph: Graph, *, origins: bool = False) -> str:
    """The graph as text. A graph held by a node is indented below it."""
    return "\n".join(_lines(graph, itertools.count(), origins))


def _lines(graph: Graph, numbers: Iterator[int], origins: bool) -> Iterator[str]:
    names: dict[Value, str] = {}

    def define(values: Iterable[Value]) -> str:
        fresh = {value: f"%{next(numbers)}" for value in values}
        names.update(fresh)
        return ", ".join(f"{name}: {value.type}" for value, name in fresh.items())

    yield f"graph({define(graph.inputs)}):"
    for node in graph.nodes:
        arguments = [names[value] for value in node.operands]
        for name, attr in node.attrs.items():
            arguments.append(f"{name}={map_attr(attr, lambda size: size, lambda _: ...)}".replace("Ellipsis", "..."))
        target = f"{define(node.results)} = " if node.types else ""
        note = f"  # {node.origin}" if origins and node.origin else ""
        yield f"  {target}{node.op}({', '.join(arguments)}){note}"
        for inner in subgraphs(node):
            yield from (f"    {line}" for line in _lines(inner, numbers, origins))
    yield f"  return {', '.join(names[value] for value in graph.outputs)}"
