"""Checks that a graph is well formed. A failure here is a fault in plait, not in the model."""

from collections.abc import Set

from plait.ir import sizes
from plait.ir.graph import INPUT, Graph, bare_symbols, mentioned_symbols, subgraphs
from plait.ir.sizes import Symbol


class InvalidGraphError(AssertionError):
    """A pass has broken one of the graph's invariants."""


def verify(graph: Graph, outer_symbols: Set[Symbol] = frozenset()) -> None:
    """Every value and symbol is defined once and before its use, and every type follows from its rule."""
    defined = set(graph.inputs)
    if len(defined) < len(graph.inputs) or any(value.node.op is not INPUT for value in defined):
        raise InvalidGraphError("the inputs are not distinct input values")
    bound = {*outer_symbols, *bare_symbols(graph.input_types)}
    if unbound := sizes.symbols_in(size for type in graph.input_types for size in type.shape) - bound:
        raise InvalidGraphError(f"no input gives the value of {sizes.in_order(unbound)}")
    for node in graph.nodes:
        if not defined.issuperset(node.operands):
            raise InvalidGraphError(f"{node} uses a value before its definition")
        if not defined.isdisjoint(node.results):
            raise InvalidGraphError(f"{node} is listed twice")
        expected = node.op.result_types((value.type for value in node.operands), node.attrs)
        if expected != node.types:
            raise InvalidGraphError(f"{node} should have the types {expected}")
        for inner in subgraphs(node):
            verify(inner, bound)
        if node.op.binds_sizes:
            bound.update(bare_symbols(node.types))
        if unbound := mentioned_symbols(node) - bound:
            raise InvalidGraphError(f"{node} uses {sizes.in_order(unbound)} before it is bound")
        defined.update(node.results)
    if not defined.issuperset(graph.outputs):
        raise InvalidGraphError("an output is not defined")
