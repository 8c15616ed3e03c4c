"""A finite bias hides a key only while the scores do not outweigh it. A stream checks that as it runs.

It never computes the scores of hidden keys. Interval arithmetic bounds them, from the extremes that their
operands have had so far, and a product of queries and keys by the Cauchy-Schwarz inequality.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from typing import NamedTuple

from plait import ops
from plait.errors import UnsupportedError
from plait.ir import dtypes, sizes
from plait.ir.graph import Node, Value
from plait.ops import Complaint, Tensor
from plait.ops.axes import touched
from plait.ops.elementwise import WHERE
from plait.ops.linear import MATMUL
from plait.ops.sources import floating
from plait.transforms.streaming.arithmetic import as_float
from plait.transforms.streaming.elements import Elements
from plait.transforms.streaming.masks import NEGLIGIBLE, Band
from plait.transforms.streaming.polyhedra import Affine, Case, TooManyCasesError, cases
from plait.transforms.streaming.probing import Probe
from plait.transforms.streaming.signals import Frames, Signal, refusal
from plait.transforms.streaming.step import Step

# Stands in for infinity, whose product with a bound of zero would be NaN.
_HUGE = 1e100
# Every element of the result lies between the least and the greatest of the operands.
_SELECTING = {
    *("reshape", "transpose", "broadcast", "retype", "slice", "concat", "cast", "stop_gradient"),
    *("maximum", "minimum", "max", "min", "mean", "relu", "gelu"),
}
_SATURATING = {"tanh", "erf", "sin", "cos", "sigmoid"}
_INCREASING: dict[str, Callable[[Tensor], Tensor]] = {
    "exp": ops.exp,
    "expm1": ops.expm1,
    "softplus": ops.softplus,
    "ceil": ops.ceil,
    "floor": ops.floor,
}
_OUTWEIGHED = Complaint(
    "to stream, attention",
    "scores that cannot outweigh the finite bias of its mask",
    ("some that may, or a query whose keys are all hidden. Hide keys with -inf",),
    UnsupportedError,
)


class _Interval(NamedTuple):
    """Two float64 scalars, with zero between them."""

    low: Tensor
    high: Tensor

    @property
    def magnitude(self) -> Tensor:
        return ops.maximum(-self.low, self.high)


def _hull(*ends: Tensor | float) -> _Interval:
    numbers = [ops.asarray(end, dtypes.float64) for end in (0.0, *ends)]
    low, high = reduce(ops.minimum, numbers), reduce(ops.maximum, numbers)
    return _Interval(ops.maximum(low, -_HUGE), ops.minimum(high, _HUGE))


def _product(a: _Interval, b: _Interval) -> _Interval:
    return _hull(*(x * y for x in a for y in b))


def may_leak(band: Band) -> bool:
    return any(ceiling > -math.inf for _, ceiling in band.ceilings)


class Leaks:
    def __init__(self, step: Step, probe: Probe, signals: Mapping[Value, Signal]) -> None:
        self._step, self._probe, self._signals = step, probe, signals
        self._interval = cache(self._bound)

    def forbid(self, band: Band, rivals: Sequence[Value], peaks: Tensor) -> None:
        """`peaks` has the greatest score of each new query. `rivals` are the terms that are added to the bias."""
        *shorter, (_, last) = band.ceilings
        hidden = ops.asarray(last, dtypes.float64)
        for length, ceiling in reversed(shorter):
            hidden = ops.where(ops.asarray(self._step.length) <= length, ceiling, hidden)
        for term in rivals:
            hidden = hidden + self._interval(term).high
        least_peak = -self._step.running_maximum(-peaks)
        self._step.forbid((hidden > -math.inf) & (hidden >= least_peak - NEGLIGIBLE), _OUTWEIGHED)

    def _is_series(self, value: Value) -> bool:
        """Whether the steps can afford to see every element of it."""
        return sum(not time.uniform for time in self._signals[value].times) < 2

    def _greatest(self, value: Value, function: Callable[[Tensor], Tensor]) -> Tensor:
        """The greatest element that a function has made of the frames of a series so far, or else zero."""
        step, signal = self._step, self._signals[value]
        frames = [Frames(0, 1) if time.uniform else step.newest(signal, time) for time in signal.times]
        results = function(ops.widened(floating(signal.read(*frames))))
        for time, new in zip(signal.times, frames, strict=True):
            if not time.uniform:
                return step.running_maximum(step.masked(results, time, new, 0))
        return ops.maximum(ops.max(results).astype(dtypes.float64), 0)

    def _observed(self, value: Value, function: Callable[[Tensor], Tensor] = lambda x: x) -> _Interval:
        return _hull(-self._greatest(value, lambda x: -function(x)), self._greatest(value, function))

    def _norm(self, value: Value, axis: int) -> Tensor:
        if not self._is_series(value):
            return self._interval(value).magnitude * ops.sqrt(ops.asarray(value.type.shape[axis], dtypes.float64))
        return ops.sqrt(self._greatest(value, lambda x: ops.sum(x * x, axis, keepdims=True)))

    def _bound(self, value: Value) -> _Interval:
        node, name = value.node, value.node.op.name
        if self._is_series(value):
            return self._observed(value)
        if self._probe.can_compute(value):
            return self._proved(value)
        if name in _SATURATING:
            return _hull(-1, 1)
        if node.op is MATMUL:
            bound = self._norm(node.operands[0], -1) * self._norm(node.operands[1], -2)
            return _hull(-bound, bound)
        if node.op is ops.divide and self._is_series(node.operands[1]):
            return _product(self._interval(node.operands[0]), self._observed(node.operands[1], lambda x: 1 / x))
        sources = node.operands[1:] if node.op is WHERE else node.operands[:1] if name == "take" else node.operands
        if value.type.dtype == dtypes.bool_:
            return _hull(1)
        return self._combined(node, [self._interval(source) for source in sources])

    def _combined(self, node: Node, operands: Sequence[_Interval]) -> _Interval:
        x, y = operands[0], operands[-1]
        match name := node.op.name:
            case _ if name in _SELECTING or name in ("where", "take"):
                return _hull(*(end for operand in operands for end in operand))
            case _ if name in _INCREASING:
                return _hull(*map(_INCREASING[name], x))
            case "add":
                return _hull(x.low + y.low, x.high + y.high)
            case "subtract":
                return _hull(x.low - y.high, x.high - y.low)
            case "multiply":
                return _hull(x.magnitude * x.magnitude) if len(set(node.operands)) == 1 else _product(x, y)
            case "negative":
                return _hull(-x.low, -x.high)
            case "abs":
                return _hull(x.magnitude)
            case "sqrt":
                return _hull(ops.sqrt(x.high))
            case "pow":
                bound = ops.where(y.low < 0, _HUGE, ops.maximum(x.magnitude, 1) ** y.high)
                return _hull(-bound, bound)
            case "sum":
                count = sizes.product(node.operands[0].type.shape[axis] for axis in touched(node.attrs["axes"]))
                return _product(x, _hull(ops.asarray(count, dtypes.float64)))
        raise _unbounded(node)

    def _proved(self, value: Value) -> _Interval:
        def execute(case: Case) -> Affine:
            elements = Elements.of_any_signal(self._probe.facts, case)
            return elements.at(value, elements.any_index(value.type.shape))

        try:
            ends = [as_float(end) for region, element in cases(execute) for end in region.bounds(element)]
        except TooManyCasesError:
            raise _unbounded(value.node) from None
        return _hull(min(ends, default=0), max(ends, default=0))


def _unbounded(node: Node) -> UnsupportedError:
    return refusal(f"scores that come from {node.op} may outweigh the finite bias of its mask. Hide keys with -inf")
