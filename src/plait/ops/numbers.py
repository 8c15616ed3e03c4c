"""Python numbers that `jit` has made inputs of its code.

Such a number is a weak tensor, and arithmetic on it is done in 64 bits. Python's integers never wrap and its
divisions may raise, so the arithmetic is also noted on a tape. Before each call the tape is run in Python, and the code
serves only those numbers for which both agree, and which lead each `if` the way that it went in the trace.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from plait.ir import assumptions, dtypes, sizes
from plait.ir.sizes import Expr, Size, Symbol
from plait.ops import elementwise
from plait.ops.checks import GREATEST_SIZE
from plait.ops.elementwise import number_kind
from plait.ops.linear import matmul
from plait.ops.sources import TensorLike, asarray, with_number
from plait.ops.tensor import Tensor
from plait.ops.tracing import Trace, current_trace, within

_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "pow": operator.pow,
    "negative": operator.neg,
    "abs": operator.abs,
    "bitwise_invert": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}
#: What each of Python's operators does to tensors.
by_operator: dict[str, Callable[..., Tensor]] = {name: getattr(elementwise, name) for name in _IN_PYTHON}
by_operator["matmul"] = matmul
_LOGICAL = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert")
_LEAST, _GREATEST = dtypes.limits(dtypes.int64)


class Number(NamedTuple):
    """What a weak tensor stands for: an input of a tape, or the result of one of its steps."""

    tape: Tape
    position: int

    def require_within(self, low: float, high: float) -> None:
        self.tape.bounds.append((self.position, low, high))

    def is_true(self) -> bool:
        """What it is in the call that is traced, and must be in any other that the code serves."""
        truth = self.tape.record(bool, [self])
        answer = self.tape.value_now(truth)
        truth.require_within(answer, answer)
        return bool(answer)


class Tape:
    """The arithmetic that `trace` does on the numbers of its call, in which the sizes are as `bound` says."""

    def __init__(self, trace: Trace | None, numbers: Sequence[float], bound: Mapping[Symbol, Size]) -> None:
        self.trace, self._numbers, self._bound = trace, numbers, bound
        self._steps: list[tuple[Callable[..., Any], Sequence[Number | Size | float]]] = []
        self.bounds: list[tuple[int, float, float]] = []

    def closed(self) -> Tape:
        """Lets go of the trace."""
        self.trace = None
        return self

    def record(self, function: Callable[..., Any], operands: Sequence[Number | Size | float]) -> Number:
        self._steps.append((function, operands))
        return Number(self, len(self._numbers) + len(self._steps) - 1)

    def value_now(self, number: Number) -> float:
        operands = (x for _, given in self._steps for x in given)
        if unknown := sizes.symbols_in(x for x in operands if isinstance(x, Expr)) - self._bound.keys():
            raise assumptions.unknown(min(unknown, key=str))
        return self._run(self._numbers, self._bound)[number.position]

    def agrees(self, numbers: Sequence[float], bound: Mapping[Symbol, Size]) -> bool:
        """Whether the code computes what Python would from these numbers, and these values of the sizes."""
        try:
            values = self._run(numbers, bound)
        except (ArithmeticError, TypeError, ValueError):
            return False
        fits = all(type(x) is float or (isinstance(x, int) and _LEAST <= x <= _GREATEST) for x in values)
        return fits and all(low <= values[position] <= high for position, low, high in self.bounds)

    def _run(self, numbers: Sequence[float], bound: Mapping[Symbol, Size]) -> list[float]:
        values = list(numbers)
        for function, operands in self._steps:
            values.append(
                function(*[values[x.position] if type(x) is Number else _evaluated(x, bound) for x in operands])
            )
        return values


def _evaluated(operand: Any, bound: Mapping[Symbol, Size]) -> Any:
    """A size that only the run decides is taken at its greatest."""
    if not isinstance(operand, Expr):
        return operand
    return sizes.substitute(operand, {symbol: bound.get(symbol, GREATEST_SIZE) for symbol in operand.symbols})


def between_numbers(name: str, *operands: TensorLike) -> Tensor:
    """Applies an operator. Between Python numbers it works in 64 bits, and gives another, as Python would."""
    function = by_operator[name]
    kinds = [number_kind(x) for x in operands]
    if None in kinds or (name in _LOGICAL and set(kinds) == {"b"}):
        return function(*operands)
    dtype = dtypes.float64 if "f" in kinds or name == "divide" else dtypes.int64
    exponent = operands[-1]
    if name == "pow" and dtype == dtypes.int64 and not (type(exponent) is int and exponent >= 0):
        # The type of the result hangs on the sign of the exponent, so that has to be known.
        dtype = dtypes.float64 if int(exponent) < 0 else dtype
    noted: list[Any] = [x._number if isinstance(x, Tensor) else x for x in operands]
    tape = next(x.tape for x in noted if isinstance(x, Number))
    # In the outermost trace, the result outlives any loop or branch in which it is made, as a Python number would.
    with within(tape.trace if not any(isinstance(x, Expr) for x in operands) and tape.trace else current_trace()):
        result = function(*(asarray(x, dtype) for x in operands))
    return with_number(result, tape.record(_IN_PYTHON[name], noted))
