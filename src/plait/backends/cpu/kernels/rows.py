"""Reductions whose vectors run along the reduced axes: softmax and the norms, in several passes a row, and GEMV."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple, TypeAlias

from plait import ops
from plait.backends.cpu import tuning
from plait.backends.cpu.exponentials import SOFTMAX_EXP
from plait.backends.cpu.kernels.grid import Grid, is_costly, vector_width
from plait.backends.cpu.kernels.interleaving import interleaved
from plait.backends.cpu.kernels.kernel import Vector
from plait.backends.cpu.kernels.reduction import TERMS_PER_BLOCK, Reducing, Totals
from plait.ir import sizes
from plait.ir.sizes import Size, Symbol, typical
from plait.kernel import memory
from plait.kernel.memory import CACHE_LINE
from plait.kernel.values import Value, fold_each, fold_lanes
from plait.lowering.evaluation import Point
from plait.lowering.indexing import extent, stride
from plait.lowering.scalar_code import register_type, rounded
from plait.lowering.scalars import Apply, Reduction, Scalar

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


class Rows(Reducing):
    def write(self) -> None:
        along, _ = self.vector_loop()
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
                for which, term, vector in chain.from_iterable(self._iterations(along, totals)):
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

    def _totals(self, reduction: Reduction, width: int) -> Totals:
        long = not sizes.at_most(self._reduced.count, TERMS_PER_BLOCK * width)
        return Totals(self._kernel, reduction, tuning.CHAINS, width, long=long)

    def _iterations(self, along: Symbol, totals: Totals) -> Iterator[list[_Terms]]:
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
            for iteration in self._iterations(along, totals):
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
