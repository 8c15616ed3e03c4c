"""Finds a contraction whose second operand is packed in each run, and which can do that for itself.

Each task then packs one panel and uses it at once, so the packed whole, which for narrow weights is several times
their size, never exists.
"""

from collections import Counter

from plait.backends.cpu import tuning
from plait.ir import sizes
from plait.ir.graph import Node, Value
from plait.ir.sizes import Size, typical
from plait.lowering.contraction import CONTRACT, dimensions
from plait.lowering.fusion import FUSED, Fused
from plait.lowering.scalars import anchor_of, is_pointwise

#: Its body holds the fused node that packs, and the one that multiplies.
PACKING = Fused("packing", registered=False)
PACKING.prepares_operand = True


def panel_bytes(packed: Value, batch: int) -> Size:
    return sizes.product(packed.type.shape[batch + 1 :]) * packed.type.dtype.itemsize


def packer_of(node: Node, uses: Counter[Value], cache: int) -> Node | None:
    """The kernel that packs for `node` alone, if one panel fits a cache of so many bytes and all do not."""
    anchor = anchor_of(node.attrs["body"]) if node.op is FUSED else None
    if anchor is None or anchor.op is not CONTRACT:
        return None
    body, shape = node.attrs["body"], dimensions(anchor)
    packed = node.operands[body.inputs.index(anchor.operands[1])]
    reads = sum(inner.operands.count(anchor.operands[1]) for inner in body.nodes)
    if uses[packed] != 1 or reads != 1 or packed.node.op is not FUSED or not is_pointwise(packed.node.attrs["body"]):
        return None
    fits = isinstance(nbytes := panel_bytes(packed, anchor.attrs["batch"]), int) and nbytes <= cache // 2
    repays = sizes.at_most(tuning.LEAST_PACKED_DEPTH, shape.depth) and typical(shape.rows) <= tuning.ROWS_A_PACKING
    is_large = typical(packed.type.nbytes) > cache // 4
    return packed.node if shape.batch == 1 and fits and repays and is_large else None
