"""Rewrites of arithmetic. None changes a result by more than its last place or two, nor hides a NaN."""

import math

import numpy as np

from plait import ops
from plait.ir import dtypes, sizes
from plait.ops import Tensor
from plait.ops.axes import Whole, axis_map, touched
from plait.ops.calls import BARRIER
from plait.ops.elementwise import Elementwise
from plait.ops.gathering import TAKE
from plait.ops.nesting import HoldsGraphs
from plait.ops.ordered import ARGSORT
from plait.ops.shapes import BROADCAST
from plait.ops.slicing import SLICE
from plait.ops.sources import CONSTANT
from plait.ops.tracing import apply
from plait.passes.engine import Call, Rules, producer, uniform_value

# A smaller mask is folded into a constant.
_LARGE_MASK = 1 << 17

RULES = Rules(optional=True)


@RULES.on(
    where=lambda op: (
        not (op.has_effect or op.binds_sizes or isinstance(op, HoldsGraphs) or op in (BROADCAST, CONSTANT))
    ),
    optional=False,
)
def nothing_to_compute(call: Call) -> Tensor | None:
    """A result without elements needs no operands. So no index map ever has to divide by a length of 0."""
    types = call.op.result_types((x.type for x in call.operands), call.attrs)
    if len(types) != 1 or 0 not in types[0].shape:
        return None
    return ops.full(types[0].shape, 0, types[0].dtype)


@RULES.on(where=lambda op: isinstance(op, Elementwise))
def compute_before_broadcasting(call: Call) -> Tensor | None:
    """Along an axis where every operand repeats, so does the result."""
    broadcasts = [made for x in call.operands if (made := producer(x, BROADCAST))]
    if len(broadcasts) < len(call.operands):
        return None
    sources, shape = [made.operands[0] for made in broadcasts], call.operands[0].shape
    smaller = tuple(1 if all(x.shape[axis] == 1 for x in sources) else size for axis, size in enumerate(shape))
    if smaller == shape:
        return None
    return ops.broadcast_to(apply(call.op, *(ops.broadcast_to(x, smaller) for x in sources), **call.attrs), shape)


@RULES.on(BROADCAST)
def count_rather_than_load(call: Call) -> Tensor | None:
    """Consecutive integers that are repeated into a large mask become positions again, which kernels can read."""
    (x,), stored = call.operands, producer(call.operands[0], CONSTANT)
    if not stored or x.dtype != dtypes.int64 or x.size not in x.shape or x.size < 2:
        return None
    (type,), numbers = BROADCAST.result_types([x.type], call.attrs), stored.attrs["payload"].array.ravel()
    if sizes.at_most(type.size, _LARGE_MASK) or abs(first := int(numbers[0])) >= 2**31 or (np.diff(numbers) != 1).any():
        return None
    unfolded = apply(BARRIER, ops.iota(x.size), token=None)
    return ops.broadcast_to(ops.reshape(unfolded + first, x.shape), type.shape)


@RULES.on(ops.multiply)
def multiply_by_one(call: Call) -> Tensor | None:
    a, b = call.operands
    return a if uniform_value(b) == 1 else b if uniform_value(a) == 1 else None


@RULES.on(ops.subtract)
def subtract_integer_zero(call: Call) -> Tensor | None:
    a, b = call.operands
    return a if dtypes.is_integer(a.dtype) and uniform_value(b) == 0 else None


@RULES.on(ops.divide)
def divide_by_power_of_two(call: Call) -> Tensor | None:
    x, divisor = call.operands
    number = uniform_value(divisor)
    # The bound keeps the reciprocal exact in float16 too.
    if number is None or abs(math.frexp(number)[0]) != 0.5 or abs(math.frexp(number)[1]) > 14:
        return None
    return x * (1 / number)


@RULES.on(ops.pow)
def small_power(call: Call) -> Tensor | None:
    """The exponents that NumPy also treats apart, and the cube in GELU."""
    x, exponent = call.operands[0], uniform_value(call.operands[1])
    if exponent in (1, 2, 3):
        wide = ops.widened(x)
        return x if exponent == 1 else (wide * wide if exponent == 2 else wide * wide * wide).astype(x.dtype)
    if not dtypes.is_float(x.dtype):
        return None
    if exponent == 0.5:
        return ops.where(x == -math.inf, math.inf, abs(ops.sqrt(x)))
    return 1 / x if exponent == -1 else None


@RULES.on(SLICE)
def select_without_sorting(call: Call) -> Tensor | None:
    """The start of a sorted order, or of the elements in it, needs only a selection."""
    (x,), spans = call.operands, call.attrs["axes"]
    gathered = producer(x, TAKE)
    ordered = producer(gathered.operands[1] if gathered else x, ARGSORT)
    if ordered is None or touched(spans) != (along := touched(ordered.attrs["axes"])):
        return None
    (axis,) = along
    if (spans[axis].start, spans[axis].step) != (0, 1) or (gathered and touched(gathered.attrs["axes"]) != along):
        return None
    axes = axis_map(x.ndim, {axis: Whole(spans[axis].size)})
    first = apply(ARGSORT, *ordered.operands, axes=axes, descending=ordered.attrs["descending"])
    return ops.gather(gathered.operands[0], first, axis) if gathered else first


@RULES.on(ops.erf)
def scale_before_erf(call: Call) -> Tensor | None:
    """GELU's quotient would keep the divider from erf's own. A product rounds once more, which erf does not magnify."""
    quotient = producer(call.operands[0], ops.divide)
    if quotient is None or call.operands[0].dtype != dtypes.float32:
        return None
    x, divisor = quotient.operands[0], uniform_value(quotient.operands[1])
    return ops.erf(x * (1 / divisor)) if divisor is not None and 1 <= divisor <= 2 else None
