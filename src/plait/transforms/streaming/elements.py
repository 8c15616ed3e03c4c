"""Symbolic execution of values that follow from positions: one element, at any index, for any length of signal."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from plait import ops
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Node, Value
from plait.ir.sizes import Atom, Maximum, Quotient, Size, Symbol
from plait.ops.axes import replaced, touched
from plait.ops.checks import GREATEST_SIZE, RETYPE
from plait.ops.elementwise import WHERE, Elementwise
from plait.ops.gathering import CHECK_INDEX, TAKE
from plait.ops.linear import MATMUL
from plait.ops.ordered import CUMULATIVE_SUM
from plait.ops.shapes import BROADCAST, RESHAPE, TRANSPOSE
from plait.ops.slicing import CONCAT, PAD, SLICE
from plait.ops.sources import IOTA, SIZES
from plait.transforms.streaming.arithmetic import Arithmetic, extremes, rational
from plait.transforms.streaming.framewise import is_framewise, timed_axes
from plait.transforms.streaming.polyhedra import Affine, Case
from plait.transforms.streaming.signals import Time

Index: TypeAlias = tuple[Affine, ...]
# Each bounds a proof's work, and Python's stack. What lies beyond is taken to be unknown.
_DEEPEST, _MOST_UNROLLED = 64, 16


class Facts(NamedTuple):
    """What is known of the offline graph."""

    #: The length of the whole input, and what the graph demands of it.
    total: Symbol
    checks: Sequence[Node]
    uses_length: Callable[[Value], bool]
    #: The elements of a value that depends on neither an input nor a free size, and otherwise None.
    constant: Callable[[Value], Array | None]


class Elements:
    """The graph's values in one case, for an input of `length`."""

    def __init__(self, facts: Facts, case: Case, length: Affine, like: "Elements | None" = None) -> None:
        """With `like`, everything but the length is as it is there."""
        self.length, self._facts, self._case = length, facts, case
        self._arithmetic: Arithmetic = like._arithmetic if like else Arithmetic(case)
        self._free: dict[Atom, Affine] = like._free if like else {}
        self._known: dict[tuple[Value, Index], Affine] = {}
        self._depth = 0

    @staticmethod
    def of_any_signal(facts: Facts, case: Case) -> "Elements":
        """For a length that is unknown, but that the graph takes."""
        elements = Elements(facts, case, case.unknown(0, GREATEST_SIZE))
        for check in facts.checks:
            if sizes.symbols_in([check.attrs["margin"]]) == {facts.total}:
                margin = elements.size(check.attrs["margin"])
                case.assume(*([margin, -margin] if check.attrs["zero"] else [margin]))
        return elements

    def size(self, size: Size) -> Affine:
        result = Affine(0)
        for monomial, coefficient in sizes.terms_of(size).items():
            result += reduce(self._arithmetic.product, map(self._atom, monomial), Affine(coefficient))
        return result

    def _atom(self, atom: Atom) -> Affine:
        if atom is self._facts.total:
            return self.length
        if isinstance(atom, Maximum):
            return self._case.maximum(*map(self.size, atom.choices))
        if isinstance(atom, Quotient) and isinstance(atom.divisor, int):
            return self._case.floor(self.size(atom.numerator) * Fraction(1, atom.divisor))
        if self._facts.total in atom.symbols:
            return self._arithmetic.anything(dtypes.int64)
        if atom not in self._free:
            self._free[atom] = self._case.unknown(0, GREATEST_SIZE)
        return self._free[atom]

    def any_index(self, shape: Sequence[Size]) -> Index:
        return tuple(map(self._any_position, shape))

    def _any_position(self, size: Size) -> Affine:
        if isinstance(size, int):
            return self._case.unknown(0, size - 1)
        last = self.size(size) - 1
        position = self._case.defined(0, self._case.interval(last)[1], integral=True)
        self._case.assume(position, last - position)
        return position

    def frame(self, time: Time, index: Index) -> Affine:
        """The frame in which an element lies."""
        if time.outer == 1 and isinstance(time.inner, int):
            return self._case.floor(index[time.axis] * Fraction(1, time.inner))
        return self._any_position(time.length)

    def at(self, value: Value, index: Index) -> Affine:
        """An element. A boolean is 0 or 1. Along an axis of one element, the index is ignored."""
        index = tuple(Affine(0) if size == 1 else i for size, i in zip(value.type.shape, index, strict=True))
        if (value, index) not in self._known:
            self._depth += 1
            element = self._computed(value, index) if self._depth < _DEEPEST else None
            self._depth -= 1
            self._known[value, index] = element or self._opaque(value, index)
        return self._known[value, index]

    def holds(self, condition: Value, index: Index) -> bool:
        return self._case.decide(self.at(condition, index) - 1)

    def agree(self, other: "Elements", value: Value, index: Index) -> bool:
        """Whether an element is sure to be the same for the other's length."""
        verdicts: dict[tuple[Value, Index], bool] = {}

        def agrees(value: Value, index: Index, depth: int) -> bool:
            if not self._facts.uses_length(value):
                return True
            if (value, index) not in verdicts:
                sources = self._sources(value.node, index) if depth < _DEEPEST else None
                is_inherited = bool(sources) and all(agrees(*source, depth + 1) for source in sources or ())
                verdicts[value, index] = is_inherited or self._case.proves_equal(
                    self.at(value, index), other.at(value, index)
                )
            return verdicts[value, index]

        return agrees(value, index, 0)

    def _sources(self, node: Node, index: Index) -> list[tuple[Value, Index]] | None:
        """The elements from which one is made, if which those are does not depend on the length."""
        if isinstance(node.op, Elementwise):
            return [(operand, index) for operand in node.operands]
        if node.op is SLICE and any(self._is_timed(span.start) for span in node.attrs["axes"] if span):
            return None
        if (moved := self._viewed(node, index)) is not None:
            return [(node.operands[0], moved)]
        total = self._facts.total
        if len(node.types) != 1 or not node.operands or not is_framewise(node, total):
            return None
        times = set(timed_axes(node.result.type, total))
        if not all(x.type.ndim == len(index) and times.issuperset(timed_axes(x.type, total)) for x in node.operands):
            return None
        return [(x, self._in_frame(x.type.shape, index)) for x in node.operands]

    def _in_frame(self, shape: Sequence[Size], index: Index) -> Index:
        """Any element of the same frame. What is proved of it holds for them all."""
        return tuple(i if self._is_timed(n) else self._any_position(n) for n, i in zip(shape, index, strict=True))

    def _is_timed(self, size: Size) -> bool:
        return self._facts.total in sizes.symbols_in([size])

    def _opaque(self, value: Value, index: Index) -> Affine:
        arithmetic = self._arithmetic
        arguments = (*index, self.length) if self._facts.uses_length(value) else index
        known = arithmetic.recalled(value, arguments)
        return known or arithmetic.remembered(value, arguments, arithmetic.anything(value.type.dtype))

    def _computed(self, value: Value, index: Index) -> Affine | None:
        node, op = value.node, value.node.op
        if op is IOTA:
            return index[0]
        if op is SIZES:
            return None if index[0].terms else self.size(node.attrs["elements"][int(index[0].constant)])
        if (moved := self._viewed(node, index)) is not None:
            return self.at(node.operands[0], moved)
        if (array := self._facts.constant(value)) is None:
            return self._by_rule(node, index)
        if (
            not isinstance(op, Elementwise)
            or not any(i.terms for i in index)
            or not array.size
            or np.isnan(array).any()
        ):
            return self._stored(value, array, index)
        # Its formula ties an element to its index, and its values may give a range where the formula does not.
        if element := self._by_rule(node, index):
            self._case.assume(element - rational(array.min()), -element + rational(array.max()))
        return element

    def _by_rule(self, node: Node, index: Index) -> Affine | None:
        op = node.op
        if op is WHERE:
            return self.at(node.operands[1 if self.holds(node.operands[0], index) else 2], index)
        if op in (ops.bitwise_and, ops.bitwise_or) and node.result.type.dtype == dtypes.bool_:
            combine = all if op is ops.bitwise_and else any
            return Affine(int(combine(self.holds(operand, index) for operand in node.operands)))
        if isinstance(op, Elementwise):
            return self._arithmetic.apply(node, [self.at(operand, index) for operand in node.operands])
        rule = self._RULES.get(op)
        return rule(self, node, index) if rule else None

    def _stored(self, value: Value, array: Array, index: Index) -> Affine | None:
        positions = (slice(None) if i.terms else _clamped(i, n) for i, n in zip(index, array.shape, strict=True))
        part = np.asarray(array[tuple(positions)])
        if not part.size or np.isnan(low := part.min()):
            return None
        if known := self._arithmetic.recalled(value, index):
            return known
        element = self._case.unknown(rational(low), rational(part.max()), integral=not dtypes.is_float(part.dtype))
        return self._arithmetic.remembered(value, index, element)

    def _viewed(self, node: Node, index: Index) -> Index | None:
        """The index into the operand, if the node is a view."""
        if node.op in (BROADCAST, RETYPE):
            return index
        if node.op is TRANSPOSE:
            return tuple(index[node.attrs["order"].index(axis)] for axis in range(len(index)))
        if node.op is SLICE:
            spans = zip(node.attrs["axes"], index, strict=True)
            return tuple(self.size(span.start) + i * span.step if span else i for span, i in spans)
        return self._reshaped(node, index) if node.op is RESHAPE else None

    def _reshaped(self, node: Node, index: Index) -> Index:
        old, new = node.operands[0].type.shape, node.result.type.shape
        result = [Affine(0)] * len(old)
        for sources, targets in _groups(old, new):
            strides = [old[axis] for axis in sources[1:]], [new[axis] for axis in targets[1:]]
            if not targets or not all(isinstance(size, int) and size for side in strides for size in side):
                positions = self.any_index([old[axis] for axis in sources])
            else:
                flat = index[targets[0]]
                for axis in targets[1:]:
                    flat = flat * int(new[axis]) + index[axis]
                positions = self._unravelled(flat, [int(size) for size in strides[0]])
            for axis, position in zip(sources, positions, strict=False):
                result[axis] = position
        return tuple(result)

    def _unravelled(self, flat: Affine, trailing: Sequence[int]) -> Index:
        positions: Index = ()
        for size in reversed(trailing):
            rest = self._case.floor(flat * Fraction(1, size))
            flat, positions = rest, (flat - rest * size, *positions)
        return flat, *positions

    def _padded(self, node: Node, index: Index) -> Affine | None:
        (x,), case = node.operands, self._case
        for axis in touched(node.attrs["axes"]):
            low, _, gap = node.attrs["axes"][axis]
            if gap:
                return None
            index = replaced(index, axis, position := index[axis] - self.size(low))
            if not (case.decide(position) and case.decide(self.size(x.type.shape[axis]) - position - 1)):
                return self._stored(node.result, node.attrs["fill"].array, ())
        return self.at(x, index)

    def _concatenated(self, node: Node, index: Index) -> Affine:
        (axis,) = touched(node.attrs["axes"])
        for piece in node.operands[:-1]:
            beyond = index[axis] - self.size(piece.type.shape[axis])
            if not self._case.decide(beyond):
                return self.at(piece, index)
            index = replaced(index, axis, beyond)
        return self.at(node.operands[-1], index)

    def _taken(self, node: Node, index: Index) -> Affine:
        (x, indices), (axis,) = node.operands, touched(node.attrs["axes"])
        return self.at(x, replaced(index, axis, self.at(indices, index)))

    def _checked(self, node: Node, index: Index) -> Affine:
        position = self.at(node.operands[0], index)
        return position if self._case.decide(position) else position + self.size(node.attrs["length"])

    def _accumulated(self, node: Node, index: Index) -> Affine | None:
        """Counting by a cumulative sum of ones."""
        (x,), (axis,) = node.operands, touched(node.attrs["axes"])
        source = x
        while source.node.op in (BROADCAST, RESHAPE, RETYPE) or source.node.op.name == "cast":
            (source,) = source.node.operands
        if source.type.size != 1 or (step := self.at(x, index)).terms or step.denominator != 1:
            return None
        return self._arithmetic.represented((index[axis] + 1) * step.constant, x.type.dtype)

    def _multiplied(self, node: Node, index: Index) -> Affine | None:
        """An outer product."""
        a, b = node.operands
        if a.type.shape[-1] != 1:
            return None
        product = self._arithmetic.product(self.at(a, index), self.at(b, index))
        return self._arithmetic.represented(product, node.result.type.dtype)

    def _extreme(self, node: Node, index: Index) -> Affine | None:
        (x,), axes, case = node.operands, touched(node.attrs["axes"]), self._case
        if len(axes) != 1:
            return None
        sign, length = 1 if node.op is ops.max else -1, x.type.shape[axes[0]]

        def signed(position: Affine) -> Affine:
            return self.at(x, replaced(index, axes[0], position)) * sign

        if isinstance(length, int) and 0 < length <= _MOST_UNROLLED:
            return reduce(case.maximum, (signed(Affine(k)) for k in range(length))) * sign
        # It is one of the elements, and none is better. Of a mask's row, those at the diagonal tell the most.
        best, worst = signed(self._any_position(length)), min(end * sign for end in extremes(x.type.dtype))
        diagonals = [i for i, size in zip(index, node.result.type.shape, strict=True) if self._is_timed(size)]
        for position in (diagonal + offset for diagonal in diagonals for offset in (0, -1, 1)):
            if case.decide(position) and case.decide(self.size(length) - position - 1):
                case.assume(best - (witness := signed(position)))
                if witness != Affine(worst):
                    break
        return best * sign

    _RULES: Mapping[object, Callable[["Elements", Node, Index], Affine | None]] = {
        PAD: _padded,
        CONCAT: _concatenated,
        TAKE: _taken,
        CHECK_INDEX: _checked,
        CUMULATIVE_SUM: _accumulated,
        MATMUL: _multiplied,
        ops.max: _extreme,
        ops.min: _extreme,
    }


def _clamped(position: Affine, size: int) -> int:
    """A case that is empty, but not known to be, may name any index."""
    return min(max(math.floor(position.constant), 0), size - 1)


def _groups(old: Sequence[Size], new: Sequence[Size]) -> Iterator[tuple[list[int], list[int]]]:
    """The runs of axes that a reshape turns into each other, without the axes of one element."""
    sources, targets = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    while sources:
        matches = (
            (i, j)
            for i in range(1, len(sources) + 1)
            for j in range(1, len(targets) + 1)
            if sizes.product(old[axis] for axis in sources[:i]) == sizes.product(new[axis] for axis in targets[:j])
        )
        i, j = next(matches, (len(sources), len(targets)))
        yield sources[:i], targets[:j]
        sources, targets = sources[i:], targets[j:]
