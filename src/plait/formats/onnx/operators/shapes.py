"""Operators that read a shape, or change one and keep the elements."""

from collections.abc import Sequence

from plait import ops
from plait.formats.onnx.converters import (
    NotYetKnownError,
    as_sizes,
    converts,
    require_length,
    require_rank,
    static_ints,
)
from plait.ir import dtypes, sizes
from plait.ir.sizes import Shape, Size
from plait.ops import Complaint, Tensor


@converts("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return ops.asarray(list(x.shape[start:end]), dtypes.int64)


@converts("Size")
def size(x: Tensor) -> Tensor:
    return ops.asarray(x.size)


@converts("Reshape")
def reshape_by_attribute(x: Tensor, *, shape: Sequence[int]) -> Tensor:
    return reshape(x, ops.asarray(shape, dtypes.int64))


@converts("Reshape", since=5)
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    require_rank("Reshape", shape, 0, 1)
    if ops.known(shape) is None:
        return ops.reshape(x, _shape_from_data(x, shape, allowzero))
    wanted = as_sizes(shape, "the shape")
    if not allowzero:
        if 0 in wanted[x.ndim :]:
            raise ops.complain("Reshape", "an axis to copy for each size of 0", x.type, wanted)
        wanted = tuple(x.shape[axis] if size == 0 else size for axis, size in enumerate(wanted))
    return ops.reshape(x, wanted)


def _shape_from_data(x: Tensor, shape: Tensor, allowzero: int) -> Shape:
    """Fills in the sizes of 0 and -1 when the graph runs."""
    if not isinstance(shape.size, int):
        raise NotYetKnownError(ops.asarray(shape.size), "a rank")
    if not allowzero:
        copied = [*x.shape, *(0,) * shape.size][: shape.size]
        shape = ops.where(shape == 0, ops.asarray(copied, shape.dtype), shape)
    free = shape == -1
    rest = ops.truncate_divide(x.size, ops.prod(ops.where(free, 1, shape)))
    return as_sizes(ops.where(free & (ops.sum(free) == 1), rest, shape), "the shape")


@converts("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else ops.normalize_axis("Flatten", axis, x)
    return ops.reshape(x, (sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])))


@converts("Squeeze")
def squeeze(x: Tensor, axes_input: Tensor | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    if axes_input is not None:
        axes = static_ints(axes_input, "axes")
    if not axes:
        if any(sizes.equal(size, 1) is None for size in x.shape):
            raise NotYetKnownError(shape(x), "a rank")
        axes = [axis for axis, size in enumerate(x.shape) if sizes.equal(size, 1)]
    return ops.squeeze(x, axes)


@converts("Unsqueeze")
def unsqueeze_by_attribute(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    return ops.expand_dims(x, axes)


@converts("Unsqueeze", since=13)
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    return ops.expand_dims(x, static_ints(axes, "axes"))


@converts("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return ops.permute_dims(x, reversed(range(x.ndim)) if perm is None else perm)


@converts("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    wanted = as_sizes(shape, "the shape")
    complaint = Complaint("Expand", "sizes that are equal or 1", (x.type, wanted))
    for size in wanted:
        ops.require_at_most(0, size, complaint)
    if ops.known(shape) is not None:
        return ops.broadcast_to(x, ops.broadcast_shapes([x.shape, wanted], complaint))
    x = ops.expand_dims(x, range(len(wanted) - x.ndim))
    for axis, size in enumerate(wanted, x.ndim - len(wanted)):
        x = _expanded_by_data(x, axis, size, complaint)
    return x


def _expanded_by_data(x: Tensor, axis: int, wanted: Size, complaint: Complaint) -> Tensor:
    """No rebuilding can turn a size that comes from data into a literal 1, so either side may be 1 here."""
    have = x.shape[axis]
    if have == 1:
        return ops.broadcast_to(x, (*x.shape[:axis], wanted, *x.shape[axis + 1 :]))
    differences = (sizes.maximum(d, -d) for d in (have - 1, wanted - 1, wanted - have))
    ops.require_equal(sizes.product(sizes.minimum(d, 1) for d in differences), 0, complaint)
    if isinstance(have, int):
        return x
    is_one = sizes.minimum(have, 1) - sizes.minimum(sizes.maximum(have - 1, 0), 1)
    return ops.lookup(x, ops.minimum(ops.iota(have + is_one * (wanted - 1)), have - 1), axis)


@converts("Tile", since=6)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = as_sizes(repeats, "repeats")
    require_length("Tile", "repeats", counts, x.ndim)
    for count in counts:
        ops.require_at_most(0, count, Complaint("Tile", "repeats of at least 0", (counts,)))
    pairs = list(zip(counts, x.shape, strict=True))
    spread = ops.broadcast_to(
        ops.expand_dims(x, range(0, 2 * x.ndim, 2)), [n for pair in pairs for n in pair]
    )
    return ops.reshape(spread, [count * size for count, size in pairs])
