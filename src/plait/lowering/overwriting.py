"""Which operands a kernel may write its result over."""

from plait.ir.graph import INPUT, Node, Value
from plait.lowering.fusion import FUSED, Fused, owner
from plait.lowering.indexing import VIEWS, any_index
from plait.lowering.scalars import Load, Program
from plait.lowering.winograd_transform import MIX
from plait.ops.elementwise import Elementwise
from plait.ops.ordered import SCATTER
from plait.ops.reductions import Reduce


def overwritable(node: Node) -> list[Value]:
    """The operands of which each element is read only by the point that writes to the same place."""
    if isinstance(node.op, Fused) and node.op.prepares_operand:
        (packer, *_, product), body = node.attrs["body"].nodes, node.attrs["body"]
        outer = dict(zip(body.inputs, map(owner, node.operands), strict=True))
        usable = set(overwritable(product)) - set(packer.operands)
        needed = {operand for inner, operand in outer.items() if inner not in usable}
        return [operand for operand in outer.values() if operand not in needed]
    if node.op is not FUSED:
        return []
    body, type = node.attrs["body"], node.result.type
    last = body.outputs[0].node.op
    is_pointwise = isinstance(last, Elementwise) or last in VIEWS or last in (INPUT, SCATTER)
    if not is_pointwise or any(isinstance(inner.op, Reduce) or inner.op is MIX for inner in body.nodes):
        return []
    alike = [owner(v) for v in node.operands if (v.type.nbytes, v.type.size) == (type.nbytes, type.size)]
    if not alike:
        return []
    elsewhere = {owner(node.operands[buffer]) for buffer in _read_elsewhere(Program(body))}
    return [value for value in alike if value not in elsewhere]


def _read_elsewhere(program: Program) -> set[int]:
    """The buffers that a kernel reads at another place than it writes to, or after it has begun to write."""
    body, last = program.body, program.output.node
    if last.op is SCATTER:
        (result, offset), later = program.first_operand(), last.operands[1:]
        scalars = program.walk(program.at(value, any_index(value.type.shape)) for value in later)
        found = {scalar.buffer for scalar in scalars if isinstance(scalar, Load)}
    else:
        (result, offset), found = program.result(), set()
    for value in program.anchor.operands if program.anchor else ():
        while value not in body.inputs:
            (value,) = value.node.operands
        found.add(body.inputs.index(value))
    return found | {s.buffer for s in program.walk([result]) if isinstance(s, Load) and s.offset != offset}
