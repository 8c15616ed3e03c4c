"""Rewrites that merge changes of layout, and move transposes towards the outputs, where they meet and cancel."""

from collections.abc import Sequence

from plait import ops
from plait.ir import sizes
from plait.ir.graph import Operator
from plait.ir.sizes import Shape
from plait.ops import Tensor
from plait.ops.axes import touched
from plait.ops.elementwise import Elementwise
from plait.ops.primitive import Primitive
from plait.ops.reductions import Reduce
from plait.ops.shapes import BROADCAST, RESHAPE, TRANSPOSE, inverse, reshape_groups
from plait.ops.sources import CONSTANT
from plait.ops.tracing import apply
from plait.ops.windows import FOLD, UNFOLD
from plait.passes.engine import Call, Rules, producer

RULES = Rules(optional=True)


@RULES.on(RESHAPE)
def merge_reshapes(call: Call) -> Tensor | None:
    inner = producer(call.operands[0], RESHAPE)
    return ops.reshape(inner.operands[0], call.attrs["shape"]) if inner else None


@RULES.on(TRANSPOSE)
def merge_transposes(call: Call) -> Tensor | None:
    inner = producer(call.operands[0], TRANSPOSE)
    if inner is None:
        return None
    return ops.permute_dims(inner.operands[0], [inner.attrs["order"][axis] for axis in call.attrs["order"]])


@RULES.on(BROADCAST)
def merge_broadcasts(call: Call) -> Tensor | None:
    (x,), axes = call.operands, call.attrs["axes"]
    inner = producer(x, BROADCAST)
    if inner is None:
        return None
    return ops.broadcast_to(
        inner.operands[0], [n if entry is None else entry.size for n, entry in zip(x.shape, axes, strict=True)]
    )


@RULES.on(TRANSPOSE)
def transpose_before_broadcasting(call: Call) -> Tensor | None:
    (x,), order = call.operands, call.attrs["order"]
    inner = producer(x, BROADCAST)
    if inner is None:
        return None
    return ops.broadcast_to(ops.permute_dims(inner.operands[0], order), [x.shape[axis] for axis in order])


@RULES.on(RESHAPE)
def reshape_before_broadcasting(call: Call) -> Tensor | None:
    """Possible unless it merges an axis that repeats with one that does not."""
    (x,), shape = call.operands, call.attrs["shape"]
    inner = producer(x, BROADCAST)
    if inner is None:
        return None
    small = list(shape)
    for old, new in reshape_groups(x.shape, shape):
        repeats = {inner.attrs["axes"][axis] is not None for axis in old}
        if len(repeats) != 1:
            return None
        for axis in new if repeats == {True} else ():
            small[axis] = 1
    return ops.broadcast_to(ops.reshape(inner.operands[0], small), shape)


def _is_aligned(op: Operator) -> bool:
    return isinstance(op, Primitive) and op.aligned and op is not BROADCAST


@RULES.on(where=_is_aligned)
def sink_transpose(call: Call) -> Tensor | None:
    """`op(transpose(x), y)` becomes `transpose(op(x, y'))`, where turning `y` into `y'` costs nothing."""
    first = next(filter(None, (producer(x, TRANSPOSE) for x in call.operands)), None)
    if first is None:
        return None
    order = first.attrs["order"]
    back = inverse(order)
    if not all(_is_layout_free(x) or _lying_as(x, back) is not None for x in call.operands):
        return None
    operands = [
        ops.permute_dims(x, back)
        if (source := _lying_as(x, back)) is None
        else ops.reshape(source, [x.shape[axis] for axis in back])
        for x in call.operands
    ]
    attrs = dict(call.attrs)
    if "axes" in attrs:
        attrs["axes"] = tuple(attrs["axes"][axis] for axis in back)
    result = apply(call.op, *operands, **attrs)
    if call.op is UNFOLD:
        (split,) = touched(attrs["axes"])
        order = [new for old in order for new in ((old, old + 1) if old == split else (old + (old > split),))]
    return ops.permute_dims(result, order)


