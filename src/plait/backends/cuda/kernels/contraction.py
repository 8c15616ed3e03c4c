"""Matrix products and convolutions, in tiles that pass through shared memory.

The first operand is read through its views, so a convolution's windows are never stored.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product

from plait.backends.cuda.kernels.kernel import Kernel
from plait.ir.sizes import Size, Symbol, at_most, ceil_divide
from plait.kernel import memory
from plait.kernel.blocks import THREADS
from plait.kernel.values import Value, minimum, multiply_add, select
from plait.lowering.evaluation import Point
from plait.lowering.indexing import any_index, flatten, loops_of
from plait.lowering.nests import Nest
from plait.lowering.scalar_code import register_type
from plait.lowering.scalars import Program

# The threads of a block form a square, and each holds a square of sums. A turn takes one square's side of the depth.
_SIDE, _EACH = 16, 4
_TILE = _SIDE * _EACH
# One more than a row, so that the threads that fill a column write to different banks.
_PITCH = _TILE + 1
# One running total of floats would lose its later terms, so a greater depth is added up in stretches of this length.
_STRETCH = 4096

#: For each place in a thread's square, what `Block.private` gave.
_Squares = dict[tuple[int, ...], Value]


def write(kernel: Kernel, program: Program) -> None:
    _Contraction(kernel, program).write()


class _Contraction:
    def __init__(self, kernel: Kernel, program: Program) -> None:
        anchor = program.anchor
        assert anchor is not None and _SIDE * _SIDE == THREADS
        self._kernel, self._arithmetic, self._operands = kernel, kernel.arithmetic, kernel.operands(program)
        (a, b), batch = anchor.operands, anchor.attrs["batch"]
        *free, self._column = program.space
        depth = any_index(a.type.shape[len(free) :])
        self._a, self._product = program.at(a, (*free, *depth)), program.at(anchor.result, program.space)
        self._b, self._b_shape = program.body.inputs.index(b), b.type.shape[:batch]
        self._result, self._offset = program.result()
        self._batch, self._batch_shape, self._columns = free[:batch], a.type.shape[:batch], anchor.attrs["columns"]
        self._rows_read = Nest(loops_of(free[batch:]), self._a.expressions)
        self._rows_written = Nest(loops_of(free[batch:]), [self._offset, *program.expressions(self._result)])
        self._depth = Nest(loops_of(depth), self._a.expressions)
        self._type, self._size = register_type(self._a.dtype), self._a.dtype.itemsize
        #: Two tiles of operands, each by depth; and at the end, one of sums.
        self._shared = kernel.block.shared(_TILE * _PITCH * self._size)
        self._is_deep = self._type.kind == "f" and not at_most(self._depth.count, _STRETCH)
        #: Each thread's sums over the stretch at hand, and over the whole depth.
        self._sums = self._squares()
        self._totals = self._squares() if self._is_deep else self._sums

    def _squares(self) -> _Squares:
        return {place: self._kernel.block.private(self._type) for place in product(range(_EACH), repeat=2)}

    def write(self) -> None:
        kernel = self._kernel
        tiles = [ceil_divide(self._rows_read.count, _TILE), ceil_divide(self._columns, _TILE)]
        with kernel.blocks([*self._batch_shape, *tiles]) as (*batch, down, across):
            at = {loop: i for loop, i in zip(self._batch, batch, strict=True) if isinstance(loop, Symbol)}
            member = flatten([0 if n == 1 else i for i, n in zip(batch, self._b_shape, strict=True)], self._b_shape)
            with self._turns() as start:
                with kernel.phase() as thread:
                    self._fetch_rows(thread, at, down * _TILE, start)
                    self._fetch_columns(thread, member, across * _TILE, start)
                with kernel.phase() as thread:
                    self._multiply(thread)
            # Through shared memory the epilogue is written once, and neighbouring threads store neighbours.
            with kernel.phase() as thread:
                for (i, j), private in self._totals.items():
                    total = memory.load(self._type, self._own(private, thread))
                    memory.store(total, self._cell(thread // _SIDE + i * _SIDE, thread % _SIDE + j * _SIDE))
            with kernel.phase() as thread:
                self._finish(thread, at, down * _TILE, across * _TILE)

    @contextmanager
    def _turns(self) -> Iterator[Size]:
        """Loops over the depth, and leaves in the totals what its turns have added to the sums."""
        arithmetic, count = self._arithmetic, self._depth.count
        self._clear(self._totals)
        if not self._is_deep:
            with arithmetic.loop(0, count, _SIDE) as start:
                yield start
            return
        with arithmetic.loop(0, count, _STRETCH) as first:
            self._clear(self._sums)
            end = arithmetic.name(minimum(arithmetic.value(first + _STRETCH), arithmetic.value(count)))
            with arithmetic.loop(first, end, _SIDE) as start:
                yield start
            with self._kernel.phase() as thread:
                for place, private in self._totals.items():
                    total, part = self._own(private, thread), self._own(self._sums[place], thread)
                    memory.store(memory.load(self._type, total) + memory.load(self._type, part), total)

    def _clear(self, squares: _Squares) -> None:
        with self._kernel.phase() as thread:
            for private in squares.values():
                memory.store(self._kernel.function.constant(self._type, 0), self._own(private, thread))

    def _cell(self, row: Size, column: Size) -> Value:
        return self._arithmetic.address(self._shared, row * _PITCH + column, self._size)

    def _own(self, private: Value, thread: Size) -> Value:
        return self._kernel.block.own(private, self._arithmetic.value(thread))

    def _fetch_rows(self, thread: Size, at: dict[Symbol, Size], first_row: Size, start: Size) -> None:
        """Beyond the depth there are zeros. Beyond the last row, it repeats."""
        kernel, step, count = self._kernel, thread % _SIDE, self._depth.count
        at = at | kernel.at(self._depth, kernel.within(start + step, count))
        for row in (thread // _SIDE + i * _SIDE for i in range(_EACH)):
            place = kernel.at(self._rows_read, kernel.within(first_row + row, self._rows_read.count))
            element = Point(self._operands, at | place).value(self._a)
            memory.store(select(kernel.is_below((start + step, count)), element, 0), self._cell(step, row))

    def _fetch_columns(self, thread: Size, member: Size, first_column: Size, start: Size) -> None:
        kernel, column, count = self._kernel, thread % _TILE, self._depth.count
        for step in (thread // _TILE + i * (THREADS // _TILE) for i in range(_EACH)):
            row = member * count + kernel.within(start + step, count)
            offset = row * self._columns + kernel.within(first_column + column, self._columns)
            element = memory.load(self._type, self._arithmetic.address(kernel[self._b], offset, self._size))
            memory.store(select(kernel.is_below((start + step, count)), element, 0), self._cell(_SIDE + step, column))

    def _multiply(self, thread: Size) -> None:
        for step in self._arithmetic.steps(_SIDE, _SIDE if self._kernel.function.target.is_gpu else 0):
            a, b = (
                [memory.load(self._type, self._cell(row, first + i * _SIDE)) for i in range(_EACH)]
                for row, first in ((step, thread // _SIDE), (_SIDE + step, thread % _SIDE))
            )
            for (i, j), private in self._sums.items():
                place = self._own(private, thread)
                memory.store(multiply_add(a[i], b[j], memory.load(self._type, place)), place)

    def _finish(self, thread: Size, at: dict[Symbol, Size], first_row: Size, first_column: Size) -> None:
        kernel, arithmetic, rows = self._kernel, self._arithmetic, self._rows_written
        column = first_column + thread % _TILE
        with (
            arithmetic.loop(arithmetic.opaque(thread // _TILE), _TILE, THREADS // _TILE) as row,
            kernel.below((first_row + row, rows.count), (column, self._columns)),
        ):
            at = at | kernel.at(rows, arithmetic.opaque(first_row + row, rows.count))
            at |= dict.fromkeys(loops_of([self._column]), arithmetic.opaque(column, self._columns))
            total = memory.load(self._type, self._cell(row, thread % _TILE))
            point = Point(self._operands, at, None, {self._product: total})
            point.store(point.value(self._result), kernel[-1], self._offset, self._result.dtype)
