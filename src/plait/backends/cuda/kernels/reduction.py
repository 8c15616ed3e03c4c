"""Kernels anchored on reductions. A group of threads shares each result, and joins its parts in shared memory."""

from plait import ops
from plait.backends.cuda.kernels.kernel import Kernel
from plait.ir import dtypes, sizes
from plait.ir.sizes import Size, Symbol, typical
from plait.kernel import memory
from plait.kernel.blocks import THREADS
from plait.kernel.function import Variable
from plait.kernel.values import F64, Type, Value
from plait.lowering.evaluation import Point
from plait.lowering.indexing import loops_of, stride
from plait.lowering.nests import Nest
from plait.lowering.scalar_code import CODE, register_type, rounded
from plait.lowering.scalars import Load, Program, Reduction, Scalar
from plait.ops.axes import touched

_WARP = 32
# Fewer terms than this for each thread would not repay joining their totals.
_FEWEST_TERMS = 4
# With so many results, a thread for each fills the largest GPU.
_MANY_RESULTS = 1 << 16
# A thread with more float32 terms than this adds them up in float64.
_MOST_NARROW_TERMS = 256


def write(kernel: Kernel, program: Program) -> None:
    _Reductions(kernel, program).write()


class _Reductions:
    def __init__(self, kernel: Kernel, program: Program) -> None:
        assert program.anchor is not None
        self._kernel, self._operands = kernel, kernel.operands(program)
        self._result, self._offset = program.result()
        self._reductions = [scalar for scalar in program.walk([self._result]) if isinstance(scalar, Reduction)]
        expressions = [self._offset, *program.expressions(self._result)]
        reduced = loops_of(program.space[axis] for axis in touched(program.anchor.attrs["axes"]))
        self._kept = Nest([loop for loop in loops_of(program.space) if loop not in reduced], expressions)
        self._reduced = Nest(reduced, expressions)
        self._fills_rows = not sizes.symbols_in([self._offset]).isdisjoint(reduced)

        # Neighbouring threads go the way in which the terms lie side by side.
        offsets = [s.offset for s in program.walk(self._reductions) if isinstance(s, Load)]
        along, across = (
            sum(stride(nest.restated(offset), nest.loops[-1]) == 1 for offset in offsets)
            for nest in (self._reduced, self._kept)
        )
        self._is_along = along >= across
        useful = 1 << max((typical(self._reduced.count) // _FEWEST_TERMS).bit_length() - 1, 0)
        most = THREADS if self._is_along else 1 if typical(self._kept.count) >= _MANY_RESULTS else THREADS // _WARP
        self._group = min(useful, most)
        self._results = THREADS // self._group

    def write(self) -> None:
        kernel, arithmetic = self._kernel, self._kernel.arithmetic
        totals = {reduction: kernel.block.shared(8 * THREADS) for reduction in self._reductions}
        with kernel.blocks([sizes.ceil_divide(self._kept.count, self._results)]) as (block,):
            for done, (reduction, shared) in enumerate(totals.items()):
                with kernel.phase() as thread:
                    at, member = self._place(block, thread)
                    given = self._totals(dict(list(totals.items())[:done]), thread)
                    memory.store(self._part(reduction, at, member, given), arithmetic.address(shared, thread, 8))
                self._join(reduction, shared)
            with (
                kernel.phase() as thread,
                kernel.below((block * self._results + self._split(thread)[0], self._kept.count)),
            ):
                (at, member), given = self._place(block, thread), self._totals(totals, thread)
                with arithmetic.loop(member, self._reduced.count if self._fills_rows else 1, self._group) as step:
                    point = Point(
                        self._operands, at | kernel.at(self._reduced, step if self._fills_rows else 0), None, given
                    )
                    point.store(point.value(self._result), kernel[-1], self._offset, self._result.dtype)

    def _split(self, thread: Size) -> tuple[Size, Size]:
        """Which of the block's results a thread works on, and which member of that one's group it is."""
        if self._is_along:
            return thread // self._group, thread % self._group
        return thread % self._results, thread // self._results

    def _place(self, block: Size, thread: Size) -> tuple[dict[Symbol, Size], Size]:
        """Threads beyond the last result repeat it."""
        kernel, (result, member) = self._kernel, self._split(thread)
        at = kernel.at(self._kept, kernel.within(block * self._results + result, self._kept.count))
        return at, kernel.arithmetic.opaque(member)

    def _type(self, reduction: Reduction) -> Type:
        is_long = not sizes.at_most(self._reduced.count, _MOST_NARROW_TERMS * self._group)
        is_wide = is_long and reduction.op is ops.sum and dtypes.is_float(reduction.dtype)
        return F64 if is_wide else register_type(reduction.dtype)

    def _part(self, reduction: Reduction, at: dict[Symbol, Size], member: Size, given: dict[Scalar, Value]) -> Value:
        kernel, type = self._kernel, self._type(reduction)
        total = Variable(kernel.function.constant(type, reduction.op.identity(reduction.dtype)))
        with kernel.arithmetic.loop(member, self._reduced.count, self._group) as step:
            term = Point(self._operands, at | kernel.at(self._reduced, step), None, given).value(reduction.term)
            total.set(CODE[reduction.op.combine](term.to(type), total.get()))
        return total.get()

    def _join(self, reduction: Reduction, shared: Value) -> None:
        """By halves, into the place of each group's first member."""
        kernel, apart = self._kernel, 1 if self._is_along else self._results
        for power in reversed(range(self._group.bit_length() - 1)):
            with kernel.phase() as thread, kernel.below((self._split(thread)[1], 1 << power)):
                own, other = (kernel.arithmetic.address(shared, thread + n, 8) for n in (0, apart << power))
                parts = (memory.load(self._type(reduction), place) for place in (own, other))
                memory.store(CODE[reduction.op.combine](*parts), own)

    def _totals(self, joined: dict[Reduction, Value], thread: Size) -> dict[Scalar, Value]:
        first = self._split(thread)[0] * (self._group if self._is_along else 1)
        totals: dict[Scalar, Value] = {}
        for reduction, shared in joined.items():
            total = memory.load(self._type(reduction), self._kernel.arithmetic.address(shared, first, 8))
            totals[reduction] = rounded(total.to(register_type(reduction.dtype)), reduction.dtype)
        return totals
