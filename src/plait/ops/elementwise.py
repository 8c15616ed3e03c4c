"""Element-wise operators. Each is one row here, and its scalar code in `plait.lowering.scalar_code`."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from plait.errors import DTypeError
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array, DType
from plait.ir.graph import TensorType
from plait.ir.sizes import Expr, Size
from plait.ops.folding import boxed
from plait.ops.origins import complain
from plait.ops.primitive import (
    ANY,
    BITS,
    FLOAT,
    INTEGER,
    NUMBER,
    Accuracy,
    Example,
    Primitive,
    Sample,
    example,
)
from plait.ops.shapes import broadcast_together
from plait.ops.sources import TensorLike, asarray
from plait.ops.tensor import Tensor
from plait.ops.tracing import apply


class Elementwise(Primitive):
    """An operator on operands of one shape. Calling it promotes and broadcasts them first."""

    aligned = True

    def __init__(
        self,
        name: str,
        arity: int,
        kinds: str,
        function: Callable[..., Any],
        *,
        symbolic: Callable[..., Size | None] | None = None,
        predicate: bool = False,
        rounds: bool = False,
        domain: tuple[float, float] = (-3, 3),
    ) -> None:
        super().__init__(name)
        self.arity, self.kinds, self.predicate, self.domain = arity, kinds, predicate, domain
        self.accuracy = Accuracy.ROUNDING if rounds else Accuracy.EXACT
        self._function, self._symbolic = function, symbolic

    def __call__(self, *operands: TensorLike) -> Tensor:
        if len(operands) != self.arity:
            raise TypeError(f"{self.name} takes {self.arity} arguments, but got {len(operands)}")
        tensors = promoted(*operands)
        if self.kinds == FLOAT and not dtypes.is_float(tensors[0].dtype):
            tensors = [astype(x, dtypes.float32) for x in tensors]
        return apply(self, *broadcast_together(self.name, *tensors))

    def infer(self, *operands: TensorType) -> TensorType:
        self.check_kind(*operands)
        assert len(operands) == self.arity and len({type.shape for type in operands}) == 1
        return TensorType(dtypes.bool_, operands[0].shape) if self.predicate else operands[0]

    def reference(self, *operands: Array) -> Array:
        dtype = operands[0].dtype
        result = self._function(*(x.astype(dtypes.working(dtype), copy=False) for x in operands))
        return np.asarray(result).astype(dtypes.bool_ if self.predicate else dtype, copy=False)

    def on_sizes(self, *operands: Array) -> Array | None:  # type: ignore[override]
        if self._symbolic is None:
            return None
        results = [self._symbolic(*row) for row in zip(*(boxed(x).flat for x in operands), strict=True)]
        return None if None in results else boxed(results).reshape(operands[0].shape)

    def examples(self) -> Sequence[Example]:
        return [example(self, *[Sample((3, 37), *self.domain)] * self.arity)]


class Cast(Elementwise):
    """Floats round to nearest, or to integers towards zero, saturating and with NaN as 0. Integers wrap."""

    def infer(self, x: TensorType, *, dtype: DType) -> TensorType:  # type: ignore[override]
        return TensorType(dtype, x.shape)

    def reference(self, x: Array, *, dtype: DType) -> Array:  # type: ignore[override]
        x = x.astype(dtypes.working(x.dtype), copy=False)
        if dtypes.is_float(x.dtype) and dtypes.is_integer(dtype):
            low, high = dtypes.limits(dtype)
            whole = np.where((x > low) & (x < high + 1), x, 0).astype(dtype)
            return np.where(x <= low, dtype.type(low), np.where(x >= high + 1, dtype.type(high), whole))
        return x.astype(dtypes.working(dtype), copy=False).astype(dtype, copy=False)

    def on_sizes(self, x: Array, *, dtype: DType) -> Array | None:  # type: ignore[override]
        return x if dtype in (dtypes.int32, dtypes.int64) else None

    def examples(self) -> Sequence[Example]:
        def to_each(x: Tensor) -> list[Tensor]:
            names = ("bool", "int8", "uint16", "int32", "uint64", "float16", "bfloat16", "float32", "float64")
            return [astype(x, name) for name in names]

        return [example(to_each, Sample((37,), -300, 300))]


class Where(Elementwise):
    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:  # type: ignore[override]
        if condition.dtype != dtypes.bool_:
            raise complain("where", "a boolean condition", condition, kind=DTypeError)
        assert a == b and condition.shape == a.shape
        return a

    def reference(self, *operands: Array) -> Array:
        return np.asarray(np.where(*operands))

    def examples(self) -> Sequence[Example]:
        return [example(where, Sample((3, 37), dtype="bool"), (3, 37), (37,))]


def _divide_towards_zero(a: Array, b: Array) -> Array:
    # Dividing by 0 gives 0, and the least integer over -1 gives itself, as in NumPy.
    result: Array = (a - np.fmod(a, b)) // b
    return result


def _divide_sizes(a: Size, b: Size) -> Size | None:
    return sizes.maximum(a, 0) // b - sizes.maximum(-a, 0) // b if sizes.never_negative(b) else None


def _remainder_of_sizes(a: Size, b: Size) -> Size | None:
    quotient = _divide_sizes(a, b)
    return None if quotient is None or b == 0 else a - b * quotient


def _power(base: Array, exponent: Array) -> Any:
    if dtypes.is_float(base.dtype):
        return np.power(base, exponent)
    # A negative power is a fraction, which is cut to 0 unless the base is 1 or -1.
    result = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, result)


def _negated(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


_erf = np.vectorize(math.erf, otypes=[np.float64])
_POSITIVE = (0.1, 3)
_row = Elementwise

negative = _row("negative", 1, NUMBER, np.negative, symbolic=operator.neg)
abs = _row("abs", 1, NUMBER, np.abs, symbolic=lambda a: sizes.maximum(a, -a))
floor = _row("floor", 1, NUMBER, np.floor)
ceil = _row("ceil", 1, NUMBER, np.ceil)
trunc = _row("trunc", 1, NUMBER, np.trunc)
round = _row("round", 1, NUMBER, np.round)
sqrt = _row("sqrt", 1, FLOAT, np.sqrt, domain=_POSITIVE)
exp = _row("exp", 1, FLOAT, np.exp, rounds=True)
expm1 = _row("expm1", 1, FLOAT, np.expm1, rounds=True)
log = _row("log", 1, FLOAT, np.log, rounds=True, domain=_POSITIVE)
log1p = _row("log1p", 1, FLOAT, np.log1p, rounds=True, domain=(-0.9, 3))
tanh = _row("tanh", 1, FLOAT, np.tanh, rounds=True)
erf = _row("erf", 1, FLOAT, _erf, rounds=True)
sin = _row("sin", 1, FLOAT, np.sin, rounds=True)
cos = _row("cos", 1, FLOAT, np.cos, rounds=True)

add = _row("add", 2, NUMBER, np.add, symbolic=operator.add)
subtract = _row("subtract", 2, NUMBER, np.subtract, symbolic=operator.sub)
multiply = _row("multiply", 2, NUMBER, np.multiply, symbolic=operator.mul)
divide = _row("divide", 2, FLOAT, np.divide, domain=_POSITIVE)
truncate_divide = _row(
    "truncate_divide", 2, INTEGER, _divide_towards_zero, symbolic=_divide_sizes, domain=(-9, 9)
)
fmod = _row("fmod", 2, NUMBER, np.fmod, symbolic=_remainder_of_sizes, domain=(-9, 9))
pow = _row("pow", 2, NUMBER, _power, rounds=True, domain=_POSITIVE)
maximum = _row("maximum", 2, ANY, np.maximum, symbolic=sizes.maximum)
minimum = _row("minimum", 2, ANY, np.minimum, symbolic=sizes.minimum)

equal = _row("equal", 2, ANY, np.equal, symbolic=sizes.equal, predicate=True)
not_equal = _row(
    "not_equal", 2, ANY, np.not_equal, symbolic=lambda a, b: _negated(sizes.equal(a, b)), predicate=True
)
less = _row("less", 2, ANY, np.less, symbolic=lambda a, b: sizes.at_most(a + 1, b), predicate=True)
less_equal = _row("less_equal", 2, ANY, np.less_equal, symbolic=sizes.at_most, predicate=True)

bitwise_invert = _row("bitwise_invert", 1, BITS, np.invert)
bitwise_and = _row("bitwise_and", 2, BITS, np.bitwise_and)
bitwise_or = _row("bitwise_or", 2, BITS, np.bitwise_or)
bitwise_xor = _row("bitwise_xor", 2, BITS, np.bitwise_xor)
bitwise_left_shift = _row("bitwise_left_shift", 2, INTEGER, np.left_shift, domain=(-2, 70))
bitwise_right_shift = _row("bitwise_right_shift", 2, INTEGER, np.right_shift, domain=(-2, 70))

CAST = Cast("cast", 1, ANY, np.asarray)
WHERE = Where("where", 3, ANY, np.where, symbolic=lambda condition, a, b: a if condition else b)


def promoted(*operands: TensorLike) -> list[Tensor]:
    """The operands in one element type. A Python number or a size takes the type of the tensors beside it."""
    weak = [type(x) in (bool, int, float) or isinstance(x, Expr) for x in operands]
    given = [x if is_weak else asarray(x) for x, is_weak in zip(operands, weak, strict=True)]
    dtype = reduce(dtypes.promote, (x.dtype for x in given if isinstance(x, Tensor)), dtypes.bool_)
    if not dtypes.is_float(dtype) and builtins.any(type(x) is float for x in operands):
        dtype = dtypes.float32
    elif dtype == dtypes.bool_ and builtins.any(
        isinstance(x, int | Expr) and type(x) is not bool for x in operands
    ):
        dtype = dtypes.int64
    return [asarray(x, dtype) for x in given]


def astype(x: Tensor, dtype: Any) -> Tensor:
    """`x` in another element type."""
    dtype = dtypes.as_dtype(dtype)
    return x if x.dtype == dtype else apply(CAST, x, dtype=dtype)


def widened(x: Tensor) -> Tensor:
    """`x` in the type in which its arithmetic is done, so that several steps round only once."""
    return astype(x, dtypes.working(x.dtype))


def where(condition: TensorLike, a: TensorLike, b: TensorLike) -> Tensor:
    """`a` where `condition` holds, and `b` elsewhere."""
    return apply(WHERE, *broadcast_together("where", asarray(condition), *promoted(a, b)))


def greater(a: TensorLike, b: TensorLike) -> Tensor:
    return less(b, a)


def greater_equal(a: TensorLike, b: TensorLike) -> Tensor:
    return less_equal(b, a)


def isnan(x: Tensor) -> Tensor:
    return not_equal(x, x)


def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1, and NaN for NaN."""
    return where(isnan(x), x, astype(x > 0, x.dtype) - astype(x < 0, x.dtype))


def clip(x: Tensor, low: TensorLike | None = None, high: TensorLike | None = None) -> Tensor:
    """`x` held between two bounds. If they cross, the upper one wins."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _rounds_the_other_way(rest: Tensor, divisor: Tensor) -> Tensor:
    return not_equal(rest, 0) & not_equal(rest < 0, divisor < 0)


def remainder(a: TensorLike, b: TensorLike) -> Tensor:
    """Python's `%`: the result has the sign of `b`."""
    a, b = promoted(a, b)
    rest = fmod(a, b)
    return where(_rounds_the_other_way(rest, b), rest + b, rest)


def floor_divide(a: TensorLike, b: TensorLike) -> Tensor:
    """Python's `//`."""
    a, b = promoted(a, b)
    if dtypes.is_float(a.dtype):
        return floor(a / b)
    return truncate_divide(a, b) - astype(_rounds_the_other_way(fmod(a, b), b), a.dtype)
