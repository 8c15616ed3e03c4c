"""Fused attention: each task takes a few rows through a contraction, a row kernel and a contraction."""

from plait.backends.cpu.kernels.bfloat16 import contraction_of
from plait.backends.cpu.kernels.contraction import Handover
from plait.backends.cpu.kernels.kernel import Kernel
from plait.backends.cpu.kernels.rows import Rows
from plait.backends.cpu.tiles import COMMON_HEIGHT
from plait.ir.graph import Graph, Node
from plait.ir.sizes import Size, ceil_divide
from plait.kernel import memory
from plait.kernel.memory import CACHE_LINE
from plait.kernel.values import select
from plait.lowering.contraction import CONTRACT, Dimensions, dimensions
from plait.lowering.fusion import owner, stages_of
from plait.lowering.scalars import Program

# More rows would push the keys and values out of the cache.
_ROWS = COMMON_HEIGHT


def _dimensions(body: Graph) -> Dimensions:
    return dimensions(next(node for node in stages_of(body)[0].attrs["body"].nodes if node.op is CONTRACT))


def _itemsize(stage: Node) -> int:
    return stage.result.type.dtype.itemsize


def _row_bytes(body: Graph) -> Size:
    """Each row starts a cache line, so that no vector straddles two."""
    widest = max(map(_itemsize, stages_of(body)[:2]))
    return ceil_divide(_dimensions(body).columns * widest, CACHE_LINE) * CACHE_LINE


def scratch_bytes(body: Graph) -> Size:
    """What each thread needs: a block of rows for each of the two values that are handed on."""
    return 2 * _ROWS * _row_bytes(body)


def write(kernel: Kernel, body: Graph) -> None:
    arithmetic, shape, row_bytes = kernel.arithmetic, _dimensions(body), _row_bytes(body)
    (first, middle, last), (*operands, result, scratch) = stages_of(body), kernel.buffers
    buffers = {**dict(zip(body.inputs, operands, strict=True)), body.outputs[0]: result}
    gaps = {stage: row_bytes // _itemsize(stage) - shape.columns for stage in (first, middle)}

    def enter(stage: Node, offsets: dict[Node, Size]) -> Program:
        """A stage counts from the start of a whole value. So each block is moved back by the offset of its own rows."""
        for maker, offset in offsets.items():
            block = arithmetic.address(scratch, (2 * kernel.thread + int(maker is middle)) * _ROWS * row_bytes, 1)
            buffers[maker.result] = arithmetic.address(block, -offset, _itemsize(maker))
        kernel.buffers = [buffers[owner(value)] for value in (*stage.operands, stage.result)]
        return Program(stage.attrs["body"])

    cycles = shape.batch * shape.rows * shape.columns * (shape.depth + 16) // kernel.target.lanes
    with kernel.tasks([shape.batch, ceil_divide(shape.rows, _ROWS)], cycles) as (member, block):
        start, stop = kernel.chunk(block, _ROWS, shape.rows)
        first_row = member * shape.rows + start
        program = enter(first, {first: first_row * shape.columns + start * gaps[first]})
        contraction_of(kernel, program, handover=Handover(result_gap=gaps[first])).write_rows(member, (start, stop))

        factors = None
        with arithmetic.loop(0, stop - start) as i:
            row = arithmetic.opaque(first_row + i, shape.batch * shape.rows)
            program = enter(middle, {stage: (row - i) * shape.columns - i * gap for stage, gap in gaps.items()})
            if (factor := Rows(kernel, program).write_row(row)) is not None:
                factors = arithmetic.address(
                    kernel.function.stack(_ROWS * _itemsize(middle)), -start, _itemsize(middle)
                )
                # The factor of an empty row is infinite.
                factor = select(arithmetic.value(shape.columns) > 0, factor, 0)
                memory.store(factor, arithmetic.address(factors, start + i, _itemsize(middle)))

        program = enter(last, {middle: first_row * shape.columns + start * gaps[middle]})
        contraction_of(kernel, program, handover=Handover(gaps[middle], factors)).write_rows(member, (start, stop))
