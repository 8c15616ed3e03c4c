"""Rewrites that compute on 8-bit codes where a graph dequantises them, computes on floats, and quantises again.

They run before `simplify`, which would expand the operators that they match and fold the weights into floats.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from plait import ops
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, Node, Operator, subgraphs
from plait.ir.sizes import Size
from plait.ops import Tensor
from plait.ops.axes import touched
from plait.ops.checks import RETYPE
from plait.ops.composite import Composite
from plait.ops.convolution import CONV
from plait.ops.excess import NARROW
from plait.ops.gathering import TAKE
from plait.ops.linear import MATMUL
from plait.ops.quantization import DEQUANTIZE, MOST_PRODUCTS, QUANTIZE, aligned, centred
from plait.ops.shapes import BROADCAST, RESHAPE, TRANSPOSE
from plait.ops.slicing import CONCAT, PAD, SLICE
from plait.ops.sources import CONSTANT
from plait.ops.tracing import apply
from plait.ops.windows import MAX_POOL, SUM_POOL, UNFOLD
from plait.passes.engine import Call, Rules, producer, rewrite, uniform_value
from plait.passes.inlining import expand_composite
from plait.passes.tables import Tables

RULES = Rules(optional=True)
# As a cast, the last would round away the excess precision of float16.
_MATCHED = (QUANTIZE, DEQUANTIZE, MAX_POOL, SUM_POOL, NARROW)
# An int32 holds the sum of this many codes, less any zero point.
_MOST_TERMS = 2**31 // 256
# Times any code, a scale between this and its reciprocal is still a normal float.
_LEAST_SCALE = 2.0**-118


def keep_integers(graph: Graph, constants: Mapping[int, Array]) -> tuple[Graph, Mapping[int, Array]]:
    """The graph after these rules, and those of its inputs that are still to be frozen."""
    if not _dequantizes(graph):
        return graph, constants
    # A table remembers what it has seen of one graph.
    tables = Rules(optional=True)
    tables.on(QUANTIZE)(Tables().tabulate)
    return rewrite(graph, [*RULES, *tables], constants, _is_of_scales), {}


def _dequantizes(graph: Graph) -> bool:
    return any(node.op is DEQUANTIZE or any(map(_dequantizes, subgraphs(node))) for node in graph.nodes)


def _is_of_scales(node: Node) -> bool:
    """Whether a node computes only on constants such as scales and zero points, and not on weights."""
    return all(value.node.op is CONSTANT and value.type.ndim < 2 for value in node.operands)


class _Coded(NamedTuple):
    """The operands of a dequantisation."""

    codes: Tensor
    scale: Tensor
    zero: Tensor | None
    axis: int | None

    def steps(self) -> Tensor:
        return centred(self.codes, None if self.zero is None else aligned(self.zero, self.axis, self.codes))

    def factor(self) -> Tensor:
        return ops.widened(aligned(self.scale, self.axis, self.codes))

    def moved(self, codes: Tensor, axis: int | None) -> Tensor:
        return ops.dequantize(codes, self.scale, self.zero, axis)


def _coded(x: Tensor, along_none_of: Sequence[int] = ()) -> _Coded | None:
    """What `x` is dequantised from, unless its scale varies along one of the given axes."""
    made = producer(x, DEQUANTIZE)
    if made is None or made.attrs["axis"] in along_none_of:
        return None
    codes, scale, *zero = made.operands
    return _Coded(codes, scale, zero[0] if zero else None, made.attrs["axis"])


def _hides_operators(op: Operator) -> bool:
    return isinstance(op, Composite) and op not in _MATCHED


RULES.on(where=_hides_operators)(expand_composite)


@RULES.on(QUANTIZE, DEQUANTIZE)
def drop_zero_point(call: Call) -> Tensor | None:
    x, scale, *zero = call.operands
    constant = producer(zero[0], CONSTANT) if zero else None
    return apply(call.op, x, scale, **call.attrs) if constant and not constant.attrs["payload"].array.any() else None


@RULES.on(QUANTIZE)
def cancel_round_trip(call: Call) -> Tensor | None:
    (x, *given), made = call.operands, producer(call.operands[0], DEQUANTIZE)
    if made is None or made.operands[0].dtype != call.attrs["dtype"] or dtypes.working(x.dtype) != x.dtype:
        return None
    numbers = list(map(uniform_value, given))
    is_same = None not in numbers and numbers == list(map(uniform_value, made.operands[1:]))
    return made.operands[0] if is_same and _LEAST_SCALE < abs(numbers[0] or 0) < 1 / _LEAST_SCALE else None


@RULES.on(TRANSPOSE)
def transpose_codes(call: Call) -> Tensor | None:
    if (x := _coded(call.operands[0])) is None:
        return None
    order = call.attrs["order"]
    return x.moved(ops.permute_dims(x.codes, order), None if x.axis is None else order.index(x.axis))


@RULES.on(RESHAPE)
def reshape_codes(call: Call) -> Tensor | None:
    """An axis of scales has to come through whole."""
    if (x := _coded(call.operands[0])) is None:
        return None
    old, new, axis = x.codes.shape, call.attrs["shape"], x.axis
    if axis is not None:
        place = sizes.product(old[:axis]), old[axis]
        if (axis := next((i for i, n in enumerate(new) if (sizes.product(new[:i]), n) == place), None)) is None:
            return None
    return x.moved(apply(RESHAPE, x.codes, shape=new), axis)


@RULES.on(SLICE, BROADCAST, RETYPE, TAKE)
def select_codes(call: Call) -> Tensor | None:
    x = _coded(call.operands[0], touched(call.attrs["axes"]))
    return x.moved(apply(call.op, x.codes, *call.operands[1:], **call.attrs), x.axis) if x else None


@RULES.on(UNFOLD)
def unfold_codes(call: Call) -> Tensor | None:
    x = _coded(call.operands[0], range(call.operands[0].ndim))
    return x.moved(apply(UNFOLD, x.codes, **call.attrs), None) if x else None


@RULES.on(PAD)
def pad_codes(call: Call) -> Tensor | None:
    x, axes = _coded(call.operands[0], touched(call.attrs["axes"])), call.attrs["axes"]
    if x is None or call.attrs["fill"].array != 0 or (fill := 0 if x.zero is None else uniform_value(x.zero)) is None:
        return None
    return x.moved(ops.pad(x.codes, {axis: axes[axis] for axis in touched(axes)}, fill), x.axis)


@RULES.on(QUANTIZE)
def quantize_before_joining(call: Call) -> Tensor | None:
    """Rounding keeps the order of numbers, so it commutes with the greatest of a window as it does with a join."""
    x, scale, *zero = call.operands
    inner = producer(x, CONCAT) or ((uniform_value(scale) or 0) > 0 and producer(x, MAX_POOL))
    if not inner or call.attrs["axis"] is not None or not any(map(_coded, inner.operands)):
        return None
    return apply(inner.op, *(QUANTIZE(piece, scale, *zero, **call.attrs) for piece in inner.operands), **inner.attrs)


@RULES.on(ops.sum)
def sum_codes(call: Call) -> Tensor | None:
    """Unlike one of floats, this sum does not depend on the order of its terms."""
    (given,), axes = call.operands, touched(call.attrs["axes"])
    if (x := _coded(given, axes)) is None:
        return None
    count = sizes.product(given.shape[axis] for axis in axes)
    steps = x.steps() if sizes.at_most(count, _MOST_TERMS) else x.steps().astype(dtypes.int64)
    return ops.narrowed(apply(ops.sum, steps, **call.attrs) * x.factor(), given.dtype)


@RULES.on(SUM_POOL)
def pool_codes(call: Call) -> Tensor | Sequence[Tensor] | None:
    """The windows become views of the codes, which the other rules then sum."""
    return expand_composite(call) if _coded(call.operands[0]) else None


@RULES.on(MATMUL)
def multiply_codes(call: Call) -> Tensor | None:
    left, right = call.operands
    a, b = _coded(left, [left.ndim - 1]), _coded(right, [right.ndim - 2])
    if a is None or b is None or not _is_exact(left.shape[-1]):
        return None
    return ops.narrowed(apply(MATMUL, a.steps(), b.steps()) * (a.factor() * b.factor()), left.dtype)


@RULES.on(CONV)
def convolve_codes(call: Call) -> Tensor | None:
    data, weights = call.operands
    x, kernel = (_coded(side, range(1, data.ndim)) for side in call.operands)
    if x is None or kernel is None or not _is_exact(sizes.product(weights.shape[1:])):
        return None
    by_output = aligned(ops.widened(kernel.scale), None if kernel.axis is None else 1, data)
    return ops.narrowed(apply(CONV, x.steps(), kernel.steps(), **call.attrs) * (x.factor() * by_output), data.dtype)


def _is_exact(depth: Size) -> bool:
    return bool(sizes.at_most(depth, MOST_PRODUCTS))
