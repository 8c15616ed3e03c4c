"""Element-wise operators on affine forms, with the rounding and the overflow of their element types."""

import math
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

from plait.ir import dtypes
from plait.ir.dtypes import DType
from plait.ir.graph import Node
from plait.ops.interpreter import evaluate
from plait.transforms.streaming.polyhedra import INFINITY, Affine, Case, Rational

_INCREASING = {"exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf"}
# Fractions of a finer grid than this come from constants such as 0.1, and their exact values prove nothing.
_FINEST_GRID = 1 << 12


def rational(number: Any) -> Rational:
    """The exact value of a NumPy scalar that is not NaN."""
    if not dtypes.is_float(number.dtype):
        return int(number)
    value = float(number)
    return Fraction(value) if math.isfinite(value) else INFINITY if value > 0 else -INFINITY


def as_float(number: Rational) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def extremes(dtype: DType) -> tuple[int, int]:
    if dtypes.is_float(dtype):
        return -INFINITY, INFINITY
    return (0, 1) if dtype == dtypes.bool_ else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _is_infinite(x: Affine) -> bool:
    return not -INFINITY < x.constant < INFINITY


class Arithmetic:
    """In one case. What is not affine becomes an uninterpreted function: a new variable, equal for equal arguments."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._applications: dict[Hashable, list[tuple[Sequence[Affine], Affine]]] = {}

    def recalled(self, function: Hashable, arguments: Sequence[Affine]) -> Affine | None:
        for earlier, result in self._applications.get(function, ()):
            if all(map(self._case.proves_equal, earlier, arguments)):
                return result
        return None

    def remembered(self, function: Hashable, arguments: Sequence[Affine], result: Affine) -> Affine:
        self._applications.setdefault(function, []).append((arguments, result))
        return result

    def anything(self, dtype: DType) -> Affine:
        return self._case.unknown(*extremes(dtype), integral=not dtypes.is_float(dtype))

    def apply(self, node: Node, operands: Sequence[Affine]) -> Affine:
        dtype = node.result.type.dtype
        if not any(x.terms for x in operands):
            return self._folded(node, [x.constant for x in operands]) or self.anything(dtype)
        if known := self.recalled(node, operands):
            return known
        exact = self._exact(node, operands)
        return self.remembered(node, operands, self.represented(exact, dtype) if exact else self.anything(dtype))

    def _folded(self, node: Node, numbers: Sequence[Rational]) -> Affine | None:
        types = [value.type.dtype for value in node.operands]
        with np.errstate(over="ignore"):
            arrays = [
                np.array(as_float(number) if dtypes.is_float(dtype) else int(number)).astype(dtype)
                for number, dtype in zip(numbers, types, strict=True)
            ]
        (result,) = evaluate(node.op, arrays, node.attrs)
        return None if result != result else Affine(rational(result[()]))

    def _exact(self, node: Node, operands: Sequence[Affine]) -> Affine | None:
        """The result before it is rounded to its type."""
        case, name, dtype = self._case, node.op.name, node.result.type.dtype
        x, y = operands[0], operands[-1]
        match name:
            case "less_equal":
                return Affine(int(case.decide(y - x)))
            case "less":
                return Affine(int(not case.decide(x - y)))
            case "equal" | "not_equal":
                return Affine(int(case.within(x - y, 0, 0) == (name == "equal")))
            case "maximum":
                return case.maximum(x, y)
            case "minimum":
                return case.minimum(x, y)
            case "add" | "subtract":
                y = y if name == "add" else -y
                return next(filter(_is_infinite, (x, y)), x + y)
            case _ if any(map(_is_infinite, operands)):
                return None
            case "cast" if dtype == dtypes.bool_:
                return Affine(int(not case.within(x, 0, 0)))
            case "stop_gradient" | "cast" if dtypes.is_float(dtype) or name == "stop_gradient":
                return x
            case "cast" | "trunc":
                return self._truncated(x)
            case "negative":
                return -x
            case "abs":
                return case.maximum(x, -x)
            case "floor":
                return case.floor(x)
            case "ceil":
                return -case.floor(-x)
            case "round":
                return self._nearest(x)
            case "multiply":
                return self.product(x, y)
            case "divide":
                return self._quotient(x, y)
            case "truncate_divide" | "fmod":
                return self._divided(x, y, wants_remainder=name == "fmod")
            case "bitwise_invert":
                return -x + sum(extremes(dtype))
            case "bitwise_xor" if dtype == dtypes.bool_:
                return case.maximum(x - y, y - x)
            case "bitwise_and" if not y.terms and y.constant >= 0 and int(y.constant + 1).bit_count() == 1:
                return x - case.floor(x * Fraction(1, y.constant + 1)) * (y.constant + 1)
            case "bitwise_left_shift" if not y.terms and 0 <= y.constant < 64:
                return x * (1 << int(y.constant))
            case "bitwise_right_shift" if not y.terms and 0 <= y.constant < 64:
                return case.floor(x * Fraction(1, 1 << int(y.constant)))
            case "sin" | "cos":
                return case.unknown(-1, 1, integral=False)
            case _ if name in _INCREASING:
                low, high = (self._folded(node, [end]) for end in case.region.bounds(x))
                return case.unknown(low.constant, high.constant, integral=False) if low and high else None
        return None

    def _truncated(self, x: Affine) -> Affine:
        if x.denominator == 1:
            return x
        return self._case.floor(x) if self._case.decide(x) else -self._case.floor(-x)

    def _nearest(self, x: Affine) -> Affine:
        """Ties go to the even neighbour."""
        case = self._case
        above = case.floor(x + Fraction(1, 2))
        is_tie = case.decide(above - x - Fraction(1, 2))
        return case.floor(above * Fraction(1, 2)) * 2 if is_tie else above

    def product(self, x: Affine, y: Affine) -> Affine:
        if not x.terms or not y.terms:
            return y * x.constant if y.terms else x * y.constant
        (low, high), (least, greatest) = self._case.region.bounds(x), self._case.region.bounds(y)
        if high - low < greatest - least:
            return self._scaled(y, low, high)
        return self._scaled(x, least, greatest)

    def _quotient(self, x: Affine, y: Affine) -> Affine | None:
        low, high = self._case.region.bounds(y) if y.terms else (y.constant, y.constant)
        return self._scaled(x, Fraction(1, high), Fraction(1, low)) if low * high > 0 else None

    def _scaled(self, x: Affine, low: Rational, high: Rational) -> Affine:
        """`x` times some number from `low` to `high`."""
        if low == high:
            return x * low
        case = self._case
        corners = [end * factor for end in case.interval(x) for factor in (low, high)]
        least, greatest = (x * low, x * high) if case.decide(x) else (x * high, x * low)
        result = case.defined(min(corners), max(corners), integral=False)
        case.assume(result - least, greatest - result)
        return result

    def _divided(self, x: Affine, y: Affine, *, wants_remainder: bool) -> Affine | None:
        """Division that rounds towards zero."""
        case = self._case
        if not y.terms and y.constant:
            quotient = self._truncated(x * Fraction(1, y.constant))
            return x - quotient * y.constant if wants_remainder else quotient
        if not case.decide(x):
            return None
        if not case.decide(x - y):
            return x if wants_remainder else Affine(0)
        if not wants_remainder or not case.decide(y - 1):
            return None
        remainder = case.defined(0, case.interval(y)[1], integral=x.denominator == y.denominator == 1)
        case.assume(remainder, (remainder - y).violated(), x - y - remainder)
        return remainder

    def represented(self, x: Affine, dtype: DType) -> Affine:
        """What is left of an exact result in an element type."""
        case = self._case
        if dtypes.is_float(dtype):
            return x if _is_infinite(x) else self._rounded(x, dtype)
        if not case.within(x, *extremes(dtype)):
            return self.anything(dtype)
        return x if x.denominator == 1 else case.floor(x)

    def _rounded(self, x: Affine, dtype: DType) -> Affine:
        case, info, grid = self._case, ml_dtypes.finfo(dtype), x.denominator  # type: ignore[no-untyped-call]
        whole_numbers, greatest = 2 << int(info.nmant), Fraction(float(info.max))
        if not x.terms and -greatest <= x.constant <= greatest:
            return Affine(rational(dtype.type(float(x.constant))))
        if grid and grid <= _FINEST_GRID:
            reach = Fraction(whole_numbers, grid)
            if grid.bit_count() == 1 and case.within(x, -reach, reach):
                return x
            if grid.bit_count() > 1 and case.within(x, -reach / 2, reach / 2):
                # A whole number stays as it is, and any other moves by less than half the distance to the next.
                error = Fraction(1, 2 * grid)
                is_whole = case.decide((whole := case.floor(x)) - x)
                return whole if is_whole else x + case.unknown(-error, error, integral=False)
        if case.within(x, -greatest, greatest):
            return self._scaled(x, 1 - Fraction(1, whole_numbers), 1 + Fraction(1, whole_numbers))
        return case.unknown(greatest, INFINITY, integral=False) * (1 if case.decide(x) else -1)
