"""The kernel of a pipeline: each task takes a few rows through a contraction, a row kernel and a contraction."""

from plait.backends.cpu.kernels.contraction import Contraction
from plait.backends.cpu.kernels.kernel import Kernel
from plait.backends.cpu.kernels.reduction import Reductions
from plait.backends.cpu.tiles import COMMON_HEIGHT
from plait.ir.graph import Graph
from plait.ir.sizes import Size, ceil_divide
from plait.kernel.memory import CACHE_LINE
from plait.lowering.contraction import CONTRACT, Dimensions, dimensions
from plait.lowering.fusion import owner, stages_of
from plait.lowering.scalars import Program

# More rows would push the keys and values out of the cache.
_ROWS = COMMON_HEIGHT


def _dimensions(body: Graph) -> Dimensions:
    return dimensions(next(node for node in stages_of(body)[0].attrs["body"].nodes if node.op is CONTRACT))


def _block_bytes(body: Graph) -> Size:
    widest = max(stage.result.type.dtype.itemsize for stage in stages_of(body)[:2])
    return ceil_divide(_ROWS * _dimensions(body).columns * widest, CACHE_LINE) * CACHE_LINE


def scratch_bytes(body: Graph) -> Size:
    """What each thread needs: a block of rows for each of the two values that are handed on."""
    return 2 * _block_bytes(body)


def write(kernel: Kernel, body: Graph) -> None:
    arithmetic, stages, shape = kernel.arithmetic, stages_of(body), _dimensions(body)
    *operands, result, scratch = kernel.buffers
    cycles = shape.batch * shape.rows * shape.columns * (shape.depth + 16) // kernel.target.lanes
    with kernel.tasks([shape.batch, ceil_divide(shape.rows, _ROWS)], cycles) as (member, block):
        start, stop = kernel.chunk(block, _ROWS, shape.rows)
        first_row = member * shape.rows + start
        buffers = {**dict(zip(body.inputs, operands, strict=True)), body.outputs[0]: result}
        for i, stage in enumerate(stages[:2]):
            # Placed so that the block's own rows, and no others, fall within this thread's scratch.
            own = arithmetic.address(scratch, (2 * kernel.thread + i) * _block_bytes(body), 1)
            buffers[stage.result] = arithmetic.address(
                own, -first_row * shape.columns, stage.result.type.dtype.itemsize
            )
        for stage in stages:
            kernel.buffers = [buffers[owner(value)] for value in (*stage.operands, stage.result)]
            program = Program(stage.attrs["body"])
            if stage is stages[1]:
                Reductions(kernel, program).write_rows((first_row, first_row + stop - start))
            else:
                Contraction(kernel, program).write_rows(member, (start, stop))
