"""Element-wise arithmetic, elementary functions, comparisons and logic."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from plait import ops
from plait.errors import DTypeError
from plait.formats.onnx.narrow import numbers
from plait.formats.source.arguments import chosen, require_one_type, rounding_once
from plait.formats.source.converters import Converter, converts
from plait.formats.source.values import AnyTensor
from plait.ir import dtypes
from plait.ops import Tensor, trigonometry

Binary = Callable[[Tensor, Tensor], Tensor]


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if dtypes.is_float(a.dtype) else ops.truncate_divide(a, b)


def _logical(operation: str, x: Tensor) -> Tensor:
    if x.dtype != dtypes.bool_:
        raise ops.complain(operation, "booleans", x.type, kind=DTypeError)
    return x


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": ops.abs,
    "BitwiseNot": ops.bitwise_invert,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Erf": lambda x: ops.erf(x).astype(x.dtype),
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Neg": ops.negative,
    "Not": lambda x: ~_logical("Not", x),
    "Reciprocal": lambda x: 1 / x,
    "Round": ops.round,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sqrt": ops.sqrt,
    "Tanh": ops.tanh,
}
_BINARY: dict[str, Binary] = {
    "Add": ops.add,
    "And": lambda a, b: _logical("And", a) & b,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Div": _divide,
    "Equal": ops.equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Mul": ops.multiply,
    "Or": lambda a, b: _logical("Or", a) | b,
    "Sub": ops.subtract,
    "Xor": lambda a, b: _logical("Xor", a) ^ b,
}
_VARIADIC: dict[str, Binary] = {"Max": ops.maximum, "Min": ops.minimum, "Sum": ops.add}


def _lined_up(a: Tensor, b: Tensor, broadcast: int, axis: int | None) -> Tensor:
    """Before opset 7, `axis` says where the axes of `b` begin among those of `a`."""
    if not broadcast or axis is None:
        return b
    trailing = a.ndim - ops.normalize_axis("broadcast", axis, a) - b.ndim
    return ops.reshape(b, (*b.shape, *(1,) * trailing))


def _unary(function: Callable[[Tensor], Tensor]) -> Converter:
    return lambda x: function(x)


def _binary(name: str, function: Binary) -> Converter:
    def converter(a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
        require_one_type(name, a, b)
        return function(a, _lined_up(a, b, broadcast, axis))

    return converter


def _variadic(name: str, function: Binary) -> Converter:
    def converter(*operands: Tensor) -> Tensor:
        require_one_type(name, *operands)
        return reduce(function, operands)

    return converter


for _name in _UNARY:
    converts(_name)(_unary(_UNARY[_name]))
for _name in _BINARY:
    converts(_name)(_binary(_name, _BINARY[_name]))
for _name in _VARIADIC:
    converts(_name)(_variadic(_name, _VARIADIC[_name]))
for _name in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan"):
    converts(_name)(rounding_once(getattr(trigonometry, _name.lower())))


@converts("Mean")
def mean(*operands: Tensor) -> Tensor:
    require_one_type("Mean", *operands)
    return (reduce(ops.add, map(ops.widened, operands)) / len(operands)).astype(operands[0].dtype)


@converts("Pow")
def power(base: Tensor, exponent: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
    exponent = _lined_up(base, exponent, broadcast, axis)
    if dtypes.is_float(exponent.dtype):
        wide = ops.widened(base) if dtypes.is_float(base.dtype) else base.astype(dtypes.float64)
        return ops.narrowed(ops.pow(wide, exponent), base.dtype)
    if dtypes.is_float(base.dtype):
        return ops.narrowed(_float_to_integer(ops.widened(base), exponent), base.dtype)
    return _integer_to_integer(base, exponent).astype(base.dtype)


def _float_to_integer(base: Tensor, exponent: Tensor) -> Tensor:
    """A float rounds a huge exponent to an even number, so the sign must come from the integer."""
    rounded = exponent.astype(base.dtype)
    is_huge = abs(rounded) >= 2.0 ** (np.finfo(base.dtype).nmant + 1)
    if (known := ops.known(is_huge)) is not None and not known.any():
        return ops.pow(base, rounded)
    mirrored = is_huge & ((base < 0) | (1 / base < 0))  # The quotient tells -0 from 0.
    power = ops.pow(ops.where(mirrored, -base, base), rounded)
    return ops.where(mirrored & ((exponent & 1) == 1), -power, power)


def _integer_to_integer(base: Tensor, exponent: Tensor) -> Tensor:
    """The exponent may not fit the type of the base. Products wrap alike in 64 bits and in fewer."""
    if base.dtype == exponent.dtype:
        return ops.pow(base, exponent)
    common = dtypes.uint64 if exponent.dtype == dtypes.uint64 else dtypes.int64
    return ops.pow(base.astype(common), exponent.astype(common))


@converts("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    require_one_type("Mod", a, b)
    if chosen("Mod", "fmod", str(fmod), ("0", "1")) == "1":
        return ops.fmod(a, b)
    rest = ops.remainder(a, b)
    # Even a zero takes the sign of the divisor.
    return ops.where(rest == 0, ops.sign(b) * 0, rest) if dtypes.is_float(a.dtype) else rest


@converts("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    require_one_type("BitShift", x, amount)
    left = chosen("BitShift", "direction", direction, ("LEFT", "RIGHT")) == "LEFT"
    return x << amount if left else x >> amount


@converts("IsNaN")
def is_nan(x: AnyTensor) -> Tensor:
    return ops.isnan(numbers(x))


@converts("IsInf")
def is_inf(x: AnyTensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = numbers(x)
    return ((x == -np.inf) & bool(detect_negative)) | ((x == np.inf) & bool(detect_positive))


@converts("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    require_one_type("Where", a, b)
    return ops.where(condition, a, b)


@converts("Clip")
def clip_by_attributes(x: Tensor, *, min: float | None = None, max: float | None = None) -> Tensor:
    return ops.clip(x, min, max).astype(x.dtype)


@converts("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    bounds = [None if bound is None else ops.reshape(bound, ()).astype(x.dtype) for bound in (low, high)]
    return ops.clip(x, *bounds)
