"""A graph of 16-bit floats as one that computes in float32, between casts at its inputs and outputs.

Scales have to be float32: 16 bits are too coarse for them, and other runtimes have integer kernels for no others.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from plait.ir import dtypes
from plait.ir.dtypes import DType
from plait.ir.graph import Graph, Node, Payload, TensorType, Value, input_value, rebuilt, subgraphs
from plait.ops.elementwise import BITCAST, CAST
from plait.ops.sources import CONSTANT


def _is_half(dtype: DType) -> bool:
    return dtype == dtypes.float16 or dtypes.is_bfloat16(dtype)


def has_halves(graph: Graph) -> bool:
    types = [*graph.input_types, *(type for node in _every_node(graph) for type in node.types)]
    return any(_is_half(type.dtype) for type in types)


def widened_weight(type: TensorType) -> TensorType:
    """Matrices stay narrow, for their size. Vectors do not, since runtimes fuse no bias that needs a cast."""
    wide: TensorType = _widened(type)
    return wide if type.ndim < 2 else type


def widened_graph(graph: Graph, weights: int) -> Graph:
    """The last `weights` inputs take the types that `widened_weight` gives. Other inputs and outputs keep theirs."""
    first_weight = len(graph.inputs) - weights
    types = [*graph.input_types[:first_weight], *map(widened_weight, graph.input_types[first_weight:])]
    inputs = tuple(map(input_value, types))
    nodes: list[Node] = []

    def cast(value: Value, dtype: DType) -> Value:
        if value.type.dtype == dtype:
            return value
        nodes.append(Node(CAST, (value,), {"dtype": dtype}, (TensorType(dtype, value.type.shape),), value.node.origin))
        return nodes[-1].result

    def widen(value: Value) -> Value:
        return cast(value, _widened(value.type.dtype))

    wide = dict(zip(graph.inputs, map(widen, inputs), strict=True))
    for node in graph.nodes:
        operands = tuple(wide[value] for value in node.operands)
        if node.op is CAST:
            wide[node.result] = cast(operands[0], _widened(node.attrs["dtype"]))
            continue
        if _keeps_types(node):
            operands = tuple(cast(new, old.type.dtype) for new, old in zip(operands, node.operands, strict=True))
            copy = Node(node.op, operands, node.attrs, node.types, node.origin)
        else:
            attrs = {name: _widened(attr) for name, attr in node.attrs.items()}
            copy = Node(node.op, operands, attrs, _widened(node.types), node.origin)
        nodes.append(copy)
        wide.update(zip(node.results, map(widen, copy.results), strict=True))
    outputs = tuple(cast(wide[value], value.type.dtype) for value in graph.outputs)
    return Graph(inputs, tuple(nodes), outputs)


def _keeps_types(node: Node) -> bool:
    """Whether it is a stored matrix, or depends on the very type: it reads bits, or hands arrays to Python."""
    if node.op is CONSTANT:
        return widened_weight(node.types[0]) == node.types[0]
    inner = (inner for graph in subgraphs(node) for inner in _every_node(graph))
    return any(each.op is BITCAST or each.op.calls_python for each in (node, *inner))


def _every_node(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in subgraphs(node):
            yield from _every_node(inner)


def _widened(attr: Any) -> Any:
    if isinstance(attr, np.dtype):
        return dtypes.float32 if _is_half(attr) else attr
    if isinstance(attr, TensorType):
        return TensorType(_widened(attr.dtype), attr.shape)
    if isinstance(attr, Payload):
        return Payload(attr.array.astype(dtypes.float32)) if _is_half(attr.array.dtype) else attr
    if isinstance(attr, Graph):
        return rebuilt(attr, _widened)
    return tuple(map(_widened, attr)) if type(attr) is tuple else attr
