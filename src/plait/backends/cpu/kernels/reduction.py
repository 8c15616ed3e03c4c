"""Kernels anchored on reductions.

Vectors run either along the reduced axes, a row at a time, or across them, for several results at once.
Softmax and the norms are of the first kind, with several passes over each row. Pooling and depthwise
convolution are of the second.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple, TypeAlias

from plait import ops
from plait.backends.cpu import tuning
from plait.backends.cpu.kernels.grid import Grid, cycles_per_vector, is_costly, vector_cost, vector_width
from plait.backends.cpu.kernels.interleaving import interleaved
from plait.backends.cpu.kernels.kernel import Kernel, Range, Vector
from plait.backends.cpu.softmax_exp import SOFTMAX_EXP
from plait.ir import dtypes, sizes
from plait.ir.sizes import Size, Symbol, typical
from plait.kernel import memory
from plait.kernel.function import Variable
from plait.kernel.memory import CACHE_LINE
from plait.kernel.values import F32, F64, Value, fold_each, fold_lanes, multiply_add, select
from plait.lowering.evaluation import Operands, Point
from plait.lowering.indexing import extent, loops_of, stride
from plait.lowering.nests import Nest
from plait.lowering.scalar_code import CODE, register_type, rounded
from plait.lowering.scalars import Apply, Load, Program, Reduction, Scalar
from plait.ops.axes import touched

# Float32 sums move to a float64 total after this many terms, so their error does not grow with their length.
_TERMS_PER_BLOCK = 256
# The widest window of common models is unrolled.
_LONGEST_UNROLLED = 11
# By level of cache, what the next one delivers in the time that it takes to answer. Processors look less far.
_BYTES_AHEAD = {2: 8192, 1: 1024}
# AMD's do fill the second level in time, and are only slowed by being asked to.
_BYTES_AHEAD_ON_ZEN = {1: 1024}

_Points: TypeAlias = Callable[[dict[Symbol, Size], Vector], Point]


class _Terms(NamedTuple):
    """One vector of them, and which running value it joins."""

    chain: int
    at: dict[Symbol, Size]
    vector: Vector


class _Totals:
    """Several running values of one reduction."""

    def __init__(self, kernel: Kernel, reduction: Reduction, count: int, width: int, *, long: bool) -> None:
        self._kernel, self._reduction, self.combine = kernel, reduction, CODE[reduction.op.combine]
        type = register_type(reduction.dtype).times(width)
        self._identity = kernel.function.constant(type, reduction.op.identity(reduction.dtype))
        self._running = [Variable(self._identity) for _ in range(count)]
        blocked = long and reduction.op is ops.sum and type == F32.times(width)
        self._carried = [Variable(self._identity.to(F64)) for _ in range(count if blocked else 0)]

    @contextmanager
    def blocks(self, length: Size, step: int = 1) -> Iterator[Range]:
        """Loops over the ranges of an axis within which a sum may stay in float32."""
        if not self._carried:
            yield 0, length
            return
        block = _TERMS_PER_BLOCK * step
        with self._kernel.arithmetic.loop(0, sizes.ceil_divide(length, block)) as number:
            yield self._kernel.chunk(number, block, length)
            for running, carried in zip(self._running, self._carried, strict=True):
                carried.set(carried.get() + running.get().to(F64))
                running.set(self._identity)

    def add(self, which: int, point: Point, mask: Value | None = None) -> None:
        running, term = self._running[which], self._reduction.term
        is_product = isinstance(term, Apply) and term.op is ops.multiply and term not in point.values
        if is_product and self._reduction.op is ops.sum and dtypes.working(term.dtype) == term.dtype:
            a, b = map(point.value, term.parts)
            new = multiply_add(a, b, running.get())
        else:
            # In this order, an extreme tests the term for NaN, which keeps the test off the running chain.
            new = self.combine(point.value(term), running.get())
        running.set(new if mask is None else select(mask, new, running.get()))

    def values(self) -> list[Value]:
        return [total.get().to(self._identity.type) for total in self._carried or self._running]

    def joined(self) -> Value:
        a, b, c, d = self.values()
        return self.combine(self.combine(a, b), self.combine(c, d))


class Reductions:
    def __init__(self, kernel: Kernel, program: Program) -> None:
        assert program.anchor is not None
        self._kernel, self._program = kernel, program
        self._operands = Operands(program, kernel.arithmetic, kernel.buffers)
        self._result, self._offset = program.result()
        self._reductions = [scalar for scalar in program.walk([self._result]) if isinstance(scalar, Reduction)]
        self._cycles = cycles_per_vector(program, self._result)
        expressions = [self._offset, *program.expressions(self._result)]
        reduced = loops_of(program.space[axis] for axis in touched(program.anchor.attrs["axes"]))
        self._kept = Nest(
            [loop for loop in loops_of(program.space) if loop not in reduced], expressions, kernel.target.lanes
        )
        self._fills_rows = not sizes.symbols_in([self._offset]).isdisjoint(reduced)
        self._makes_passes = self._fills_rows or len(self._reductions) > 1
        self._reduced = Nest(reduced, expressions, kernel.target.lanes if self._makes_passes else 0)

    def write(self) -> None:
        if self._makes_passes:
            return self._write_along(self._reduced.loops[-1])
        lanes, terms = self._kernel.target.lanes, max(typical(self._reduced.count), 1)
        offsets = list(self._offsets().values())

        def cost(loop: Symbol) -> float:
            storing = vector_cost(loop, [self._kept.restated(self._offset)], 0, lanes) / terms
            return vector_cost(loop, offsets, self._cycles, lanes) + storing

        best = min([*reversed(self._kept.loops), *reversed(self._reduced.loops)], key=cost)
        if best in self._reduced.loops:
            return self._write_along(best)
        return self._write_across(Grid(self._kept, vector_width(best, lanes), best))

    def _offsets(self) -> dict[Load, Size]:
        """Where the terms' loads read, by the loops of the two nests."""
        loads = [scalar for scalar in self._program.walk(self._reductions) if isinstance(scalar, Load)]
        return {load: self._reduced.restated(self._kept.restated(load.offset)) for load in loads}

    def _store(self, point: Point) -> None:
        point.store(point.value(self._result), self._kernel.buffers[-1], self._offset, self._result.dtype)

    def _write_across(self, grid: Grid) -> None:
        kernel, (reduction,), reduced = self._kernel, self._reductions, self._reduced
        *outer, inner = reduced.extents
        slides = sizes.at_most(inner, _LONGEST_UNROLLED)
        rows, vectors = (
            (tuning.WINDOWS_AT_ONCE, 1) if slides and not sizes.at_most(extent(grid.row), 3) else (1, tuning.CHAINS)
        )
        with grid.patches(kernel, self._cycles // 3, terms=reduced.count, rows=rows, vectors=vectors) as patch:
            for block in kernel.blocks(patch.rows, extent(grid.row), rows):
                for group in kernel.vectors(patch.vectors, extent(grid.column), grid.width, vectors):
                    places = [(grid.at(patch, row, v.position), v.lanes) for row in block for v in group]
                    long = not sizes.at_most(reduced.count, _TERMS_PER_BLOCK)
                    totals = _Totals(kernel, reduction, len(places), grid.width, long=long)
                    with kernel.arithmetic.loops(outer) as positions, totals.blocks(inner) as (start, stop):
                        for step in kernel.arithmetic.steps(stop - start, _LONGEST_UNROLLED):
                            term = reduced.at([*positions, start + step])
                            for which, (at, lanes) in enumerate(places):
                                totals.add(which, Point(self._operands, at | term, lanes))
                    for (at, lanes), total in zip(places, totals.values(), strict=True):
                        self._store(Point(self._operands, at, lanes, {reduction: rounded(total, reduction.dtype)}))

    def _write_along(self, along: Symbol) -> None:
        kernel, grid = self._kernel, Grid(self._kept, 1, None)
        width = vector_width(along, kernel.target.lanes)
        is_sum = not self._makes_passes and self._reductions[0].op is ops.sum
        if is_sum and width > 1 and typical(self._kept.extents[-1]) >= 4 * width:
            return self._write_gemv(Grid(self._kept, width, self._kept.loops[-1]), along)
        with (
            grid.patches(kernel, self._cycles, terms=self._reduced.count) as patch,
            kernel.arithmetic.loop(*patch.rows) as row,
        ):
            return self._write_row(grid.at(patch, row, 0), along)

    def _write_gemv(self, grid: Grid, along: Symbol) -> None:
        """A vector of neighbouring results at a time, whose lanes are folded together and share one epilogue."""
        kernel, arithmetic, (reduction,), width = self._kernel, self._kernel.arithmetic, self._reductions, grid.width
        type = register_type(reduction.dtype).times(width)
        nbytes = width * type.bits // 8
        square = kernel.function.stack(width * nbytes)
        ahead = _BYTES_AHEAD_ON_ZEN if kernel.target.cpu.startswith("znver") else _BYTES_AHEAD
        streams = [
            load
            for load, offset in self._offsets().items()
            if stride(offset, along) == 1 and stride(offset, grid.column) != 0
        ]
        with (
            grid.patches(kernel, self._cycles // 3, terms=self._reduced.count) as patch,
            arithmetic.loop(*patch.rows) as row,
            arithmetic.loop(*patch.vectors) as number,
        ):
            with arithmetic.loop(*kernel.chunk(number, width, extent(grid.column))) as column:
                at, totals = grid.at(patch, row, column), self._totals(reduction, width)
                for which, term, vector in chain.from_iterable(self._turns(along, totals)):
                    point = Point(self._operands, at | term, vector.lanes)
                    for load in streams:
                        if which * width * load.dtype.itemsize % CACHE_LINE == 0:
                            for level, distance in ahead.items():
                                point.prefetch(load, distance, level)
                    totals.add(which, point, vector.lanes.mask)
                memory.store(totals.joined(), arithmetic.address(square, column - number * width, nbytes))
            total = fold_each([memory.load(type, square.offset(i, nbytes)) for i in range(width)], totals.combine)
            vector = kernel.vector(number, width, extent(grid.column))
            at = grid.at(patch, row, vector.position) | self._reduced.at_step(0)
            self._store(Point(self._operands, at, vector.lanes, {reduction: rounded(total, reduction.dtype)}))

    def _totals(self, reduction: Reduction, width: int) -> _Totals:
        long = not sizes.at_most(self._reduced.count, _TERMS_PER_BLOCK * width)
        return _Totals(self._kernel, reduction, tuning.CHAINS, width, long=long)

    def _turns(self, along: Symbol, totals: _Totals) -> Iterator[list[_Terms]]:
        """Writes the reduced loops. Each item is the body of an innermost one."""
        kernel, arithmetic, loops = self._kernel, self._kernel.arithmetic, self._reduced.loops
        width = vector_width(along, kernel.target.lanes)
        count = sizes.ceil_divide(extent(along), width)
        others = [loop for loop in loops if loop is not along]
        short = [loop for loop in others if isinstance(length := extent(loop), int) and length <= tuning.CHAINS][-1:]
        rolled, short_extents = [loop for loop in others if loop not in short], list(map(extent, short))

        def iteration(places: list[list[Size]], vectors: list[Vector]) -> Iterator[_Terms]:
            steps = ([*at, *step] for at in places for step in arithmetic.nested_steps(short_extents, tuning.CHAINS))
            for which, (step, vector) in enumerate((step, vector) for step in steps for vector in vectors):
                where = dict(zip([*rolled, *short, along], [*step, vector.position], strict=True))
                yield _Terms(which % tuning.CHAINS, self._reduced.at([where[loop] for loop in loops]), vector)

        if rolled and isinstance(count, int) and count <= tuning.CHAINS:
            *outer, inner = map(extent, rolled)
            vectors = [kernel.vector(i, width, extent(along)) for i in range(count)]
            unroll = 2 if sizes.at_most(2 * count * sizes.product(short_extents), tuning.CHAINS) else 1
            with arithmetic.loops(outer) as positions, totals.blocks(inner) as span:
                for steps in kernel.blocks(span, inner, unroll):
                    yield list(iteration([[*positions, step] for step in steps], vectors))
            return
        with arithmetic.loops(list(map(extent, rolled))) as positions, totals.blocks(count, tuning.CHAINS) as span:
            for group in kernel.vectors(span, extent(along), width, tuning.CHAINS):
                yield list(iteration([positions], group))

    def write_row(self, row: Size) -> Value | None:
        """Only one of the rows, counted flat. If its last pass would only scale it, the factor is returned instead."""
        at = self._kept.at(self._kernel.arithmetic.unflatten(row, self._kept.extents))
        if (factor := self._last_factor()) is None:
            self._write_row(at, self._reduced.loops[-1])
            return None
        given, _ = self._reduce_row(at, self._reduced.loops[-1])
        return Point(self._operands, at, None, given).value(factor)

    def _last_factor(self) -> Scalar | None:
        """What the powers of a softmax are multiplied by. Being at most 1, they can go through a product without it."""
        result, (parked, _) = self._result, self._worth_parking()
        if not (isinstance(result, Apply) and result.op is ops.multiply and result.operands[0] is parked):
            return None
        powers, factor = result.operands
        varies = any(x.expressions for x in self._program.walk([factor], into_reductions=False))
        return factor if isinstance(powers, Apply) and powers.op is SOFTMAX_EXP and not varies else None

    def _reduce_row(self, at: dict[Symbol, Size], along: Symbol) -> tuple[dict[Scalar, Value], _Points]:
        """Writes a pass for each reduction. Returns their values, and what makes the points of a later pass."""
        kernel, width = self._kernel, vector_width(along, self._kernel.target.lanes)
        parked, parked_by = self._worth_parking()
        given: dict[Scalar, Value] = {}

        def point(term: dict[Symbol, Size], vector: Vector) -> Point:
            result = Point(self._operands, at | term, vector.lanes, given)
            if parked and parked_by in given:
                result.values[parked] = result.load(kernel.buffers[-1], self._offset, parked.dtype, constant=False)
            return result

        for reduction in self._reductions:
            totals = self._totals(reduction, width)
            for iteration in self._turns(along, totals):
                points = interleaved([point(terms.at, terms.vector) for terms in iteration], reduction.term)
                for terms, here in zip(iteration, points, strict=True):
                    if parked and reduction is parked_by:
                        here.store(here.value(parked), kernel.buffers[-1], self._offset, parked.dtype)
                    totals.add(terms.chain, here, terms.vector.lanes.mask)
            given[reduction] = rounded(fold_lanes(totals.joined(), totals.combine), reduction.dtype)
        return given, point

    def _write_row(self, at: dict[Symbol, Size], along: Symbol) -> None:
        kernel, width = self._kernel, vector_width(along, self._kernel.target.lanes)
        given, point = self._reduce_row(at, along)
        if not self._fills_rows:
            self._store(Point(self._operands, at | self._reduced.at_step(0), None, given))
            return
        # A kernel that makes several passes runs along its last loop.
        with kernel.arithmetic.loops(self._reduced.extents[:-1]) as positions:
            for (vector,) in kernel.vectors((0, sizes.ceil_divide(extent(along), width)), extent(along), width):
                self._store(point(self._reduced.at([*positions, vector.position]), vector))

    def _worth_parking(self) -> tuple[Scalar, Reduction] | tuple[None, None]:
        """A costly value that both a reduction and the result need, such as the powers of a softmax.

        The reduction's pass leaves it in the result's row, where later passes find it.
        """
        walk = self._program.walk
        needed = set(walk([self._result], into_reductions=False)) if self._fills_rows else set()
        for reduction in self._reductions:
            for scalar in reversed(list(walk([reduction.term], into_reductions=False))):
                if (
                    scalar in needed
                    and scalar.dtype == self._result.dtype
                    and any(map(is_costly, walk([scalar], into_reductions=False)))
                ):
                    return scalar, reduction
        return None, None
