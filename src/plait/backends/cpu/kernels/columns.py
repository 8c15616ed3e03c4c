"""Reductions whose vectors run across the reduced axes: pooling, depthwise convolution, and sums down a matrix."""

from collections.abc import Iterator, Sequence
from itertools import product

from plait import ops
from plait.backends.cpu import tuning
from plait.backends.cpu.kernels.grid import Grid, Patch, vector_width
from plait.backends.cpu.kernels.interleaving import interleaved
from plait.backends.cpu.kernels.kernel import Vector
from plait.backends.cpu.kernels.reduction import TERMS_PER_BLOCK, Reducing, Totals
from plait.ir import sizes
from plait.ir.sizes import Size, Symbol, typical
from plait.kernel import memory
from plait.kernel.memory import CACHE_LINE
from plait.kernel.values import F32, F64, Value
from plait.lowering.evaluation import Lanes, Point
from plait.lowering.indexing import extent, stride
from plait.lowering.scalar_code import register_type, rounded
from plait.lowering.scalars import Load, Scalar
from plait.ops.windows import UNFOLD

# The widest window of common models is unrolled. A wider one is taken in pieces.
_NARROW_WINDOW, _LONGEST_UNROLLED, _TAPS_AT_ONCE = 4, 11, 8
# Rows further apart than this are streamed in strips, whose totals wait on the stack.
_NEAR_BYTES, _STRIP_VECTORS = 256, 256
# The epilogue has registers for this many elementary functions at once.
_MOST_INTERLEAVED = 4


def _is_far_down(load: Load, offset: Size, column: Symbol, inner: Symbol) -> bool:
    step = stride(offset, inner)
    return stride(offset, column) == 1 and step is not None and typical(step) * load.dtype.itemsize > _NEAR_BYTES


