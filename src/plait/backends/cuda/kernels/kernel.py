"""What every GPU kernel shares: its arguments, and how its work is spread over blocks and threads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from plait.ir import sizes
from plait.ir.sizes import Size, Symbol
from plait.kernel.blocks import THREADS, Block
from plait.kernel.values import I64, PTR, Value, minimum
from plait.lowering.arithmetic import Arithmetic
from plait.lowering.evaluation import Operands
from plait.lowering.nests import Nest
from plait.lowering.scalars import Program

#: As an argument, a word that a kernel lowers from ALL_WELL to the first position at which its data is bad.
STATUS, ALL_WELL = "status", (1 << 63) - 1
Argument = int | Symbol | str


class Kernel(Sequence[Value]):
    """A function being written. As a sequence, it is the addresses of its operands and then of its result.

    A buffer or a symbol becomes an argument on first use, since a launch has room for only a few hundred.
    """

    def __init__(self, block: Block, buffers: int) -> None:
        self.block, self.function, self._buffers = block, block.function, buffers
        self.arithmetic = Arithmetic(block.function, self.argument)
        #: In order: a buffer by its position, a symbol, or STATUS.
        self.arguments: dict[Argument, Value] = {}
        self.block_count: Size = 1

    def __len__(self) -> int:
        return self._buffers

    def __getitem__(self, position: Any) -> Any:
        return self.argument(range(self._buffers)[position])

    def argument(self, which: Argument) -> Value:
        if which not in self.arguments:
            self.arguments[which] = self.block.argument(I64 if isinstance(which, Symbol) else PTR)
        return self.arguments[which]

    def operands(self, program: Program) -> Operands:
        return Operands(program, self.arithmetic, self)

    @contextmanager
    def blocks(self, counts: Sequence[Size]) -> Iterator[list[Size]]:
        """Declares a grid of work, and loops over this block's share."""
        self.block_count = sizes.product(counts)
        with self.block.each_of(self.arithmetic.value(self.block_count)) as number:
            yield self.arithmetic.unflatten(self.arithmetic.name(number), counts)

    @contextmanager
    def phase(self) -> Iterator[Symbol]:
        with self.block.phase() as thread:
            yield self.arithmetic.name(thread, THREADS)

    @contextmanager
    def below(self, *pairs: tuple[Size, Size]) -> Iterator[None]:
        """Code that runs only where the first of each pair is less than the second."""
        with self.function.when(self.is_below(*pairs)):
            yield

    def is_below(self, *pairs: tuple[Size, Size]) -> Value:
        first, *rest = (self.arithmetic.value(a) < self.arithmetic.value(b) for a, b in pairs)
        return first & self.is_below(*pairs[1:]) if rest else first

    def within(self, position: Size, count: Size) -> Size:
        """`position`, or the last one if it lies beyond `count`, which is at least 1."""
        return self.arithmetic.name(minimum(self.arithmetic.value(position), self.arithmetic.value(count - 1)), count)

    def at(self, nest: Nest, flat: Size) -> dict[Symbol, Size]:
        return nest.at(self.arithmetic.unflatten(flat, nest.extents))

    @contextmanager
    def points(self, nest: Nest) -> Iterator[dict[Symbol, Size]]:
        """A thread for each point. Neighbouring threads take neighbouring points, so that their accesses merge."""
        with (
            self.blocks([sizes.ceil_divide(nest.count, THREADS)]) as (block,),
            self.phase() as thread,
            self.below((flat := block * THREADS + thread, nest.count)),
        ):
            yield self.at(nest, self.arithmetic.opaque(flat, nest.count))
