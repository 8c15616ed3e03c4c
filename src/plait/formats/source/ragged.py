"""Sequences of which only the run knows the length, and the shape of each item.

The items' elements lie end to end in one vector. A table has a row for each item: where it starts, and then its shape.
So inserting or erasing an item moves no other, and a loop can collect the elements and the shapes as it goes.
"""

from collections.abc import Callable, Iterable, Sequence

from plait import ops
from plait.errors import OutOfRangeError
from plait.formats.source.arguments import NotYetKnownError
from plait.formats.source.values import AnyTensor, Ragged, codes_of, typed
from plait.ir import dtypes, sizes
from plait.ir.dtypes import DType
from plait.ir.sizes import Shape, Size
from plait.ops import Complaint, Span, Tensor
from plait.ops.loops import Tensors

#: For each axis, the size that all items are known to have, or None.
Common = tuple[Size | None, ...]


def common_sizes(shapes: Iterable[Shape | Common]) -> Common:
    """A size from data is left out, since it may belong to one iteration of a loop."""
    given = list(shapes)
    if len(ranks := sorted({len(shape) for shape in given})) > 1:
        # A loop may still be unrolled, or a graph be built for each position.
        undecided = NotYetKnownError(ops.asarray(0), "a rank")
        undecided.args = (str(ops.complain("a sequence that is built at run time", "items of one rank", *ranks)),)
        raise undecided
    columns = (set(column) for column in zip(*given, strict=True))
    agreed = (column.pop() if len(column) == 1 else None for column in columns)
    return tuple(None if size is None or sizes.comes_from_data(size) else size for size in agreed)


def pieces_of(items: Sequence[Tensor], rank: int, dtype: DType) -> tuple[Tensor, Tensor]:
    """The elements of the items end to end, and their shapes."""
    elements = [ops.full([0], 0, dtype), *(ops.reshape(x, (x.type.size,)) for x in items)]
    shapes = ops.asarray([size for x in items for size in x.type.shape], dtypes.int64)
    return ops.concat(elements), ops.reshape(shapes, (len(items), rank))


def from_pieces(elements: AnyTensor, shapes: Tensor, common: Common) -> Ragged:
    lengths = ops.prod(shapes, 1)
    starts = ops.cumulative_sum(lengths, 0) - lengths
    return Ragged(elements, ops.concat([starts[:, None], shapes], 1), common)


def item_at(sequence: Ragged, position: Tensor) -> AnyTensor:
    row = ops.take(sequence.table, position)
    shape = _shape_in(row, sequence.common)
    span = Span(ops.as_size(row[0], "start"), sizes.product(shape))
    return typed(ops.reshape(ops.strided_slice(codes_of(sequence.elements), {0: span}), shape), sequence.dtype)


def _shape_in(row: Tensor, common: Common) -> Shape:
    return tuple(ops.as_size(row[1 + axis]) if size is None else size for axis, size in enumerate(common))


def inserted(sequence: Ragged, more: Ragged, position: Tensor | None = None) -> Ragged:
    """With the items of `more` at `position`, or else at the end."""
    common = common_sizes([sequence.common, more.common])
    old, new = codes_of(sequence.elements), codes_of(more.elements)
    rows = more.table + ops.asarray([old.type.size, *[0] * len(common)])
    before, after = (
        (sequence.table, sequence.table[:0]) if position is None else _cut(sequence, position, past_end=True)
    )
    return Ragged(typed(ops.concat([old, new]), sequence.dtype), ops.concat([before, rows, after]), common)


def erased(sequence: Ragged, position: Tensor) -> Ragged:
    before, after = _cut(sequence, position, past_end=False)
    rest = ops.strided_slice(after, {0: Span(1, after.type.shape[0] - 1)})
    return Ragged(sequence.elements, ops.concat([before, rest]), sequence.common)


def _cut(sequence: Ragged, position: Tensor, *, past_end: bool) -> list[Tensor]:
    count = sequence.table.type.shape[0]
    position = ops.reshape(position, ()).astype(dtypes.int64)
    position = ops.where(position < 0, position + count, position)
    subject = ("a sequence", "a position within its length")
    place = ops.as_size(ops.checked(position, count + past_end, labels=True, subject=subject), "position")
    ops.require_at_most(place + (not past_end), count, Complaint(*subject, (place, count), OutOfRangeError))
    return ops.split(sequence.table, [place, count - place])


def joined(sequence: Ragged, axis: int, new_axis: bool) -> AnyTensor:
    """The items, concatenated or stacked. Without any, the sizes that are not known are 0."""
    width = sequence.table.type.shape[1]
    first = ops.concat([sequence.table, ops.full((1, width), 0)])[0]
    shape = list(_shape_in(first, sequence.common))
    if new_axis:
        shape.insert(axis, 1)
    rest = (*shape[:axis], *shape[axis + 1 :])

    def rows(position: Tensor) -> Tensors:
        item = codes_of(item_at(sequence, position))
        complaint = Complaint("joining a sequence", "items whose other sizes are equal", (item.type, tuple(shape)))
        item = item[None] if new_axis else ops.moveaxis(item, axis, 0)
        return [ops.conform(item, (item.type.shape[0], *rest), complaint)]

    (whole,) = for_each(sequence.table.type.shape[0], rows)
    return typed(ops.moveaxis(whole, 0, axis), sequence.dtype)


def for_each(count: Size, function: Callable[[Tensor], Tensors]) -> list[Tensor]:
    """What `function` gives for each position below `count`, joined along the leading axis."""

    def step(carry: Tensors) -> tuple[Tensors, Tensors]:
        position = carry[1]
        return [position + 1 < count, position + 1], function(position)

    return ops.dynamic_while(step, [ops.asarray(count) > 0, ops.asarray(0)])[1]


def built(count: Size, function: Callable[[Tensor], Sequence[AnyTensor]]) -> list[Ragged]:
    """Sequences of `count` items, for which `function` gives one item each from a position."""
    items: list[AnyTensor] = []

    def pieces(position: Tensor) -> Tensors:
        items[:] = function(position)
        return [piece for x in map(codes_of, items) for piece in pieces_of([x], x.ndim, x.dtype)]

    flat = for_each(count, pieces)
    return [
        from_pieces(typed(elements, x.dtype), shapes, common_sizes([x.shape]))
        for x, elements, shapes in zip(items, flat[::2], flat[1::2], strict=True)
    ]
