"""Whether two traces of one function have come to the same graph."""

from collections.abc import Mapping

from plait import passes
from plait.cache.keys import array_digest
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, Payload, Value, map_attr, must_run


def fingerprint(graph: Graph) -> int:
    """A hash of what a graph computes, whatever the order of its nodes and their origins. It lasts for this process."""
    hashes: dict[Value, int] = {value: hash((i, value.type)) for i, value in enumerate(graph.inputs)}
    effects = []
    for node in graph.nodes:
        attrs = tuple((name, _spelt(attr)) for name, attr in node.attrs.items() if name != "complaint")
        own = hash((node.op.name, tuple(hashes[value] for value in node.operands), attrs))
        hashes.update({value: hash((own, value.position)) for value in node.results})
        effects += [own] * (must_run(node) and node.op.name != "check")
    return hash((tuple(hashes[value] for value in graph.outputs), tuple(effects)))


def _spelt(attr: object) -> str:
    """As text, since symbols and functions are made anew in each trace, and `hash(-1) == hash(-2)`."""
    if isinstance(attr, Payload):
        return array_digest(attr.array)
    return "function" if callable(attr) else repr(map_attr(attr, lambda size: size, fingerprint))


def folded_fingerprint(graph: Graph, constants: Mapping[int, Array]) -> int:
    """That of the graph with those inputs frozen, and all that follows from constants computed."""
    return fingerprint(passes.simplify(graph, constants))
