"""Element-wise operators. Where ONNX leaves a result open, the file spells out the one that plait gives."""

import math
from collections.abc import Callable

import numpy as np

from plait import ops
from plait.formats.onnx.export.steps import Wire
from plait.formats.onnx.export.table import Rule, writes
from plait.formats.onnx.export.writer import Writer
from plait.formats.source.element_types import element_code
from plait.ir import dtypes
from plait.ir.dtypes import DType
from plait.ir.graph import Node

#: Takes the writer, the operands and the node's attributes.
Formula = Callable[..., Wire]


def _broadcasting(formula: Formula) -> Rule:
    """ONNX broadcasts by itself, so repeated operands are used as they were before they were repeated."""

    def rule(w: Writer, node: Node, *operands: Wire) -> Wire:
        whole = node.types[0].shape
        wires, shapes = zip(*(w.repeats.get(x, (x, whole)) for x in operands), strict=True)
        shape = tuple(1 if all(s[axis] == 1 for s in shapes) else n for axis, n in enumerate(whole))
        if shape != whole:
            return w.expand(formula(w, *wires, **node.attrs), shape, whole)
        # A repeated operand may lack leading ones, so one that is not repeated has to give the rank.
        if whole[:1] == (1,) and all(x in w.repeats for x in operands):
            wires = (operands[0], *wires[1:])
        return formula(w, *wires, **node.attrs)

    return rule


def _standard(op_type: str, on_booleans: str | None = None) -> Formula:
    return lambda w, *xs: w.op(on_booleans if on_booleans and xs[0].dtype == dtypes.bool_ else op_type, *xs)


def _on_floats(formula: Formula) -> Formula:
    return lambda w, x: formula(w, x) if dtypes.is_float(x.dtype) else x


def _rounding_once(formula: Formula) -> Formula:
    return lambda w, *xs: w.cast(formula(w, *(w.cast(x, dtypes.working(x.dtype)) for x in xs)), xs[0].dtype)


def _trunc(w: Writer, x: Wire) -> Wire:
    return w.where(w.op("Less", x, 0), w.op("Ceil", x), w.op("Floor", x))


def _has_minus(w: Writer, x: Wire) -> Wire:
    """True for -0 too, whose reciprocal is negative."""
    return w.op("Less", w.op("Add", x, w.op("Div", 1, x)), 0)


def _atan2(w: Writer, y: Wire, x: Wire) -> Wire:
    one = w.wire(1, x.dtype)
    up, right = (w.where(_has_minus(w, side), -1, one) for side in (y, x))
    # Two zeros or two infinities have no quotient.
    diagonal = w.where(w.op("Equal", x, 0), 0, w.op("Mul", up, right))
    slope = w.where(w.op("Equal", w.op("Abs", y), w.op("Abs", x)), diagonal, w.op("Div", y, x))
    return w.op("Add", w.op("Atan", slope), w.where(_has_minus(w, x), w.op("Mul", up, math.pi), 0))


def _safe_divisor(w: Writer, b: Wire) -> Wire:
    """1 in place of 0 and -1, at either of which a division can end the process."""
    if b.array is not None and b.array.ndim == 0 and b.array > 0:
        return b
    risky = w.op("Equal", b, 0)
    if b.dtype.kind == "i":
        risky = w.op("Or", risky, w.op("Equal", b, -1))
    return w.where(risky, 1, b)


def _truncate_divide(w: Writer, a: Wire, b: Wire) -> Wire:
    safe = _safe_divisor(w, b)
    quotient = w.op("Div", a, safe)
    return quotient if safe is b else w.where(w.op("Equal", safe, b), quotient, w.op("Mul", a, b))


def _fmod(w: Writer, a: Wire, b: Wire) -> Wire:
    if dtypes.is_float(a.dtype):
        return w.op("Mod", a, b, fmod=1)
    # onnxruntime's Mod would take integers through floats.
    safe = _safe_divisor(w, b)
    return w.op("Sub", a, w.op("Mul", w.op("Div", a, safe), safe))


