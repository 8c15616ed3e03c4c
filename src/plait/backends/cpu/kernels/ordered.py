"""Kernels that go along one axis in order. Threads and vectors spread over the other axes."""

from collections.abc import Sequence

from plait import ops
from plait.backends.cpu.kernels.grid import Grid, cycles_per_vector, vector_width
from plait.backends.cpu.kernels.kernel import Kernel
from plait.ir import dtypes
from plait.ir.sizes import Size, Symbol
from plait.kernel import memory
from plait.kernel.function import Variable
from plait.kernel.values import F64, I64, Value, select
from plait.lowering.evaluation import Operands, Point
from plait.lowering.indexing import Index, any_index, extent, flatten, loops_of
from plait.lowering.nests import Nest
from plait.lowering.scalar_code import CODE, register_type
from plait.lowering.scalars import Program
from plait.ops.axes import replaced, touched


def _lines(kernel: Kernel, index: Index, axis: int, expressions: Sequence[Size], *, vectors: bool = True) -> Grid:
    """The grid of lines along `axis`. Vectors run across the lines if those lie side by side."""
    nest = Nest(loops_of(replaced(index, axis, 0)), expressions, kernel.target.lanes)
    if vectors and loops_of(index[axis + 1 :]):
        return Grid(nest, vector_width(nest.loops[-1], kernel.target.lanes), nest.loops[-1])
    return Grid(nest, 1, None)


def write_put(kernel: Kernel, program: Program) -> None:
    """Combines the updates into a result that already holds the operand."""
    node = program.output.node
    (axis,), (x, indices, updates), combine = (touched(node.attrs["axes"]), node.operands, node.attrs["combine"])
    index, length, dtype = any_index(updates.type.shape), updates.type.shape[axis], x.type.dtype
    found = Symbol("found", x.type.shape[axis])
    program.lookups[found], update = program.at(indices, index), program.at(updates, index)
    offset = flatten(replaced(index, axis, found), x.type.shape)
    grid = _lines(
        kernel, index, axis, [offset, *program.expressions(program.lookups[found]), *program.expressions(update)]
    )
    operands = Operands(program, kernel.arithmetic, kernel.buffers)
    with (
        grid.patches(kernel, cycles_per_vector(program, update) + 8, terms=length) as patch,
        kernel.arithmetic.loop(*patch.rows) as row,
        kernel.arithmetic.loop(0, length) as step,
    ):
        for (vector,) in kernel.vectors(patch.vectors, extent(grid.column), grid.width):
            at = grid.at(patch, row, vector.position) | dict.fromkeys(loops_of([index[axis]]), step)
            point = Point(operands, at, vector.lanes)
            value = point.value(update)
            if combine != "set":
                value = CODE[getattr(ops, combine)](
                    point.load(kernel.buffers[-1], offset, dtype, constant=False), value
                )
            point.store(value, kernel.buffers[-1], offset, dtype)


def write_cumulative_sum(kernel: Kernel, program: Program) -> None:
    node, index = program.output.node, program.space
    (axis,), type = touched(node.attrs["axes"]), node.result.type
    term, offset = program.at(node.operands[0], index), flatten(index, type.shape)
    grid = _lines(kernel, index, axis, [offset, *program.expressions(term)])
    operands, element = Operands(program, kernel.arithmetic, kernel.buffers), register_type(type.dtype)
    # In float32, a long sum would stop growing once its terms fell below its last place.
    wide = F64 if dtypes.is_float(type.dtype) else element
    with (
        grid.patches(kernel, cycles_per_vector(program, term) + 4, terms=type.shape[axis]) as patch,
        kernel.arithmetic.loop(*patch.rows) as row,
    ):
        for (vector,) in kernel.vectors(patch.vectors, extent(grid.column), grid.width):
            total = Variable(kernel.function.constant(wide.times(grid.width), 0))
            with kernel.arithmetic.loop(0, type.shape[axis]) as step:
                at = grid.at(patch, row, vector.position) | dict.fromkeys(loops_of([index[axis]]), step)
                point = Point(operands, at, vector.lanes)
                total.set(total.get() + point.value(term).to(wide))
                point.store(total.get().to(element), kernel.buffers[-1], offset, type.dtype)


def write_argsort(kernel: Kernel, program: Program) -> None:
    """A heap sort of each line's positions, in the result itself. Ties go by position, which makes it stable."""
    node, index, function, arithmetic = program.output.node, program.space, kernel.function, kernel.arithmetic
    (axis,), shape = touched(node.attrs["axes"]), node.result.type.shape
    key, offset = program.at(node.operands[0], index), flatten(index, shape)
    grid = _lines(kernel, index, axis, [offset], vectors=False)
    operands, length = Operands(program, arithmetic, kernel.buffers), arithmetic.value(shape[axis])
    with grid.patches(kernel, 1000, terms=shape[axis]) as patch, arithmetic.loop(*patch.rows) as row:

        def point(position: Value) -> Point:
            return Point(
                operands, grid.at(patch, row, 0) | dict.fromkeys(loops_of([index[axis]]), arithmetic.name(position))
            )

        def slot(position: Value) -> Value:
            return arithmetic.address(kernel.buffers[-1], point(position).resolve(offset), 8)

        def precedes(first: Value, second: Value) -> Value:
            a, b = point(first).value(key), point(second).value(key)
            return select(a.eq(b) | (a.ne(a) & b.ne(b)), first < second, (a < b) | b.ne(b))

        with function.loop(0, length) as position:
            memory.store(position, slot(position))
        # The first half of the turns builds the heap; each later one moves its top behind it.
        with function.loop(0, (length >> 1) + length - 1) as turn:
            building = turn < (length >> 1)
            end = select(building, length, length - 1 - (turn - (length >> 1)))
            hole = Variable(select(building, (length >> 1) - 1 - turn, 0))
            sinking = memory.load(I64, slot(select(building, hole.get(), end)))
            with function.when(~building):
                memory.store(memory.load(I64, slot(function.index(0))), slot(end))
            with function.forever() as leave_if:
                left = hole.get() * 2 + 1
                leave_if(left >= end)
                right = select(left + 1 < end, left + 1, left)
                child = select(precedes(memory.load(I64, slot(left)), memory.load(I64, slot(right))), right, left)
                rising = memory.load(I64, slot(child))
                leave_if(precedes(rising, sinking))
                memory.store(rising, slot(hole.get()))
                hole.set(child)
            memory.store(sinking, slot(hole.get()))