class Columns(Reducing):
    def write(self) -> None:
        column, _ = self.vector_loop()
        grid, inner = Grid(self._kept, vector_width(column, self._kernel.target.lanes), column), self._reduced.loops[-1]
        if UNFOLD in self._program.operators or sizes.at_most(extent(inner), _LONGEST_UNROLLED):
            if not sizes.at_most(extent(grid.row), 3):
                vectors = self._vectors_a_window(grid)
                return self._write_tiles(grid, tuning.WINDOWS_AT_ONCE // vectors, vectors)
        elif any(_is_far_down(load, offset, column, inner) for load, offset in self._offsets().items()):
            return self._write_strips(grid)
        return self._write_tiles(grid, 1, tuning.CHAINS)

    def _vectors_a_window(self, grid: Grid) -> int:
        """A narrow window shares few loads with its neighbours, and gains more from reading whole cache lines."""
        is_narrow = sizes.at_most(self._reduced.extents[-1], _NARROW_WINDOW)
        is_half_a_line = self._kernel.target.vector_bytes < CACHE_LINE
        return 2 if is_narrow and is_half_a_line and not sizes.at_most(extent(grid.column), grid.width) else 1

    def _write_tiles(self, grid: Grid, rows: int, vectors: int) -> None:
        """The totals of a tile of results stay in registers."""
        kernel, terms = self._kernel, self._reduced.count
        with grid.patches(kernel, self._cycles // 3, terms=terms, rows=rows, vectors=vectors) as patch:
            for block in kernel.blocks(patch.rows, extent(grid.row), rows):
                for group in kernel.vectors(patch.vectors, extent(grid.column), grid.width, vectors):
                    self._write_tile(grid, patch, block, group)

    def _write_tile(self, grid: Grid, patch: Patch, rows: Sequence[Size], vectors: Sequence[Vector]) -> None:
        kernel, (reduction,), reduced = self._kernel, self._reductions, self._reduced
        *outer, inner = reduced.extents
        places = [(grid.at(patch, row, vector.position), vector.lanes) for vector in vectors for row in rows]
        long = not sizes.at_most(inner, TERMS_PER_BLOCK) or not sizes.at_most(reduced.count, 4 * TERMS_PER_BLOCK)
        totals = Totals(kernel, reduction, len(places), grid.width, long=long)
        if isinstance(inner, int) and 0 < inner <= _LONGEST_UNROLLED:
            at_once = inner
        else:
            at_once = _TAPS_AT_ONCE if len(rows) > 1 else 1
        with kernel.arithmetic.loops(outer) as positions, totals.blocks(inner) as span:
            for taps in kernel.blocks(span, inner, at_once):
                for first, tap in product(range(0, len(places), len(rows)), taps):
                    term = reduced.at([*positions, tap])
                    for which, (at, lanes) in enumerate(places[first : first + len(rows)], first):
                        totals.add(which, Point(self._operands, at | term, lanes))
        points = [
            Point(self._operands, at, lanes, {reduction: rounded(total, reduction.dtype)})
            for (at, lanes), total in zip(places, totals.values(), strict=True)
        ]
        for start in range(0, len(points), _MOST_INTERLEAVED):
            for point in interleaved(points[start : start + _MOST_INTERLEAVED], self._result):
                self._store(point)

    def _write_strips(self, grid: Grid) -> None:
        """A few rows at a time are streamed along a strip. Going down a narrow tile would miss the cache each step."""
        kernel, length = self._kernel, extent(grid.column)
        across = sizes.ceil_divide(length, grid.width)
        # Each thread gets a strip, even of a single row of results.
        fewest = sizes.ceil_divide(kernel.threads, max(typical(self._kept.count // length), 1))
        strips = sizes.ceil_divide(sizes.ceil_divide(across, _STRIP_VECTORS), fewest) * fewest
        cycles = self._kept.count * self._reduced.count * (self._cycles // 3) // kernel.target.lanes
        with grid.strips(kernel, cycles, sizes.ceil_divide(across, sizes.maximum(strips, 1))) as patch:
            self._write_strip(grid, patch)

    def _write_strip(self, grid: Grid, patch: Patch) -> None:
        kernel, (reduction,), reduced = self._kernel, self._reductions, self._reduced
        arithmetic, (*outer, inner), (row, _), (first, last) = kernel.arithmetic, reduced.extents, *patch[1:]
        type = register_type(reduction.dtype).times(grid.width)
        is_long = reduction.op is ops.sum and not sizes.at_most(reduced.count, TERMS_PER_BLOCK * tuning.ROWS_AT_ONCE)
        held = F64.times(grid.width) if is_long and type == F32.times(grid.width) else type
        size = max(held.bits // 8, 1)
        stack = kernel.function.stack(_STRIP_VECTORS * grid.width * size)

        def each_vector() -> Iterator[tuple[dict[Symbol, Size], Lanes, Value]]:
            """With the place of its total."""
            for ((position, lanes),) in kernel.vectors((first, last), extent(grid.column), grid.width):
                start = sizes.substitute(position, {lanes.symbol: 0}) - first * grid.width
                yield grid.at(patch, row, position), lanes, arithmetic.address(stack, start, size)

        for _, _, place in each_vector():
            memory.store(kernel.function.constant(held, reduction.op.identity(reduction.dtype)), place)
        with arithmetic.loops(outer) as positions:
            for steps in kernel.blocks((0, inner), inner, tuning.ROWS_AT_ONCE):
                terms = [reduced.at([*positions, step]) for step in steps]
                steady = [self._steady(grid, grid.at(patch, row, 0) | term) for term in terms]
                for at, lanes, place in each_vector():
                    totals = Totals(kernel, reduction, 1, grid.width)
                    for term, given in zip(terms, steady, strict=True):
                        totals.add(0, Point(self._operands, at | term, lanes, given))
                    memory.store(totals.combine(totals.values()[0].to(held), memory.load(held, place)), place)
        for at, lanes, place in each_vector():
            total = rounded(memory.load(held, place).to(type), reduction.dtype)
            self._store(Point(self._operands, at, lanes, {reduction: total}))

    def _steady(self, grid: Grid, at: dict[Symbol, Size]) -> dict[Scalar, Value]:
        """The terms' loads that are the same all along a strip."""
        point, varying = Point(self._operands, at), {grid.column, *self._program.lookups}
        loads = (scalar for scalar in self._program.walk(self._reductions) if isinstance(scalar, Load))
        return {
            load: point.value(load)
            for load in loads
            if sizes.symbols_in(map(self._kept.restated, load.expressions)).isdisjoint(varying)
        }
