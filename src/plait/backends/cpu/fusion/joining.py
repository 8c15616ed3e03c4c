"""Joins the kernels of attention, products with their packing, and concatenations with the makers of their pieces."""

from collections import Counter
from collections.abc import Sequence

from plait.backends.cpu.fusion.attention import ATTENTION, attention_ending_in
from plait.backends.cpu.fusion.concat_elimination import CONCAT_IN_PLACE, placeable
from plait.backends.cpu.fusion.packing import PACKING, packer_of
from plait.ir.graph import Graph, Node, Operator, Value, input_value, live_nodes, map_attr
from plait.lowering.fusion import ALIASES, FUSED, owner
from plait.ops.nesting import HoldsGraphs
from plait.ops.shapes import RESHAPE


def join_kernels(graph: Graph, cache: int) -> Graph:
    """The fused graph, with each set of kernels that work together as one node, at the place of the last."""
    uses = Counter(owner(value) for node in graph.nodes if node.op not in ALIASES for value in node.operands)
    uses.update(map(owner, graph.outputs))
    moved = {value: value for value in graph.inputs}
    nodes: list[Node] = []
    joined: set[Node] = set()
    for node in graph.nodes:
        if (stages := attention_ending_in(node, uses)) and joined.isdisjoint(stages):
            joined.update(stages)
            new = _joined(ATTENTION, stages, moved)
        elif makers := [maker for maker in placeable(node, uses) if maker not in joined]:
            new = _joined(CONCAT_IN_PLACE, [*makers, node], moved)
        elif packer := packer_of(node, uses, cache):
            new = _joined(PACKING, [packer, node], moved)
        else:
            inner = (
                (lambda graph: join_kernels(graph, cache)) if isinstance(node.op, HoldsGraphs) else lambda graph: graph
            )
            attrs = {name: map_attr(attr, lambda size: size, inner) for name, attr in node.attrs.items()}
            new = Node(node.op, tuple(moved[value] for value in node.operands), attrs, node.types, node.origin)
        nodes.append(new)
        moved.update(zip(node.results, new.results, strict=True))
    outputs = tuple(moved[value] for value in graph.outputs)
    return Graph(graph.inputs, live_nodes(nodes, outputs), outputs)


def _joined(op: Operator, stages: Sequence[Node], moved: dict[Value, Value]) -> Node:
    inputs: dict[Value, Value] = {}
    inner: dict[Value, Value] = {}
    nodes: list[Node] = []
    for stage in stages:
        operands = []
        for value in stage.operands:
            if owner(value) in inner:
                nodes.append(
                    Node(RESHAPE, (inner[owner(value)],), {"shape": value.type.shape}, (value.type,), stage.origin)
                )
                operands.append(nodes[-1].result)
            else:
                operands.append(inputs.setdefault(value, input_value(value.type)))
        nodes.append(Node(FUSED, tuple(operands), stage.attrs, stage.types, stage.origin))
        inner[stage.result] = nodes[-1].result
    body = Graph(tuple(inputs.values()), tuple(nodes), nodes[-1].results)
    return Node(op, tuple(moved[value] for value in inputs), {"body": body}, body.output_types, stages[0].origin)
