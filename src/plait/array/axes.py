"""Functions that keep every element, and change the axes or the order along them."""

from collections.abc import Iterable, Sequence

from plait import ops
from plait.array.arguments import ShapeLike, flattened, new_shape
from plait.errors import ArgumentError, DTypeError
from plait.ir import dtypes
from plait.ir.sizes import Shape, as_seen
from plait.ops import Complaint, Span, Tensor
from plait.ops.axes import one_or_many
from plait.ops.reductions import AxisChoice
from plait.ops.shapes import as_shape, broadcast_together
from plait.ops.sources import TensorLike

__all__ = [
    "broadcast_arrays", "broadcast_shapes", "broadcast_to", "expand_dims", "flip", "moveaxis", "permute_dims",
    "reshape", "roll", "squeeze",
]  # fmt: skip


def reshape(x: TensorLike, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """The same elements in row-major order. One size may be -1. Tensors never change, so `copy` is moot."""
    return ops.reshape(ops.asarray(x), as_shape(shape, "reshape"))


def expand_dims(x: TensorLike, /, axis: int | Sequence[int] = 0) -> Tensor:
    """Inserts axes of length one, at positions counted in the result."""
    return ops.expand_dims(ops.asarray(x), axis)


def squeeze(x: TensorLike, /, axis: int | Sequence[int]) -> Tensor:
    """Removes the given axes, which must have length one."""
    return ops.squeeze(ops.asarray(x), list(one_or_many(axis)))


def permute_dims(x: TensorLike, /, axes: Iterable[int]) -> Tensor:
    """Axis i of the result is axis `axes[i]` of `x`."""
    return ops.permute_dims(ops.asarray(x), one_or_many(axes))


def moveaxis(x: TensorLike, source: int | Sequence[int], destination: int | Sequence[int], /) -> Tensor:
    """Moves axes to new positions, and keeps the others in their order."""
    return ops.moveaxis(ops.asarray(x), source, destination)


def broadcast_to(x: TensorLike, /, shape: ShapeLike) -> Tensor:
    """`x`, repeated along new leading axes and along those of length one."""
    return ops.broadcast_to(ops.asarray(x), new_shape("broadcast_to", shape))


def broadcast_arrays(*arrays: TensorLike) -> tuple[Tensor, ...]:
    """The tensors, all broadcast to one shape."""
    return tuple(broadcast_together("broadcast_arrays", *map(ops.asarray, arrays)))


def broadcast_shapes(*shapes: ShapeLike) -> Shape:
    """The shape to which all of `shapes` broadcast."""
    given = tuple(new_shape("broadcast_shapes", shape) for shape in shapes)
    complaint = Complaint("broadcast_shapes", "sizes that are equal or 1", given)
    return tuple(map(as_seen, ops.broadcast_shapes(given, complaint)))


def flip(x: TensorLike, /, axis: AxisChoice = None) -> Tensor:
    """The elements in reverse order along the given axes, or along all."""
    x = ops.asarray(x)
    return ops.strided_slice(
        x, {i: Span(x.type.shape[i] - 1, x.type.shape[i], -1) for i in ops.normalize_axes("flip", axis, x)}
    )


def roll(x: TensorLike, /, shift: TensorLike, axis: AxisChoice = None) -> Tensor:
    """Moves elements `shift` places on, round the end. Without an axis, all are taken as one row."""
    x = ops.asarray(x)
    if axis is None:
        return ops.reshape(roll(flattened(x), shift, 0), x.type.shape)
    shifts, axes = list(one_or_many(shift)), [ops.normalize_axis("roll", i, x) for i in one_or_many(axis)]
    if len(shifts) not in (1, len(axes)):
        raise ops.complain("roll", "one shift, or one an axis", f"{len(shifts)} for {len(axes)}", kind=ArgumentError)
    for along, amount in zip(axes, shifts * len(axes), strict=False):
        x = _rolled(x, amount, along)
    return ops.asarray(x)


def _rolled(x: Tensor, shift: TensorLike, axis: int) -> Tensor:
    length = x.type.shape[axis]
    if isinstance(shift, int) and isinstance(length, int):
        moved = shift % max(length, 1)
        return ops.concat(ops.split(x, [length - moved, moved], axis)[::-1], axis)
    amount = ops.asarray(shift)
    if amount.ndim or not dtypes.is_integer(amount.dtype):
        raise ops.complain("roll", "shifts that are integers", amount.type, kind=DTypeError)
    # Whole turns go first, so that nothing overflows.
    places = (amount if amount.dtype == dtypes.uint64 else amount.astype(dtypes.int64)) % length
    return ops.lookup(x, (ops.iota(length) - places.astype(dtypes.int64)) % length, axis)
