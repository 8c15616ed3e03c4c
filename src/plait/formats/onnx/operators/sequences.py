"""Sequences and optionals. They vanish on import, so nothing of them runs as Python.

Where an operator needs a length or a position that is not known, the model is built again once it is.
"""

from dataclasses import replace
from typing import TypeAlias

from plait import ops
from plait.errors import ArgumentError, DTypeError, OutOfRangeError
from plait.formats.source.arguments import NotYetKnownError, any_named_type, as_sizes, one_size, static_int
from plait.formats.source.converters import Subgraph, converts, tensors_from
from plait.formats.source.draws import iterating
from plait.formats.source.element_types import spelt
from plait.formats.source.graph import Declaration
from plait.formats.source.values import (
    AnyTensor,
    Growing,
    Listed,
    Nothing,
    Sliced,
    Value,
    codes_of,
    described,
    moved,
    typed,
)
from plait.ir import sizes
from plait.ir.dtypes import DType
from plait.ir.sizes import Size
from plait.ops import Complaint, Span, Tensor

AnySequence: TypeAlias = Listed | Sliced
#: The most items that are built one by one.
MOST_ITEMS = 4096


class RaggedError(NotYetKnownError):
    """An item of a sequence is wanted whose shape depends on its position. A Loop can help by unrolling."""


def _length(sequence: AnySequence) -> Size:
    if isinstance(sequence, Listed):
        return len(sequence.items)
    whole = sequence.whole.shape[sequence.axis]
    return whole if sequence.step is None else sizes.ceil_divide(whole, ops.as_size(sequence.step))


def _listed(sequence: AnySequence) -> Listed:
    if isinstance(sequence, Listed):
        return sequence
    count = static_int(ops.asarray(_length(sequence)), "the length of a sequence")
    if count > MOST_ITEMS:
        raise ops.complain("the operator", f"a sequence of at most {MOST_ITEMS} items", count)
    return Listed(tuple(item_at(sequence, ops.asarray(i)) for i in range(count)), sequence.dtype)


def _require_type(operation: str, dtype: DType, *items: AnyTensor) -> None:
    if any(item.dtype != dtype for item in items):
        raise ops.complain(operation, f"items of {spelt(dtype)}", *(item.type for item in items), kind=DTypeError)


def _place(operation: str, position: Tensor, length: int, *, past_end: bool = False) -> int:
    place = static_int(position, "a position in a sequence")
    if not -length <= place < length + past_end:
        raise ops.complain(operation, f"a position within {length} items", place, kind=OutOfRangeError)
    return place + length * (place < 0)


@converts("SequenceEmpty")
def empty(*, dtype: int = 1) -> Listed:
    return Listed((), any_named_type(dtype, "dtype"))


@converts("SequenceConstruct")
def construct(*items: AnyTensor) -> Listed:
    _require_type("SequenceConstruct", items[0].dtype, *items)
    return Listed(items, items[0].dtype)


