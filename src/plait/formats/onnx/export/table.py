"""The table with one row a primitive, and the walk through a graph that applies it.

A rule takes the writer, the node and the wires of its operands, and returns those of its results. A composite
that has no rule, or whose rule returns None, is written as its definition, and an element-wise operator as its formula.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from plait.errors import UnsupportedError
from plait.formats.onnx.export.steps import Wire
from plait.formats.onnx.export.writer import Writer
from plait.ir.graph import Graph, Node, TensorType
from plait.ops import Complaint, Tensor
from plait.ops.composite import Composite
from plait.ops.elementwise import Elementwise, widened
from plait.ops.origins import originating
from plait.ops.tracing import record

Rule: TypeAlias = Callable[..., Wire | Sequence[Wire] | None]
_R = TypeVar("_R", bound=Rule)

#: The rule of each primitive, by name.
RULES: dict[str, Rule] = {}


def writes(*names: str) -> Callable[[_R], _R]:
    def register(rule: _R) -> _R:
        assert RULES.keys().isdisjoint(names), f"one of {names} has two rules"
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def write_graph(w: Writer, graph: Graph, inputs: Sequence[Wire]) -> list[Wire]:
    """Writes the nodes of `graph` into `w`, and returns the wires of its outputs."""
    wires, outer = dict(zip(graph.inputs, inputs, strict=True)), w.origin
    for node in graph.nodes:
        w.origin = node.origin
        with originating(node.origin):
            results = _write_node(w, node, [wires[value] for value in node.operands])
        wires.update(zip(node.results, results, strict=True))
    w.origin = outer
    return [wires[value] for value in graph.outputs]


def _write_node(w: Writer, node: Node, operands: Sequence[Wire]) -> Sequence[Wire]:
    rule = RULES.get(node.op.name)
    if rule and (results := rule(w, node, *operands)) is not None:
        return [results] if isinstance(results, Wire) else results
    if isinstance(node.op, Composite):
        return write_graph(w, node.op.expansion(operand_types(node), node.attrs), operands)
    if isinstance(node.op, Elementwise) and (formula := node.op.formula):
        dtype = node.result.type.dtype
        return [write_as(w, lambda *xs: formula(*map(widened, xs)).astype(dtype), operand_types(node), *operands)]
    got = f"a {node.op}" + (", which calls Python" if node.op.calls_python else "")
    raise Complaint("saving", "operators that ONNX can express", (got,), UnsupportedError).error(node.origin)


def operand_types(node: Node) -> list[TensorType]:
    return [value.type for value in node.operands]


def write_as(w: Writer, function: Callable[..., Tensor], types: Sequence[TensorType], *operands: Wire) -> Wire:
    """Writes a function of Tensors, which must be made of simpler primitives than the one that it replaces."""
    (result,) = write_graph(w, record(function, types), operands)
    return result


def defined_as(function: Callable[..., Tensor]) -> Rule:
    """The rule that writes a node as `function` of its operands and attributes."""
    return lambda w, node, *operands: write_as(
        w, lambda *tensors: function(*tensors, **node.attrs), operand_types(node), *operands
    )
