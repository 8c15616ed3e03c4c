"""Reductions whose vectors run along the reduced axes: softmax and the norms, in several passes a row, and GEMV."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple, TypeAlias

from plait import ops
from plait.backends.cpu import tuning
from plait.backends.cpu.exponentials import SOFTMAX_EXP
from plait.backends.cpu.kernels.grid import Grid, is_costly, vector_width
from plait.backends.cpu.kernels.interleaving import interleaved
from plait.backends.cpu.kernels.kernel import Range, Vector
from plait.backends.cpu.kernels.reduction import TERMS_PER_BLOCK, Reducing, Totals
from plait.ir import sizes
from plait.ir.sizes import Size, Symbol, typical
from plait.kernel import memory
from plait.kernel.function import Variable
from plait.kernel.memory import CACHE_LINE
from plait.kernel.values import Value, fold_each, fold_lanes
from plait.lowering.evaluation import Point
from plait.lowering.indexing import extent, stride
from plait.lowering.scalar_code import register_type, rounded
from plait.lowering.scalars import Apply, Literal, Load, Program, Reduction, Scalar
from plait.ops import elementwise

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


class Softmax(NamedTuple):
    """The parts of a program that makes `exp(scores - max(scores)) * factor`, where that follows from their sum."""

    scores: Scalar
    factor: Scalar
    #: What it then puts in the place of NaN, as PyTorch's export of attention does.
    replacement: float | None

    @property
    def may_skip(self) -> bool:
        """Whether a score that is stored as minus infinity has no weight."""
        return isinstance(self.scores, Load) and self.replacement in (None, 0)


def softmax_in(program: Program) -> Softmax | None:
    """Being at most 1, the powers of a softmax can go through a product without their factor."""
    weight, replacement = program.result()[0], None
    match weight:
        case Apply(op=elementwise.WHERE, operands=(Apply(op=ops.not_equal, operands=tested), Literal() as fill, kept)):
            weight, replacement = kept if tested == (kept, kept) else weight, fill.number
    reductions = [scalar for scalar in program.walk([weight]) if isinstance(scalar, Reduction)]
    match weight, reductions:
        case Apply(op=ops.multiply, operands=(powers, factor)), [peak, Reduction(op=ops.sum) as total]:
            is_power = isinstance(powers, Apply) and powers.op is SOFTMAX_EXP and total.term is powers
            is_power = is_power and peak in powers.parts[0].parts
            varies = any(scalar.expressions for scalar in program.walk([factor], into_reductions=False))
            if is_power and not varies and (replacement is None or _is_inverse(factor, total)):
                return Softmax(peak.term, factor, replacement)
    return None


def _is_inverse(factor: Scalar, total: Scalar) -> bool:
    match factor:
        case Apply(op=ops.divide, operands=(Literal(number=1), divisor)):
            return divisor is total
    return False


class Rows(Reducing):
    _span: Range | None = None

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
        width, (start, length) = vector_width(along, kernel.target.lanes), self._part(along)
        count = sizes.ceil_divide(length, width)
        others = [loop for loop in loops if loop is not along]
        short = [loop for loop in others if isinstance(n := extent(loop), int) and n <= tuning.CHAINS][-1:]
        rolled, short_extents = [loop for loop in others if loop not in short], list(map(extent, short))

        def iteration(places: list[list[Size]], vectors: list[Vector]) -> Iterator[_Terms]:
            steps = ([*at, *step] for at in places for step in arithmetic.nested_steps(short_extents, tuning.CHAINS))
            for which, (step, vector) in enumerate((step, vector) for step in steps for vector in vectors):
                where = dict(zip([*rolled, *short, along], [*step, start + vector.position], strict=True))
                yield _Terms(which % tuning.CHAINS, self._reduced.at([where[loop] for loop in loops]), vector)

        if rolled and isinstance(count, int) and count <= tuning.CHAINS:
            *outer, inner = map(extent, rolled)
            vectors = [kernel.vector(i, width, length) for i in range(count)]
            unroll = 2 if sizes.at_most(2 * count * sizes.product(short_extents), tuning.CHAINS) else 1
            with arithmetic.loops(outer) as positions, totals.blocks(inner) as span:
                for steps in kernel.blocks(span, inner, unroll):
                    yield list(iteration([[*positions, step] for step in steps], vectors))
            return
        with arithmetic.loops(list(map(extent, rolled))) as positions, totals.blocks(count, tuning.CHAINS) as span:
            for group in kernel.vectors(span, length, width, tuning.CHAINS):
                yield list(iteration([positions], group))

    def write_row(self, row: Size, span: Range | None = None) -> Value | None:
        """Only one of the rows, counted flat. A softmax leaves its powers, and returns the factor that they lack.

        It may also be kept to a `span` of its last loop, if its scores are minus infinity elsewhere.
        """
        kernel, along, self._span = self._kernel, self._reduced.loops[-1], span
        at = self._kept.at(kernel.arithmetic.unflatten(row, self._kept.extents))
        if (softmax := softmax_in(self._program)) is None:
            self._write_row(at, along)
            return None
        given, point = self._reduce_row(at, along)
        factor = Variable(Point(self._operands, at, None, given).value(softmax.factor))
        if softmax.replacement is not None:
            # One NaN makes the whole row so, by its factor.
            with kernel.function.when(factor.get().ne(factor.get())):
                self._fill_row(along, point)
                factor.set(factor.get().like(1))
        return factor.get()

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
        given, point = self._reduce_row(at, along)
        if not self._fills_rows:
            self._store(Point(self._operands, at | self._reduced.at_step(0), None, given))
            return
        self._fill_row(along, point)

    def _fill_row(self, along: Symbol, point: _Points) -> None:
        """A kernel that makes several passes runs along its last loop."""
        kernel, width, (start, length) = self._kernel, vector_width(along, self._kernel.target.lanes), self._part(along)
        with kernel.arithmetic.loops(self._reduced.extents[:-1]) as positions:
            for (vector,) in kernel.vectors((0, sizes.ceil_divide(length, width)), length, width):
                self._store(point(self._reduced.at([*positions, start + vector.position]), vector))

    def _part(self, along: Symbol) -> tuple[Size, Size]:
        """The start and the length of what is gone through."""
        if self._span is None:
            return 0, extent(along)
        return self._span[0], self._kernel.arithmetic.opaque(self._span[1] - self._span[0])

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
