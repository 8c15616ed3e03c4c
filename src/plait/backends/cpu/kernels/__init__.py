"""The kernels of fused nodes, one kind a file."""

from collections.abc import Callable, Sequence
from functools import partial

from plait.backends.cpu.kernels import ordered, pipeline, pointwise, serial
from plait.backends.cpu.kernels.contraction import Contraction
from plait.backends.cpu.kernels.kernel import Kernel
from plait.backends.cpu.kernels.reduction import Reductions
from plait.ir.graph import Node, Operator
from plait.ir.sizes import Size
from plait.lowering.contraction import CONTRACT
from plait.lowering.pipelines import PIPELINE
from plait.lowering.scalars import Program
from plait.ops.ordered import ARGSORT, CUMULATIVE_SUM, PUT
from plait.ops.slicing import CONCAT

_ORDERED: dict[Operator, Sequence[Callable[..., None]]] = {
    PUT: (pointwise.write_operand, ordered.write_put),
    CUMULATIVE_SUM: (ordered.write_cumulative_sum,),
    ARGSORT: (ordered.write_argsort,),
}


def writers(node: Node) -> Sequence[Callable[[Kernel], None]]:
    """The functions that write the kernels of a fused node, which run one after another."""
    body = node.attrs["body"]
    if node.op is PIPELINE:
        return [partial(pipeline.write, body=body)]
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
    anchored = Contraction if program.anchor.op is CONTRACT else Reductions
    return [lambda kernel: anchored(kernel, program).write()]


def scratch_bytes(node: Node) -> Size:
    """The working memory that each thread needs for a node's kernel."""
    return pipeline.scratch_bytes(node.attrs["body"]) if node.op is PIPELINE else 0
