"""Fused attention: a contraction, a kernel that works on its rows, and a contraction of those rows, run as one.

That is attention, however its masks, scales and softmax are spelt. The joined kernel takes a few rows at a
time through all three, so the scores stay in the cache and never exist as a whole.
"""

from collections import Counter

from plait.ir import sizes
from plait.ir.graph import Node, Value
from plait.ir.sizes import Size
from plait.lowering.contraction import CONTRACT, Dot, dimensions
from plait.lowering.fusion import FUSED, Fused, owner
from plait.lowering.indexing import Index, any_index, extent, flatten, loops_of
from plait.lowering.scalars import Load, Program, Scalar, anchor_of
from plait.ops.axes import touched
from plait.ops.sources import CONSTANT

#: Its body holds the three fused nodes, and the reshapes between them.
ATTENTION = Fused("attention", registered=False)


def _anchor(node: Node) -> Node | None:
    return anchor_of(node.attrs["body"]) if node.op is FUSED else None


def _multiplies_activations(node: Node) -> bool:
    """Constant weights are better streamed once past all the rows than again for every few."""
    anchor = _anchor(node)
    if anchor is None or anchor.op is not CONTRACT or anchor.attrs["dot"] is Dot.INT8:
        return False
    return owner(node.operands[node.attrs["body"].inputs.index(anchor.operands[1])]).node.op is not CONSTANT


def attention_ending_in(last: Node, uses: Counter[Value]) -> tuple[Node, Node, Node] | None:
    if not _multiplies_activations(last):
        return None
    program = Program(last.attrs["body"])
    assert program.anchor is not None
    a, free = program.anchor.operands[0], program.space[:-1]
    index = (*free, *any_index(a.type.shape[len(free) :]))
    load = program.at(a, index)
    assert isinstance(load, Load)
    middle = owner(last.operands[load.buffer]).node
    if uses[owner(last.operands[load.buffer])] > 1 or not _in_order(load.offset, index) or load.guards:
        return None
    if _loads_from(program, program.result()[0], load.buffer):
        return None
    batch, rows, length, _ = dimensions(program.anchor)
    for first in _row_sources(middle, length, uses):
        if _multiplies_activations(first):
            program = Program(first.attrs["body"])
            assert program.anchor is not None
            shape = dimensions(program.anchor)
            if (shape.batch, shape.rows, shape.columns) == (batch, rows, length) and _in_order(
                program.result()[1], program.space
            ):
                return first, middle, last
    return None


def _row_sources(node: Node, length: Size, uses: Counter[Value]) -> list[Node]:
    """If `node` makes each row of `length` from the same row of some operands, the nodes that only it reads so."""
    anchor = _anchor(node)
    if anchor is None or anchor.op is CONTRACT:
        return []
    program, shape = Program(node.attrs["body"]), anchor.operands[0].type.shape
    result, offset = program.result()
    if sizes.product(shape[touched(anchor.attrs["axes"])[0] :]) != length or not _in_order(offset, program.space):
        return []
    return [
        owner(value).node
        for buffer, value in enumerate(node.operands)
        if uses[owner(value)] == 1 and value.type.size == node.result.type.size
        if all(
            _in_order(load.offset, program.space) and not load.guards for load in _loads_from(program, result, buffer)
        )
    ]


def _loads_from(program: Program, root: Scalar, buffer: int) -> list[Load]:
    return [scalar for scalar in program.walk([root]) if isinstance(scalar, Load) and scalar.buffer == buffer]


def _in_order(offset: Size, index: Index) -> bool:
    loops = loops_of(index)
    return offset == flatten(loops, [extent(loop) for loop in loops])
