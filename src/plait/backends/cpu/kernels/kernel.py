"""What every kernel shares: its arguments, its division into tasks, and its loops over vectors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from plait.backends.cpu import frame
from plait.ir import sizes
from plait.ir.sizes import Size, Symbol
from plait.kernel import memory
from plait.kernel.function import Function
from plait.kernel.values import I32, I64, PTR, Value, minimum
from plait.lowering.arithmetic import Arithmetic
from plait.lowering.evaluation import Lanes

#: The frame; a table of the words that hold its buffers and then its symbols; its first and last task; its thread.
PARAMETERS = (PTR, PTR, I64, I64, I64)


class Vector(NamedTuple):
    #: Where each lane is along the loop.
    position: Size
    lanes: Lanes


Range: TypeAlias = tuple[Size, Size]


class Kernel:
    """A function being written, which does a range of independent tasks."""

    def __init__(self, function: Function, buffers: int, symbols: Sequence[Symbol], threads: Size) -> None:
        self.function, self.target, self.threads = function, function.target, threads
        self.arithmetic = Arithmetic(function)
        self.frame, table, self._first, self._last, thread = function.parameters
        self.thread = self.arithmetic.name(thread, threads)
        words = [memory.load(I32, table.offset(i, 4)).to(I64) for i in range(buffers + len(symbols))]
        #: The addresses of the operands, then of the result, and of any scratch. A stage of a joined node sets its own.
        self.buffers = [frame.read(PTR, self.frame, word) for word in words[:buffers]]
        for symbol, word in zip(symbols, words[buffers:], strict=True):
            self.arithmetic.bind(symbol, frame.read(I64, self.frame, word))
        if not isinstance(threads, int):
            self.arithmetic.bind(frame.HELPER_COUNT, frame.read(I64, self.frame, frame.HELPERS))
        self.task_count: Size = 1
        #: A rough time for all tasks, from which the number of threads is chosen.
        self.cycles: Size = 0
        self.can_fail = self._is_in_task = False

    @contextmanager
    def tasks(self, counts: Sequence[Size], cycles: Size) -> Iterator[list[Size]]:
        """Declares a grid of tasks, and loops over this call's share. Neighbours tend to share a thread."""
        if self._is_in_task:
            with self.arithmetic.loops(counts) as task:
                yield task
            return
        self.task_count, self.cycles = sizes.product(counts), cycles
        with self.function.loop(self._first, self._last) as number:
            yield self.arithmetic.unflatten(self.arithmetic.name(number), counts)

    @contextmanager
    def within_task(self, buffers: list[Value]) -> Iterator[None]:
        """For another kernel's code, on its own buffers, all of whose tasks are done here."""
        outer, self.buffers, self._is_in_task = self.buffers, buffers, True
        yield
        self.buffers, self._is_in_task = outer, False

    def chunk(self, number: Size, length: Size, extent: Size) -> Range:
        """The `number`-th piece of `length` in a range of `extent`."""
        if number == 0 and sizes.at_most(extent, length):
            return 0, extent
        start = number * self.arithmetic.opaque(length)
        stop = start + self.arithmetic.opaque(length)
        whole = sizes.exact_quotient(extent, length) is not None
        return start, stop if whole else self.least(stop, extent)

    def least(self, a: Size, b: Size) -> Size:
        """The lesser of two sizes that are not negative."""
        if isinstance(a - b, int):
            return sizes.minimum(a, b)
        return self.arithmetic.name(minimum(self.arithmetic.value(a), self.arithmetic.value(b)), b + 1)

    def blocks(self, span: Range, extent: Size, unroll: int) -> Iterator[list[Size]]:
        """Writes a loop over blocks of `unroll` steps, and then what is left of `span`: one block, or single steps.

        The span starts at a multiple of `unroll`, and ends at one or at `extent`.
        """
        start, stop = span
        even = sizes.exact_quotient(extent, unroll) is not None
        split = stop if even else self.arithmetic.opaque(stop // unroll) * unroll
        if not sizes.at_most(extent, unroll - 1):
            with self.arithmetic.loop(start, split, unroll) as first:
                yield [first + step for step in range(unroll)]
        if even:
            return
        if isinstance(left := extent % unroll, int):
            with self.function.when(self.arithmetic.value(stop - split) > 0):
                yield [extent - left + step for step in range(left)]
        else:
            with self.arithmetic.loop(split, stop) as single:
                yield [single]

    def vectors(self, span: Range, extent: Size, width: int, unroll: int = 1) -> Iterator[list[Vector]]:
        """Writes loops over the vectors numbered `span` along an axis of `extent` elements.

        Each item is the body of one loop: `unroll` whole vectors, or one of those left, which may be masked.
        The span starts at a multiple of `unroll`, and ends at one or with the axis.
        """
        start, stop = span
        even = sizes.exact_quotient(extent, width * unroll) is not None
        split = stop if even else self.least(stop, extent // (width * unroll) * unroll)
        if not sizes.at_most(extent, width * unroll - 1):
            with self.arithmetic.loop(start, split, unroll) as first:
                yield [self.vector(first + step, width) for step in range(unroll)]
        if not even:
            with self.arithmetic.loop(split, stop) as last:
                yield [self.vector(last, width, extent)]

    def vector(self, number: Size, width: int, extent: Size | None = None) -> Vector:
        """The `number`-th vector of an axis. Given the axis' extent, lanes beyond it are masked."""
        if width == 1:
            return Vector(number, Lanes(self.arithmetic.name(self.function.index(0), 1), 1))
        lane = self.arithmetic.name(self.function.lane_numbers(width), width)
        mask = tail = None
        if extent is not None and sizes.exact_quotient(extent, width) is None:
            left = minimum(self.arithmetic.value(extent - number * width), width)
            mask = self.function.lane_numbers(width, I32) < left.to(I32)
            tail = (left < width, extent % width) if isinstance(extent, int) else None
        return Vector(number * width + lane, Lanes(lane, width, mask, tail))

    def fail(self, culprit: Value) -> None:
        """Ends the kernel, and with it the run."""
        self.can_fail = True
        frame.write(self.function.index(1), self.frame, frame.FAILED)
        frame.write(culprit, self.frame, frame.CULPRIT)
        self.function.return_()
