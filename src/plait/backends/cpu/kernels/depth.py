"""How a contraction walks over the depth of its first operand, where that lies in memory."""

from collections.abc import Sequence

from plait.backends.cpu import tuning
from plait.ir import sizes
from plait.ir.sizes import Size
from plait.lowering.arithmetic import Arithmetic
from plait.lowering.indexing import Index, loops_of, stride
from plait.lowering.nests import Nest

# The table of row pointers lives on the stack.
_MOST_TAPS = 512


class Depth:
    """The loops over the depth, as taps followed by runs.

    Each tap has its own pointer, which points to zeros where it falls in padding. The runs have fixed strides.
    """

    def __init__(self, index: Index, offset: Size, guards: Sequence[Size]) -> None:
        self.nest = Nest(loops_of(index), [offset, *guards])
        offset, guarded = self.nest.restated(offset), sizes.symbols_in(map(self.nest.restated, guards))
        self.strides: tuple[Size, ...] = ()
        for loop in reversed(self.nest.loops):
            step = stride(offset, loop)
            if step is None or loop in guarded or any(s.limit is not None for s in sizes.symbols_in([step])):
                break
            self.strides = (step, *self.strides)
        split = len(self.nest.loops) - len(self.strides)
        self.taps, self.runs = self.nest.extents[:split], self.nest.extents[split:]

    @property
    def tap_count(self) -> Size:
        return sizes.product(self.taps)

    @property
    def run_length(self) -> Size:
        return sizes.product(self.runs)

    def locate(self, arithmetic: Arithmetic, piece: Size, length: int) -> tuple[Size, Size]:
        """With the last run cut into pieces of `length`: the tap of one, and its offset from that tap's pointer."""
        counts = [self.tap_count, *self.runs[:-1], sizes.ceil_divide(self.runs[-1], length)]
        tap, *runs, last = arithmetic.unflatten(piece, counts)
        return tap, sizes.total(i * step for i, step in zip([*runs, last * length], self.strides, strict=True))


def reads_in_place(index: Index, offset: Size, guards: Sequence[Size]) -> bool:
    """Whether a contraction is better off reading through this view than reading a copy of it."""
    depth = Depth(index, offset, guards)
    if not depth.runs or not sizes.at_most(depth.tap_count, _MOST_TAPS):
        return False
    if (guards or depth.taps) and not sizes.at_most(tuning.SHORTEST_RUN, depth.run_length):
        return False
    if guards and not (depth.strides == (1,) and isinstance(depth.run_length, int)):
        return False
    return depth.strides[-1] == 1 or bool(sizes.at_most(depth.runs[-1], tuning.LONGEST_STRIDED_RUN))
