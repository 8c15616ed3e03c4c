"""Lays narrow weights out in the order in which they are decoded, so that no run has to transpose them."""

import numpy as np

from plait.ir.graph import Graph, Node, Operator, Payload, TensorType, Value, input_value, live_nodes, map_attr, type_of
from plait.lowering.fusion import FUSED, owner
from plait.lowering.indexing import loops_of, stride
from plait.lowering.scalars import Load, Program, anchor_of
from plait.ops.axes import replaced
from plait.ops.elementwise import Elementwise
from plait.ops.nesting import HoldsGraphs
from plait.ops.shapes import RESHAPE, TRANSPOSE
from plait.ops.sources import CONSTANT


def repacked(graph: Graph) -> Graph:
    """A fused graph whose kernels that only decode constants read copies that lie as their results do."""
    moved = {value: value for value in graph.inputs}
    nodes: list[Node] = []
    for node in graph.nodes:
        operands, attrs = [moved[value] for value in node.operands], node.attrs
        if isinstance(node.op, HoldsGraphs):
            attrs = {name: map_attr(attr, lambda size: size, repacked) for name, attr in attrs.items()}
        for buffer, (step, width) in _strided(node).items():
            array = owner(node.operands[buffer]).node.attrs["payload"].array
            turned = np.ascontiguousarray(array.reshape(-1, width, step).mT)
            nodes.append(Node(CONSTANT, (), {"payload": Payload(turned)}, (type_of(turned),), node.origin))
            operands[buffer] = nodes[-1].result
            attrs = {"body": _reading_turned(attrs["body"], buffer, type_of(turned))}
        nodes.append(Node(node.op, tuple(operands), attrs, node.types, node.origin))
        moved.update(zip(node.results, nodes[-1].results, strict=True))
    outputs = tuple(moved[value] for value in graph.outputs)
    return Graph(graph.inputs, live_nodes(nodes, outputs), outputs)


def _strided(node: Node) -> dict[int, tuple[int, int]]:
    """By operand, the distance between the elements that make up a row of the result, and the length of that row."""
    if node.op is not FUSED or any(owner(value).node.op is not CONSTANT for value in node.operands):
        return {}
    if all(value.type.dtype.itemsize > 2 for value in node.operands):
        return {}  # Wide weights that are still to be packed are those of a branch that seldom runs.
    body, last = node.attrs["body"], node.attrs["body"].outputs[0].node.op
    if anchor_of(body) or not (last is TRANSPOSE or isinstance(last, Elementwise)) or not node.result.type.ndim:
        return {}
    program, found = Program(body), {}
    result, width = program.result()[0], node.result.type.shape[-1]
    for lane in loops_of(program.space[-1:]):
        for load in program.walk([result]):
            if not isinstance(load, Load) or not isinstance(step := stride(load.offset, lane), int):
                continue
            if isinstance(width, int) and step > 1 and body.input_types[load.buffer].size % (step * width) == 0:
                found[load.buffer] = step, width
    return found


def _reading_turned(body: Graph, buffer: int, type: TensorType) -> Graph:
    old, new = body.inputs[buffer], input_value(type)
    back = _applied(TRANSPOSE, new, order=(0, 2, 1))
    whole = _applied(RESHAPE, back.result, shape=old.type.shape)
    moved, nodes = {old: whole.result}, [back, whole]
    for node in body.nodes:
        nodes.append(Node(node.op, tuple(moved.get(v, v) for v in node.operands), node.attrs, node.types, node.origin))
        moved.update(zip(node.results, nodes[-1].results, strict=True))
    return Graph(replaced(body.inputs, buffer, new), tuple(nodes), tuple(moved[value] for value in body.outputs))


def _applied(op: Operator, x: Value, **attrs: object) -> Node:
    return Node(op, (x,), attrs, op.result_types([x.type], attrs))