def _shift(w: Writer, x: Wire, count: Wire, direction: str) -> Wire:
    """A logical shift. A count outside the type's width shifts every bit out."""
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    count = w.cast(count, unsigned)
    shifted = w.op("BitShift", w.cast(x, unsigned), count, direction=direction)
    return w.where(w.op("Less", count, 8 * unsigned.itemsize), w.cast(shifted, x.dtype), 0)


def _right_shift(w: Writer, x: Wire, count: Wire) -> Wire:
    if x.dtype.kind == "u":
        return _shift(w, x, count, "RIGHT")
    signs = w.op("Neg", w.cast(w.op("Less", x, 0), x.dtype))
    return w.op("BitwiseXor", _shift(w, w.op("BitwiseXor", x, signs), count, "RIGHT"), signs)


def _cast(w: Writer, x: Wire, *, dtype: DType) -> Wire:
    if not (dtypes.is_float(x.dtype) and dtypes.is_integer(dtype)):
        return w.cast(x, dtype)
    x, (low, high) = w.cast(x, dtypes.working(x.dtype)), dtypes.limits(dtype)
    floored = w.where(w.op("Equal", x, x), w.op("Max", x, low), 0)
    return w.where(w.op("Less", floored, float(high + 1)), w.cast(floored, dtype), high)


def _bitcast(w: Writer, x: Wire, *, dtype: DType) -> Wire:
    """Between integers a cast keeps the bits too, and needs no late opset."""
    if dtypes.is_float(x.dtype) or dtypes.is_float(dtype):
        return w.plain("BitCast", x, dtype=dtype, to=element_code(dtype))
    return w.cast(x, dtype)


_NAMESAKES = (ops.abs, ops.sqrt, ops.exp, ops.log, ops.tanh, ops.erf, ops.sin, ops.cos, ops.add, ops.pow)
_FORMULAS: dict[str, Formula] = {
    **{op.name: _standard(op.name.capitalize()) for op in _NAMESAKES},
    "negative": _standard("Neg"),
    "floor": _on_floats(_standard("Floor")),
    "ceil": _on_floats(_standard("Ceil")),
    "round": _on_floats(_standard("Round")),
    "trunc": _on_floats(_trunc),
    "atan2": _rounding_once(_atan2),
    "subtract": _standard("Sub"),
    "multiply": _standard("Mul"),
    "divide": _standard("Div"),
    "truncate_divide": _truncate_divide,
    "fmod": _fmod,
    "maximum": _standard("Max", "Or"),
    "minimum": _standard("Min", "And"),
    "equal": _standard("Equal"),
    "not_equal": lambda w, a, b: w.op("Not", w.op("Equal", a, b)),
    "less": _standard("Less"),
    "less_equal": _standard("LessOrEqual"),
    "bitwise_invert": _standard("BitwiseNot", "Not"),
    "bitwise_and": _standard("BitwiseAnd", "And"),
    "bitwise_or": _standard("BitwiseOr", "Or"),
    "bitwise_xor": _standard("BitwiseXor", "Xor"),
    "bitwise_left_shift": lambda w, x, count: _shift(w, x, count, "LEFT"),
    "bitwise_right_shift": _right_shift,
    "cast": _cast,
    "bitcast": _bitcast,
    "where": lambda w, condition, a, b, masks=False: w.where(condition, a, b),
}
for _name, _formula in _FORMULAS.items():
    writes(_name)(_broadcasting(_formula))


@writes("relu", "sigmoid", "softplus")
def activation(w: Writer, node: Node, x: Wire) -> Wire | None:
    if not dtypes.is_float(x.dtype) or (x.dtype == dtypes.float64 and node.op is ops.softplus):
        return None
    return w.op(node.op.name.capitalize(), x)


@writes("gelu")
def gelu(w: Writer, node: Node, x: Wire) -> Wire | None:
    if x.dtype == dtypes.float64 or w.opset < 20:
        return None
    return w.op("Gelu", x, approximate="tanh" if node.attrs.get("approximate") else "none")
