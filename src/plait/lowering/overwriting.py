"""Which operands a kernel may write its result over."""

from plait.ir.graph import Node, Value
from plait.lowering.fusion import FUSED, owner
from plait.lowering.indexing import VIEWS
from plait.lowering.mixing import MIX
from plait.lowering.scalars import Load, Program
from plait.ops.elementwise import Elementwise
from plait.ops.reductions import Reduce


def overwritable(node: Node) -> list[Value]:
    """The operands of which each element is read only by the point that writes to the same place."""
    if node.op is not FUSED:
        return []
    body = node.attrs["body"]
    last = body.outputs[0].node.op
    if not (isinstance(last, Elementwise) or last in VIEWS) or any(
        isinstance(n.op, Reduce) or n.op is MIX for n in body.nodes
    ):
        return []
    alike = [
        owner(v)
        for v in node.operands
        if (v.type.nbytes, v.type.size) == (node.result.type.nbytes, node.result.type.size)
    ]
    if not alike:
        return []
    program = Program(body)
    result, offset = program.result()
    elsewhere = {s.buffer for s in program.walk([result]) if isinstance(s, Load) and s.offset != offset}
    for value in program.anchor.operands if program.anchor else ():
        while value not in body.inputs:
            (value,) = value.node.operands
        elsewhere.add(body.inputs.index(value))
    return [value for value in alike if all(owner(node.operands[buffer]) != value for buffer in elsewhere)]
