"""Tidies a nest of loops, so that offsets need no division and inner loops are as long as they can be."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from plait.ir import sizes
from plait.ir.sizes import Expr, Quotient, Size, Symbol
from plait.lowering.indexing import extent, stride, unflatten


class Nest:
    """One or more loops that visit the same points, in the same order, as the given ones do.

    `expressions` are all the sizes that depend on the loops. With `shortest_inner`, the last loop is not
    split into pieces shorter than that.
    """

    def __init__(self, loops: Sequence[Symbol], expressions: Sequence[Size], shortest_inner: int = 0) -> None:
        self.loops = list(loops)
        #: Each of the given loops in terms of the new ones.
        self.old: dict[Symbol, Size] = {loop: loop for loop in loops}
        self._expressions = list(dict.fromkeys(expressions))
        while self._split(shortest_inner) or self._merge():
            pass
        self.loops = self.loops or [Symbol("once", 1)]

    @property
    def extents(self) -> list[Size]:
        return [extent(loop) for loop in self.loops]

    @property
    def count(self) -> Size:
        return sizes.product(self.extents)

    def restated(self, size: Size) -> Size:
        """A size in terms of the new loops."""
        return sizes.substitute(size, self.old)

    def at(self, positions: Sequence[Size]) -> dict[Symbol, Size]:
        """The values of the given loops where the new ones are at `positions`."""
        new = dict(zip(self.loops, positions, strict=True))
        return {loop: sizes.substitute(size, new) for loop, size in self.old.items()}

    def at_step(self, step: Size) -> dict[Symbol, Size]:
        return self.at(unflatten(step, self.extents))

    def _replace(self, start: int, stop: int, loops: list[Symbol], values: dict[Symbol, Size]) -> bool:
        self.loops[start:stop] = loops
        self.old = {loop: sizes.substitute(size, values) for loop, size in self.old.items()}
        self._expressions = [sizes.substitute(size, values) for size in self._expressions]
        return True

    def _split(self, shortest_inner: int) -> bool:
        for quotient in (found for size in self._expressions for found in _quotients(size)):
            loop, divisor = quotient.numerator, quotient.divisor
            if not isinstance(loop, Symbol) or loop not in self.loops:
                continue
            count = sizes.exact_quotient(extent(loop), divisor)
            too_short = loop is self.loops[-1] and isinstance(divisor, int) and divisor < shortest_inner
            if count is not None and not too_short:
                outer, inner, position = (Symbol(loop.name, count), Symbol(loop.name, divisor), self.loops.index(loop))
                return self._replace(position, position + 1, [outer, inner], {loop: outer * divisor + inner})
        return False

    def _merge(self) -> bool:
        for position, (outer, inner) in enumerate(pairwise(self.loops)):
            if all(_continues(size, outer, inner) for size in self._expressions):
                # The inner loop simply runs on through what were the outer one's further steps.
                merged = Symbol(inner.name, extent(outer) * extent(inner))
                return self._replace(position, position + 2, [merged], {outer: 0, inner: merged})
        return False


def _continues(size: Size, outer: Symbol, inner: Symbol) -> bool:
    step = stride(size, inner)
    return step is not None and stride(size, outer) == step * extent(inner)


def _quotients(size: Size) -> Iterator[Quotient]:
    if isinstance(size, Expr):
        for atom in (atom for monomial in size.terms for atom in monomial):
            if isinstance(atom, Quotient):
                yield from _quotients(atom.numerator)
                yield atom