@converts("SplitToSequence")
def split(x: AnyTensor, lengths: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> AnySequence:
    axis = ops.normalize_axis("SplitToSequence", axis, codes_of(x))
    # The standard ignores keepdims where there is a split, but PyTorch writes `unbind` with a split of 1.
    if lengths is None or (not keepdims and lengths.ndim == 0 and static_int(lengths, "split") == 1):
        return Sliced(x, axis, ops.asarray(1) if keepdims else None)
    if lengths.ndim == 0:
        step = one_size(lengths, "split")
        ops.require_at_most(1, step, Complaint("SplitToSequence", "a split of at least 1", (step,)))
        return Sliced(x, axis, ops.asarray(step))
    pieces = ops.split(codes_of(x), as_sizes(lengths, "split"), axis)
    return Listed(tuple(typed(piece, x.dtype) for piece in pieces), x.dtype)


@converts("SequenceLength")
def length(sequence: AnySequence) -> Tensor:
    return ops.asarray(_length(sequence))


@converts("SequenceAt")
def item_at(sequence: AnySequence, position: Tensor) -> AnyTensor:
    position = ops.reshape(position, ())
    if isinstance(sequence, Sliced):
        return _slice_at(sequence, position)
    if (place := ops.known(position)) is not None and place.dtype != object:
        return sequence.items[_place("SequenceAt", position, len(sequence.items))]
    if len({item.shape for item in sequence.items}) != 1:
        raise RaggedError(position, "a position among items of several shapes")
    return typed(ops.take(ops.stack([codes_of(item) for item in sequence.items]), position), sequence.dtype)


def _slice_at(sequence: Sliced, position: Tensor) -> AnyTensor:
    whole, axis, count = sequence.whole, sequence.axis, _length(sequence)
    if sequence.step is None or (step := ops.as_size(sequence.step)) == 1:
        return moved(lambda x: ops.take(x, position if sequence.step is None else position[None], axis), whole)
    if (known := ops.known(position)) is None or known.dtype == object:
        place = ops.as_size(ops.checked(position, count), "position")
    else:
        place = int(known) + (count if known < 0 else 0)
        complaint = Complaint("SequenceAt", "a position within the sequence", (int(known), count), OutOfRangeError)
        ops.require_at_most(0, place, complaint)
        ops.require_at_most(place + 1, count, complaint)
    rest = whole.shape[axis] - place * step
    size = step if count * step == whole.shape[axis] else sizes.minimum(step, rest)
    return moved(lambda x: ops.strided_slice(x, {axis: Span(place * step, size)}), whole)


@converts("SequenceInsert")
def insert(sequence: AnySequence | Growing, item: AnyTensor, position: Tensor | None = None) -> Value:
    _require_type("SequenceInsert", sequence.dtype, item)
    if isinstance(sequence, Growing):
        if position is not None:
            raise RaggedError(position, "a position in a sequence that grows")
        return replace(sequence, added=(*sequence.added, item))
    if position is None and isinstance(sequence, Sliced) and sequence.item_shape == item.shape:
        last = ops.expand_dims(codes_of(item), sequence.axis)
        return replace(sequence, whole=moved(lambda x: ops.concat([x, last], sequence.axis), sequence.whole))
    items = _listed(sequence).items
    place = len(items) if position is None else _place("SequenceInsert", position, len(items), past_end=True)
    return Listed((*items[:place], item, *items[place:]), sequence.dtype)


@converts("SequenceErase")
def erase(sequence: AnySequence, position: Tensor | None = None) -> Listed:
    items = _listed(sequence).items
    place = _place("SequenceErase", ops.asarray(-1) if position is None else position, len(items))
    return Listed(items[:place] + items[place + 1 :], sequence.dtype)


@converts("ConcatFromSequence")
def join(sequence: AnySequence, *, axis: int, new_axis: int = 0) -> AnyTensor:
    if isinstance(sequence, Sliced):
        x = codes_of(sequence.whole)
        if sequence.step is None:
            return typed(_rows_joined(ops.moveaxis(x, sequence.axis, 0), axis, bool(new_axis)), sequence.dtype)
        if not new_axis and ops.normalize_axis("ConcatFromSequence", axis, x) == sequence.axis:
            return sequence.whole
    if not (items := [codes_of(item) for item in _listed(sequence).items]):
        raise ops.complain("ConcatFromSequence", "at least one item", "an empty sequence", kind=ArgumentError)
    return typed(ops.stack(items, axis) if new_axis else ops.concat(items, axis), sequence.dtype)


def _rows_joined(rows: Tensor, axis: int, new_axis: bool) -> Tensor:
    axis = ops.normalize_axis("ConcatFromSequence", axis, rows, added=new_axis - 1)
    x = ops.moveaxis(rows, 0, axis)
    return x if new_axis else ops.reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


@converts("SequenceMap")
def map_items(first: AnySequence, *others: AnySequence | AnyTensor, body: Subgraph) -> list[Listed]:
    operands = [x if isinstance(x, AnyTensor) else _listed(x).items for x in (first, *others)]
    lengths = [len(x) for x in operands if isinstance(x, tuple)]
    if len(set(lengths)) > 1:
        raise ops.complain("SequenceMap", "sequences of one length", *lengths)
    if not lengths[0]:
        return [Listed((), item.dtype or first.dtype) for item in body.source.outputs]
    results = []
    for i in range(lengths[0]):
        with iterating(ops.asarray(i)):
            results.append(tensors_from("SequenceMap", body(*(x[i] if isinstance(x, tuple) else x for x in operands))))
    return [construct(*column) for column in zip(*results, strict=True)]


@converts("Optional")
def optional(x: Value | None = None, *, type: Declaration | None = None) -> Value:
    """An empty optional has no use for its `type`, since nothing can be computed from it."""
    return Nothing() if x is None else x


@converts("OptionalHasElement")
def has_element(x: Value | None = None) -> Tensor:
    return ops.asarray(x is not None and not isinstance(x, Nothing))


@converts("OptionalGetElement")
def get_element(x: Value) -> Value:
    if isinstance(x, Nothing):
        raise ops.complain("OptionalGetElement", "an element", described(x), kind=ArgumentError)
    return x
