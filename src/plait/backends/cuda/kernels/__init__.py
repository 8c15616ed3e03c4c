"""The GPU kernels of fused nodes."""

from collections.abc import Callable, Sequence
from functools import partial

from plait.backends.cuda.kernels import contraction, reduction, simple, sorting
from plait.backends.cuda.kernels.kernel import Kernel
from plait.ir.graph import Graph
from plait.lowering.contraction import CONTRACT
from plait.lowering.scalars import Program
from plait.lowering.scans_and_sorts import cumulative_sum
from plait.ops.gathering import CHECK_INDEX, COMPACT
from plait.ops.ordered import ARGSORT, CUMULATIVE_SUM, SCATTER
from plait.ops.slicing import CONCAT


def writers(body: Graph) -> Sequence[Callable[[Kernel], None]]:
    """The functions that write the kernels of a fused graph, which run one after another."""
    last = body.outputs[0].node
    if last.op in (CHECK_INDEX, COMPACT):
        return [partial(simple.check_index if last.op is CHECK_INDEX else simple.compact, node=last)]
    program = Program(body)
    if last.op is CONCAT:
        return [partial(simple.piece, program=program, piece=i) for i in range(len(last.operands))]
    if last.op is SCATTER:
        return [partial(write, program=program) for write in (simple.operand, simple.scatter)]
    if last.op in (CUMULATIVE_SUM, ARGSORT):
        write = sorting.heap_sort if last.op is ARGSORT else cumulative_sum
        return [partial(simple.by_line, program=program, write=write)]
    if program.anchor is None:
        return [partial(simple.pointwise, program=program)]
    return [partial(contraction.write if program.anchor.op is CONTRACT else reduction.write, program=program)]
