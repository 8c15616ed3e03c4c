"""What the kernels that are anchored on reductions share.

Vectors run either along the reduced axes, a row at a time (`rows.py`), or across them, for several results at once
(`columns.py`). Softmax and the norms are of the first kind. Pooling and depthwise convolution are of the second.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from plait import ops
from plait.backends.cpu.kernels.grid import cycles_per_vector, vector_cost
from plait.backends.cpu.kernels.kernel import Kernel, Range
from plait.ir import dtypes, sizes
from plait.ir.sizes import Size, Symbol, typical
from plait.kernel.function import Variable
from plait.kernel.values import F32, F64, Value, multiply_add, select
from plait.lowering.evaluation import Operands, Point
from plait.lowering.indexing import loops_of
from plait.lowering.nests import Nest
from plait.lowering.scalar_code import CODE, register_type
from plait.lowering.scalars import Apply, Load, Program, Reduction
from plait.ops.axes import touched

#: Float32 sums move to a float64 total after this many terms, so their error does not grow with their length.
TERMS_PER_BLOCK = 256


class Totals:
    """Several running values of one reduction."""

    def __init__(self, kernel: Kernel, reduction: Reduction, count: int, width: int, *, long: bool = False) -> None:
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
        block = TERMS_PER_BLOCK * step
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


class Reducing:
    """The loops of a kernel, as a nest of those that it keeps and one of those that it reduces."""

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

    def vector_loop(self) -> tuple[Symbol, bool]:
        """The loop along which vectors had best run, and whether it is a reduced one."""
        if self._makes_passes:
            return self._reduced.loops[-1], True
        lanes, terms = self._kernel.target.lanes, max(typical(self._reduced.count), 1)
        offsets = list(self._offsets().values())

        def cost(loop: Symbol) -> float:
            storing = vector_cost(loop, [self._kept.restated(self._offset)], 0, lanes) / terms
            return vector_cost(loop, offsets, self._cycles, lanes) + storing

        best = min([*reversed(self._kept.loops), *reversed(self._reduced.loops)], key=cost)
        return best, best in self._reduced.loops

    def _offsets(self) -> dict[Load, Size]:
        """Where the terms' loads read, by the loops of the two nests."""
        loads = [scalar for scalar in self._program.walk(self._reductions) if isinstance(scalar, Load)]
        return {load: self._reduced.restated(self._kept.restated(load.offset)) for load in loads}

    def _store(self, point: Point) -> None:
        point.store(point.value(self._result), self._kernel.buffers[-1], self._offset, self._result.dtype)