@RULES.on(where=lambda op: isinstance(op, Elementwise | Reduce))
def sink_merged_transpose(call: Call) -> Tensor | None:
    """Works on the axes that a reshape would merge while they are still apart, so that a transpose can sink on.

    A group norm merges channels with space, which in NHWC would take a copy there and another back.
    """
    found = [_unmerged(x) for x in call.operands if not _is_layout_free(x)]
    if not found or found[0] is None or any(parts != found[0] for parts in found):
        return None
    parts = found[0]
    shape, attrs = [size for pieces in parts for size in pieces], dict(call.attrs)
    if "axes" in attrs:
        attrs["axes"] = tuple(entry for entry, pieces in zip(attrs["axes"], parts, strict=True) for _ in pieces)
    operands = [ops.reshape(x, shape) for x in call.operands]
    if not any(producer(x, TRANSPOSE) for x in operands):
        return None
    (type,) = call.op.result_types((x.type for x in call.operands), call.attrs)
    return ops.reshape(apply(call.op, *operands, **attrs), type.shape)


def _unmerged(x: Tensor) -> list[Shape] | None:
    """If `x` is a reshape of a transpose of the last axis: for each of its axes, the pieces of older ones in it."""
    merged = producer(x, RESHAPE)
    turned = merged and producer(merged.operands[0], TRANSPOSE)
    if not merged or not turned or 0 in x.shape:
        return None
    old = merged.operands[0].shape
    moved = [axis for axis, size in zip(turned.attrs["order"], old, strict=True) if size != 1]
    if not moved or moved[-1] == max(moved):
        return None
    waiting, parts = [size for size in reversed(old) if size != 1], []
    for size in x.shape:
        pieces = []
        while size != 1 and waiting:
            if (rest := sizes.exact_quotient(size, waiting[-1])) is not None:
                pieces.append(waiting.pop())
                size = rest
            elif (rest := sizes.exact_quotient(waiting[-1], size)) is not None:
                pieces.append(size)
                waiting[-1], size = rest, 1
            else:
                return None
        if size != 1:
            return None
        parts.append(tuple(pieces) or (1,))
    return parts if not waiting and any(len(pieces) > 1 for pieces in parts) else None


@RULES.on(FOLD)
def sink_transpose_through_fold(call: Call) -> Tensor | None:
    """The taps go back beside their windows, which is where they lie if they came from an unfolding."""
    repeated = producer(call.operands[0], BROADCAST)
    inner, axis = producer((repeated or call).operands[0], TRANSPOSE), call.attrs["axis"]
    if inner is None:
        return None
    order = inner.attrs["order"]
    lying = [old for old in inverse(order) if old != axis + 1]
    if lying == sorted(lying):
        return None
    place = lying.index(axis)
    x = ops.permute_dims(call.operands[0], [*lying[: place + 1], axis + 1, *lying[place + 1 :]])
    return ops.permute_dims(apply(FOLD, x, **{**call.attrs, "axis": place}), inverse(lying))


def _is_layout_free(x: Tensor) -> bool:
    return bool(producer(x, CONSTANT) or producer(x, BROADCAST))


def _lying_as(x: Tensor, order: Sequence[int]) -> Tensor | None:
    """A tensor whose elements already lie as those of `x` would with its axes in `order`."""
    if inner := producer(x, TRANSPOSE):
        x, order = inner.operands[0], [inner.attrs["order"][axis] for axis in order]
    moved = [axis for axis in order if x.shape[axis] != 1]
    return x if moved == sorted(moved) else None


@RULES.on(RESHAPE)
def sink_transpose_through_reshape(call: Call) -> Tensor | None:
    """Possible if the axes that the reshape merges were already side by side before the transpose."""
    (x,), shape = call.operands, call.attrs["shape"]
    inner = producer(x, TRANSPOSE)
    if inner is None:
        return None
    (source,), order = inner.operands, inner.attrs["order"]
    groups = [([order[axis] for axis in old], new) for old, new in reshape_groups(x.shape, shape)]
    groups.sort()
    if [axis for old, _ in groups for axis in old] != [axis for axis, size in enumerate(source.shape) if size != 1]:
        return None
    placed = [axis for _, new in groups for axis in new]
    if placed == sorted(placed):
        return ops.reshape(source, shape)
    placed = [axis for axis, size in enumerate(shape) if size == 1] + placed
    return ops.permute_dims(ops.reshape(source, [shape[axis] for axis in placed]), inverse(placed))
