"""Contractions of bytes and of bfloat16 in matrix registers. They read the same panels as those in vectors do."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from plait.backends.cpu.kernels.blocking import MOST_SUM_BYTES, Blocking
from plait.backends.cpu.kernels.contraction import Contraction, first_operand
from plait.backends.cpu.kernels.kernel import Kernel, Range
from plait.ir import sizes
from plait.ir.sizes import Size, ceil_divide
from plait.kernel import amx, memory
from plait.kernel.amx import ROW_BYTES, SIDE
from plait.kernel.function import Function, Module
from plait.kernel.memory import CACHE_LINE
from plait.kernel.target import Target
from plait.kernel.values import BOOL, I32, I64, PTR, Value
from plait.lowering.contraction import Dot, dimensions
from plait.lowering.scalars import Program

# Two by two registers of sums leave two for each operand.
_ROWS, _LEFT, _RIGHT = 2 * SIDE, 4, 6
# A step is one register's worth of the depth. The rows of so many stay in the first-level cache.
_MOST_STEPS = 12
_STEP_BYTES = _ROWS * ROW_BYTES
# So few rows are as quick in vectors.
_FEW_ROWS = 4
# The table of row pointers lives on the stack.
_MOST_TAPS = 64
# Each of the first few tiles of a block fetches one share of the next group of panels.
_SHARES = 4


def suits_amx(program: Program, target: Target) -> bool:
    """Whether a contraction is of bytes or bfloat16, which lie in runs that fill the rows of a register."""
    assert program.anchor is not None
    if not {Dot.INT8: target.has_amx, Dot.BFLOAT16: target.has_bfloat16_amx}.get(program.anchor.attrs["dot"]):
        return False
    _, depth = first_operand(program)
    is_fixed = isinstance(count := depth.nest.count, int) and count > 0
    fills = depth.strides[-1:] == (1,) and depth.runs[-1] % SIDE == 0 and sizes.at_most(depth.tap_count, _MOST_TAPS)
    return is_fixed and bool(fills) and not sizes.at_most(dimensions(program.anchor).rows, _FEW_ROWS)


class AmxContraction(Contraction):
    """A register loads only evenly spaced rows, so those of a tile are first copied, a few steps at a time.

    Each copy serves a whole group of panels, whose sums wait on the stack.
    """

    def __init__(self, kernel: Kernel, program: Program) -> None:
        super().__init__(kernel, program)
        self._tile, self._skips = self._tile._replace(rows=_ROWS), False
        self._sum_bytes = _ROWS * self._tile.columns * self._size
        self._step_bytes = SIDE * self._tile.columns * self._size
        self._steps = int(self._depth.nest.count) // SIDE
        cache = kernel.target.level2
        most = min(max(cache // 4 // (self._steps * self._step_bytes), 1), MOST_SUM_BYTES // self._sum_bytes)
        groups = sizes.maximum(ceil_divide(self._panels, most), kernel.threads)
        self._most_panels, each = most, sizes.maximum(ceil_divide(self._panels, groups), 1)
        self._blocking = Blocking(
            self._depth, self._tile, self._size, self._panels, self._rows, cache, panels_each=each
        )

    def _write_block(self, batch: Sequence[Size], tiles: Range, group: Size, *, fetches: bool) -> None:
        kernel, arithmetic, function = self._kernel, self._arithmetic, self._kernel.function
        sums, copy = function.stack(self._most_panels * self._sum_bytes), function.stack(_MOST_STEPS * _STEP_BYTES)
        table, at = self._table(), self._member(batch)
        first, last = kernel.chunk(group, self._blocking.panels_each, self._panels)
        parts = -(-self._steps // _MOST_STEPS)
        with amx.in_use(function), arithmetic.loop(0, arithmetic.opaque(tiles[1] - tiles[0])) as number:
            rows = kernel.chunk(tiles[0] + number, _ROWS, self._rows)
            self._point_to_rows(table, self._depth, at, rows, 0)
            with arithmetic.loop(0, parts) as part:
                steps = kernel.chunk(part, -(-self._steps // parts), self._steps)
                self._copy_rows(table, copy, rows, steps)
                with arithmetic.loop(first, last) as panel:
                    here = arithmetic.address(sums, panel - first, self._sum_bytes)
                    start = arithmetic.address(self._panel(batch, panel, 0), steps[0], self._step_bytes)
                    self._multiply_copy(copy, start, here, rows, steps, number)
                    with function.when(arithmetic.value(part).eq(parts - 1)):
                        self._finish(here, at, rows, panel)

    def _copy_rows(self, table: Value, copy: Value, rows: Range, steps: Range) -> None:
        """Rows beyond the last keep what they held. Their sums are never read."""
        arithmetic, depth = self._arithmetic, self._depth
        with arithmetic.loop(*steps) as step, arithmetic.loop(0, rows[1] - rows[0]) as row:
            tap, offset = depth.locate(arithmetic, step, SIDE)
            start = memory.load(PTR, arithmetic.address(table, tap * _ROWS + row, 8))
            words = memory.load(I32.times(SIDE), arithmetic.address(start, offset, self._size))
            memory.store(words, arithmetic.address(copy, (step - steps[0]) * _ROWS + row, ROW_BYTES))

    def _multiply_copy(self, copy: Value, panel: Value, sums: Value, rows: Range, steps: Range, number: Size) -> None:
        arithmetic, function, count = self._arithmetic, self._kernel.function, steps[1] - steps[0]
        share = _SHARES * self._blocking.panels_each * self._steps + self._kernel.least(number, _SHARES - 1) * count
        ahead = arithmetic.address(panel, share, self._step_bytes // _SHARES)
        registers = arithmetic.value(ceil_divide(rows[1] - rows[0], SIDE))
        for height in (1, 2):
            with function.when(registers.eq(height)):
                name = MatrixMicrokernel(height, self._tile.vectors, self._dot).name(function.module)
                function.run(name, copy, panel, sums, ahead, arithmetic.value(steps[0]) > 0, arithmetic.value(count))


class MatrixMicrokernel(NamedTuple):
    """Adds up some steps of copied rows by one panel. Its height and width count registers."""

    height: int
    width: int
    dot: Dot

    def name(self, module: Module) -> str:
        def define() -> str:
            with module.function("matrices", [PTR, PTR, PTR, PTR, BOOL, I64]) as function:
                for first in range(0, self.width, 2):
                    self._write(function, range(first, min(first + 2, self.width)))
            return function.name

        return module.once(self, define)

    def _write(self, function: Function, columns: range) -> None:
        copy, panel, sums, ahead, resume, steps = function.parameters
        stride, share = self.width * ROW_BYTES, amx.BYTES // _SHARES
        accumulate = amx.add_byte_products if self.dot is Dot.INT8 else amx.add_bfloat16_products
        totals = {(row, column): 2 * row + column % 2 for row, column in product(range(self.height), columns)}
        places = {total: sums.offset(row * SIDE * stride + c * ROW_BYTES) for (row, c), total in totals.items()}
        with amx.summing(places, stride, resume), function.loop(0, steps) as step:
            for (row, column), total in totals.items():
                left, right = _LEFT + row, _RIGHT + column % 2
                if column == columns[0]:
                    amx.load(left, copy.offset(step, _STEP_BYTES).offset(row * amx.BYTES), ROW_BYTES)
                if row == 0:
                    amx.load(right, panel.offset(step, SIDE * stride).offset(column * ROW_BYTES), stride)
                    for line in range(column * share, (column + 1) * share, CACHE_LINE):
                        memory.prefetch(ahead.offset(step, self.width * share).offset(line))
                accumulate(function, left, right, total)
