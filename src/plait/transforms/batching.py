"""Batching: a graph for one member, evaluated for many at once. The batch is always the leading axis."""

from collections.abc import Sequence
from typing import NamedTuple

from plait import ops
from plait.ir.graph import Attrs, Graph, Node
from plait.ir.sizes import Size
from plait.ops import Tensor
from plait.ops.primitive import Primitive, Site, Transforms
from plait.ops.tracing import apply_all
from plait.ops.walking import walk


class _Member(NamedTuple):
    tensor: Tensor
    batched: bool


def batch(
    transforms: Transforms, graph: Graph, operands: Sequence[Tensor], batched: Sequence[bool], size: Size
) -> list[Tensor]:
    """The outputs, each with a leading axis of `size`, like the operands that are `batched`."""
    outputs = batch_where_needed(transforms, graph, operands, batched, size)
    return [x if has_axis else ops.broadcast_to(x, (size, *x.type.shape)) for x, has_axis in outputs]


def batch_where_needed(
    transforms: Transforms, graph: Graph, operands: Sequence[Tensor], batched: Sequence[bool], size: Size
) -> Sequence[tuple[Tensor, bool]]:
    """Each output, and whether it has the leading axis: only those that depend on a batched operand do."""

    def step(node: Node, attrs: Attrs, members: Sequence[_Member]) -> Sequence[_Member]:
        tensors, marked = [member.tensor for member in members], [member.batched for member in members]
        if not any(marked):
            return [_Member(result, False) for result in apply_all(node.op, tensors, attrs)]
        assert isinstance(node.op, Primitive)
        return [_Member(result, True) for result in node.op.batch(Site(tensors, attrs, marked, transforms), size)]

    return walk(graph, list(map(_Member, operands, batched)), step, lambda member: member.tensor)
