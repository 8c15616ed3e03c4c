"""Concat elimination: the kernels that make the pieces write them straight into their places."""

from collections import Counter

from plait.ir.graph import INPUT, Node, Value
from plait.lowering.fusion import FUSED, Fused
from plait.lowering.scalars import anchor_of
from plait.ops.slicing import CONCAT

#: Its body holds the fused nodes that make some of the pieces, and then the one that joins them all.
CONCAT_IN_PLACE = Fused("concat_in_place", registered=False)


def placeable(node: Node, uses: Counter[Value]) -> list[Node]:
    """If `node` is a concatenation, the anchored kernels whose results it alone uses, once, and only copies."""
    if node.op is not FUSED or (concat := (body := node.attrs["body"]).outputs[0].node).op is not CONCAT:
        return []
    reads = Counter(value for inner in body.nodes for value in inner.operands)
    copied = (
        node.operands[body.inputs.index(piece)]
        for piece in concat.operands
        if piece.node.op is INPUT and reads[piece] == 1
    )
    return [
        v.node for v in copied if uses[v] == 1 and v.node.op is FUSED and anchor_of(v.node.attrs["body"]) is not None
    ]
