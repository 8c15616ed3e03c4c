"""The kernel of a pipeline: each task takes a few rows through a contraction, a row kernel and a contraction."""

from plait.backends.cpu.kernels.contraction import Contraction, HandedRows
from plait.backends.cpu.kernels.kernel import Kernel
from plait.backends.cpu.kernels.reduction import Reductions
from plait.backends.cpu.tiles import COMMON_HEIGHT
from plait.ir.graph import Graph, Node
from plait.ir.sizes import Size, Symbol, ceil_divide
from plait.kernel import memory
from plait.kernel.memory import CACHE_LINE
from plait.kernel.values import Value
from plait.lowering.contraction import CONTRACT, Dimensions, dimensions
from plait.lowering.fusion import owner, stages_of
from plait.lowering.indexing import Index, extent, flatten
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


def _with_pitch(stage: Node, pitch: Size) -> Program:
    """A contraction that writes in order, with its rows so many elements apart."""

    def place(_: Index) -> Size:
        *rows, column = program.space
        return flatten(rows, [extent(i) if isinstance(i, Symbol) else 1 for i in rows]) * pitch + column

    program = Program(stage.attrs["body"], place)
    return program


def write(kernel: Kernel, body: Graph) -> None:
    arithmetic, shape, row_bytes = kernel.arithmetic, _dimensions(body), _row_bytes(body)
    (first, middle, last), (*operands, result, scratch) = stages_of(body), kernel.buffers
    buffers = {**dict(zip(body.inputs, operands, strict=True)), body.outputs[0]: result}
    blocks = {
        stage: arithmetic.address(scratch, (2 * kernel.thread + i) * _ROWS * row_bytes, 1)
        for i, stage in enumerate([first, middle])
    }
    pitches = {stage: row_bytes // _itemsize(stage) for stage in blocks}

    def enter(stage: Node, handed: dict[Node, Size]) -> None:
        """A stage counts from the start of a whole value. So each block is moved back by the offset of its own rows."""
        for maker, offset in handed.items():
            buffers[maker.result] = arithmetic.address(blocks[maker], -offset, _itemsize(maker))
        kernel.buffers = [buffers[owner(value)] for value in (*stage.operands, stage.result)]

    cycles = shape.batch * shape.rows * shape.columns * (shape.depth + 16) // kernel.target.lanes
    with kernel.tasks([shape.batch, ceil_divide(shape.rows, _ROWS)], cycles) as (member, block):
        start, stop = kernel.chunk(block, _ROWS, shape.rows)
        first_row = member * shape.rows + start
        enter(first, {first: first_row * pitches[first]})
        Contraction(kernel, _with_pitch(first, pitches[first])).write_rows(member, (start, stop))

        factors: Value | None = None
        with arithmetic.loop(0, stop - start) as i:
            row = arithmetic.opaque(first_row + i, shape.batch * shape.rows)
            enter(middle, {stage: row * shape.columns - i * pitch for stage, pitch in pitches.items()})
            if (factor := Reductions(kernel, Program(middle.attrs["body"])).write_row(row)) is not None:
                factors = kernel.function.stack(_ROWS * _itemsize(middle))
                memory.store(factor, arithmetic.address(factors, i, _itemsize(middle)))

        padding = pitches[middle] - shape.columns
        enter(last, {middle: first_row * shape.columns + start * padding})
        handed = HandedRows(
            padding, None if factors is None else arithmetic.address(factors, -start, _itemsize(middle))
        )
        Contraction(kernel, Program(last.attrs["body"]), handed=handed).write_rows(member, (start, stop))
