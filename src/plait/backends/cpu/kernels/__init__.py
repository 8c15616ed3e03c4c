"""The kernels of fused nodes, one kind a file."""

from collections.abc import Callable, Sequence
from functools import partial

from plait.backends.cpu.kernels import contraction, ordered, pointwise, reduction, serial
from plait.backends.cpu.kernels.kernel import Kernel
from plait.ir.graph import Graph, Operator
from plait.lowering.contraction import CONTRACT
from plait.lowering.scalars import Program
from plait.ops.ordered import ARGSORT, CUMULATIVE_SUM, PUT
from plait.ops.slicing import CONCAT

_ORDERED: dict[Operator, Sequence[Callable[..., None]]] = {
    PUT: (pointwise.write_operand, ordered.write_put),
    CUMULATIVE_SUM: (ordered.write_cumulative_sum,),
    ARGSORT: (ordered.write_argsort,),
}


def writers(body: Graph) -> Sequence[Callable[[Kernel], None]]:
    """The functions that write the kernels of a fused node, which run one after another."""
    last = body.outputs[0].node
    if last.op in serial.WRITERS:
        return [partial(serial.WRITERS[last.op], node=last)]
    program = Program(body)
    if last.op is CONCAT:
        return [partial(pointwise.write_piece, program=program, piece=i) for i in range(len(last.operands))]
    if last.op in _ORDERED:
        return [partial(write, program=program) for write in _ORDERED[last.op]]
    if program.anchor is None:
        return [partial(pointwise.write, program=program)]
    return [partial(contraction.write if program.anchor.op is CONTRACT else reduction.write, program=program)]
