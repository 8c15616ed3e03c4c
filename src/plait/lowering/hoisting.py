"""Loop-invariant code motion, for packing: a loop does not pack the same operand of a product in every iteration."""

from plait.ir import sizes
from plait.ir.graph import Graph, Node, Value, input_value, live_nodes, map_attr, mentioned_symbols, subgraphs
from plait.lowering.contraction import CONTRACT
from plait.ops.checks import CHECK
from plait.ops.loops import Scan, While
from plait.ops.shapes import RESHAPE, TRANSPOSE
from plait.ops.slicing import PAD


def hoisted(graph: Graph) -> Graph:
    if not any(map(subgraphs, graph.nodes)):
        return graph
    moved = {value: value for value in graph.inputs}
    nodes: list[Node] = []
    for node in graph.nodes:
        operands = [moved[value] for value in node.operands]
        attrs = dict(node.attrs)
        if subgraphs(node):
            attrs = {k: map_attr(v, lambda size: size, hoisted) for k, v in attrs.items()}
        if isinstance(node.op, Scan | While):
            body, own = attrs["body"], node.op.own_operands(attrs)
            outside = dict(zip(body.inputs[own:], operands[own:], strict=True))
            attrs["body"], more = _without_invariants(body, outside, nodes)
            operands += more
        nodes.append(Node(node.op, tuple(operands), attrs, node.types, node.origin))
        moved.update(zip(node.results, nodes[-1].results, strict=True))
    outputs = tuple(moved[value] for value in graph.outputs)
    return Graph(graph.inputs, live_nodes(nodes, outputs), outputs)


def _without_invariants(body: Graph, outside: dict[Value, Value], before: list[Node]) -> tuple[Graph, list[Value]]:
    """Adds nodes `before` the loop, and returns its body and the further values that it captures.

    Only copies move, which cannot fail, so it does not matter whether the loop runs at all.
    """
    known = sizes.symbols_in(size for value in outside for size in value.type.shape)
    inputs: dict[Value, Value] = {}
    inside = {value: value for value in body.inputs}
    nodes, is_checked = [], False
    for node in body.nodes:
        # What follows a check may be sound only if that passes.
        is_checked = is_checked or node.op is CHECK
        is_copy = node.op in (RESHAPE, TRANSPOSE, PAD) and node.operands[0] in outside
        if is_copy and not is_checked and mentioned_symbols(node) <= known:
            before.append(Node(node.op, (outside[node.operands[0]],), node.attrs, node.types, node.origin))
            outside[node.result] = before[-1].result
        wanted = [x for x in node.operands[1:] if node.op is CONTRACT and x in outside and x not in body.inputs]
        inputs.update({value: input_value(value.type) for value in wanted if value not in inputs})
        operands = tuple(inputs[value] if value in wanted else inside[value] for value in node.operands)
        nodes.append(Node(node.op, operands, node.attrs, node.types, node.origin))
        inside.update(zip(node.results, nodes[-1].results, strict=True))
    outputs = tuple(inside[value] for value in body.outputs)
    return Graph((*body.inputs, *inputs.values()), live_nodes(nodes, outputs), outputs), [outside[v] for v in inputs]
