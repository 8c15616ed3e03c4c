"""Linear inequalities over integers and reals, solved by Fourier-Motzkin elimination, and reasoning by cases.

An inequality between integers is tightened to the next lattice point, as in the Omega test's real shadow. So a
polyhedron may be taken for larger than it is, and never for smaller: what is proved of it is true.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import TypeAlias, TypeVar

Rational: TypeAlias = int | Fraction
#: Coefficients by variable. Variables from 0 up are integers, and the negative ones are reals.
_Terms: TypeAlias = tuple[tuple[int, Rational], ...]
#: Says that the sum of the terms and the constant is at least zero.
_Row: TypeAlias = tuple[_Terms, Rational]
_T = TypeVar("_T")

#: Beyond every float, so it can stand for infinity.
INFINITY = 1 << 1100
# Elimination can square the number of rows. Dropping some only makes the polyhedron larger.
_MOST_ROWS = 200
# The masks and resizes that exporters write take a few dozen.
_MOST_CASES = 1000
# Numbers that no case reaches, for the variables of a projection.
_PROJECTED = 1 << 30


@dataclass(frozen=True, slots=True)
class Affine:
    """A constant plus multiples of variables."""

    constant: Rational
    terms: _Terms = ()

    @staticmethod
    def variable(number: int) -> Affine:
        return Affine(0, ((number, 1),))

    def __add__(self, other: Affine | Rational) -> Affine:
        if not isinstance(other, Affine):
            return Affine(self.constant + other, self.terms)
        return Affine(self.constant + other.constant, _combined(self.terms, 1, other.terms, 1))

    def __mul__(self, factor: Rational) -> Affine:
        return Affine(self.constant * factor, _combined(self.terms, factor, (), 0))

    def __neg__(self) -> Affine:
        return self * -1

    def __sub__(self, other: Affine | Rational) -> Affine:
        return self + -other

    @property
    def denominator(self) -> int | None:
        """The least factor that makes its value an integer. None if it holds a real variable."""
        if any(variable < 0 for variable, _ in self.terms):
            return None
        return math.lcm(self.constant.denominator, *(coefficient.denominator for _, coefficient in self.terms))

    def violated(self) -> Affine:
        """A form that is at least zero wherever this one is below. Among reals, both are so at the boundary."""
        return -self - (Fraction(1, self.denominator) if self.denominator else 0)


def _combined(first: _Terms, a: Rational, second: _Terms, b: Rational) -> _Terms:
    sums = {variable: coefficient * a for variable, coefficient in first}
    for variable, coefficient in second:
        sums[variable] = sums.get(variable, 0) + coefficient * b
    return tuple(sorted(term for term in sums.items() if term[1]))


def _normalized(terms: _Terms, constant: Rational) -> _Row:
    """With coprime integer coefficients."""
    if not terms:
        return terms, constant
    scale = math.lcm(*(coefficient.denominator for _, coefficient in terms))
    whole = [(variable, int(coefficient * scale)) for variable, coefficient in terms]
    divisor = math.gcd(*(coefficient for _, coefficient in whole))
    is_integral = terms[0][0] >= 0
    constant = constant * scale // divisor if is_integral else Fraction(constant * scale, divisor)
    return tuple((variable, coefficient // divisor) for variable, coefficient in whole), constant


def _next_to_eliminate(rows: Iterable[_Terms]) -> int | None:
    """Reals go first, then integers whose elimination is exact. Among those, the one that adds the fewest rows."""
    counts: Counter[tuple[int, bool]] = Counter()
    scaled: set[tuple[int, bool]] = set()
    for variable, coefficient in itertools.chain.from_iterable(rows):
        if abs(variable) < _PROJECTED:
            counts[variable, coefficient > 0] += 1
            if abs(coefficient) != 1:
                scaled.add((variable, coefficient > 0))

    def cost(variable: int) -> tuple[bool, bool, int]:
        lower, upper = (variable, True), (variable, False)
        return variable >= 0, lower in scaled and upper in scaled, counts[lower] * counts[upper]

    return min(sorted({variable for variable, _ in counts}), key=cost, default=None)


@lru_cache(maxsize=1 << 10)
def _eliminated(given: tuple[_Row, ...]) -> tuple[_Row, ...] | None:
    """What the rows say of the variables of a projection. None if they contradict each other."""
    rows: Iterable[_Row] = given
    while True:
        tightest: dict[_Terms, Rational] = {}
        for terms, constant in rows:
            tightest[terms] = min(constant, tightest.get(terms, constant))
        if tightest.pop((), 0) < 0:
            return None
        if (variable := _next_to_eliminate(tightest)) is None:
            return tuple(tightest.items())
        shortest = sorted(tightest.items(), key=lambda row: len(row[0]))[:_MOST_ROWS]
        weighted = [(dict(terms).get(variable, 0), terms, constant) for terms, constant in shortest]
        lowers = [row for row in weighted if row[0] > 0]
        uppers = [row for row in weighted if row[0] < 0]
        rows = [(terms, constant) for weight, terms, constant in weighted if not weight]
        for (a, lower, c), (b, upper, d) in itertools.product(lowers, uppers):
            rows.append(_normalized(_combined(lower, -b, upper, a), c * -b + d * a))


@dataclass(frozen=True, slots=True)
class Polyhedron:
    """The points at which some affine forms are all at least zero."""

    rows: tuple[_Row, ...] = ()

    def where(self, *forms: Affine) -> Polyhedron:
        return Polyhedron((*self.rows, *(_normalized(form.terms, form.constant) for form in forms)))

    @property
    def is_empty(self) -> bool:
        return _eliminated(self.rows) is None

    def image(self, *forms: Affine) -> tuple[Polyhedron, list[Affine]]:
        """The values that the forms take together, and the variable that stands for each."""
        numbers = [(_PROJECTED + i) * (1 if form.denominator == 1 else -1) for i, form in enumerate(forms, 1)]
        gaps = [Affine.variable(number) - form for number, form in zip(numbers, forms, strict=True)]
        rows = _eliminated(self.where(*gaps, *(-gap for gap in gaps)).rows)
        rows = (((), -1),) if rows is None else rows
        renamed = {number: number - _PROJECTED if number > 0 else number + _PROJECTED for number in numbers}
        image = tuple((tuple((renamed[old], c) for old, c in terms), constant) for terms, constant in rows)
        return Polyhedron(image), [Affine.variable(renamed[number]) for number in numbers]

    def bounds(self, form: Affine) -> tuple[Rational, Rational]:
        """The least and the greatest value of the form. If there is no point, they cross."""
        image, _ = self.image(form)
        if image.is_empty:
            return INFINITY, -INFINITY
        lows = [-constant for terms, constant in image.rows if terms[0][1] > 0]
        highs = [constant for terms, constant in image.rows if terms[0][1] < 0]
        return max(lows, default=-INFINITY), min(highs, default=INFINITY)


class TooManyCasesError(Exception):
    """A proof has been given up."""


class Case:
    """One path of a symbolic execution: its variables, and what has been assumed or decided about them."""

    def __init__(self, choices: list[bool]) -> None:
        self.region = Polyhedron()
        #: The side taken at each fork. Those beyond the given ones are the true sides.
        self.choices = choices
        self._forks = 0
        self._ranges: dict[int, tuple[Rational, Rational]] = {}
        self._decided: dict[Affine, bool] = {}
        self._floors: dict[Affine, Affine] = {}

    def unknown(self, low: Rational, high: Rational, *, integral: bool = True) -> Affine:
        """A new variable, of which only its range is known."""
        if low == high:
            return Affine(low)
        variable = self.defined(low, high, integral=integral)
        self.assume(variable - low, -variable + high)
        return variable

    def defined(self, low: Rational, high: Rational, *, integral: bool) -> Affine:
        """A new variable, which the assumptions that follow will keep in this range."""
        number = len(self._ranges) if integral else -1 - len(self._ranges)
        self._ranges[number] = low, high
        return Affine.variable(number)

    def assume(self, *forms: Affine) -> None:
        """Each form is at least zero."""
        self.region = self.region.where(*forms)

    def interval(self, form: Affine) -> tuple[Rational, Rational]:
        """Loose bounds, from the ranges of the variables alone."""
        ends = [[coefficient * end for end in self._ranges[variable]] for variable, coefficient in form.terms]
        return form.constant + sum(map(min, ends)), form.constant + sum(map(max, ends))

    def proves(self, form: Affine) -> bool:
        """Whether the form is at least zero throughout this case."""
        low, high = self.interval(form)
        return low >= 0 or (high >= 0 and self.region.where(form.violated()).is_empty)

    def proves_equal(self, a: Affine, b: Affine) -> bool:
        return self.proves(a - b) and self.proves(b - a)

    def decide(self, form: Affine) -> bool:
        """Whether the form is at least zero. If it may be either, another case takes the other side."""
        if form not in self._decided:
            holds = self.proves(form)
            is_open = not holds and self.interval(form)[1] >= 0 and not self.region.where(form).is_empty
            self._decided[form] = self._fork(form) if is_open else holds
        return self._decided[form]

    def _fork(self, form: Affine) -> bool:
        if self._forks == len(self.choices):
            self.choices.append(True)
        choice = self.choices[self._forks]
        self._forks += 1
        self.assume(form if choice else form.violated())
        return choice

    def within(self, form: Affine, low: Rational, high: Rational) -> bool:
        return self.decide(form - low) and self.decide(-form + high)

    def maximum(self, a: Affine, b: Affine) -> Affine:
        """In a tie it is the simpler form, so that a clamp gives its bound itself."""
        simpler, other = sorted((a, b), key=lambda form: len(form.terms))
        if self.proves(other - simpler) and not self.proves(simpler - other):
            return other
        return simpler if self.decide(simpler - other) else other

    def minimum(self, a: Affine, b: Affine) -> Affine:
        return -self.maximum(-a, -b)

    def floor(self, form: Affine) -> Affine:
        if Affine(0, form.terms).denominator == 1:
            return Affine(math.floor(form.constant), form.terms)
        if form not in self._floors:
            low, high = self.interval(form)
            whole = self._floors[form] = self.defined(math.floor(low), math.floor(high), integral=True)
            self.assume(form - whole, (form - whole - 1).violated())
        return self._floors[form]


def cases(execute: Callable[[Case], _T]) -> Iterator[tuple[Polyhedron, _T]]:
    """Calls a function once for each path through its decisions. Gives the region of each path, and its result."""
    choices: list[bool] = []
    for _ in range(_MOST_CASES):
        result = execute(case := Case(choices))
        if not case.region.is_empty:
            yield case.region, result
        while choices and not choices[-1]:
            choices.pop()
        if not choices:
            return
        choices[-1] = False
    raise TooManyCasesError
