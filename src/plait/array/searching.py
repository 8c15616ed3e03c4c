"""Finding elements and picking them."""

from plait import ops
from plait.array.arguments import along_or_flat, require_choice
from plait.ir import dtypes
from plait.ops import Complaint, Tensor
from plait.ops.elementwise import promoted
from plait.ops.sources import TensorLike

__all__ = ["argmax", "argmin", "nonzero", "searchsorted", "take", "take_along_axis", "where"]


def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1` where `condition` is not zero, and `x2` elsewhere."""
    return ops.where(ops.asarray(condition, dtypes.bool_), x1, x2)


def take(x: TensorLike, indices: TensorLike, /, axis: int | None = None) -> Tensor:
    """The slices at `indices` along an axis, or without one, the elements in row-major order."""
    x, axis = along_or_flat("take", ops.asarray(x), axis)
    return ops.take(x, indices, axis)


def take_along_axis(x: TensorLike, indices: TensorLike, /, axis: int = -1) -> Tensor:
    """Picks along one axis, element by element. On the other axes `x` and `indices` broadcast."""
    return ops.take_along_axis(ops.asarray(x), indices, axis)


def argmax(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The first position of the greatest element. NaN counts as greatest."""
    x = ops.asarray(x)
    found = ops.argmax(*along_or_flat("argmax", x, axis), keepdims)
    return ops.reshape(found, (1,) * x.ndim) if keepdims and axis is None else found


def argmin(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The first position of the least element. NaN counts as least."""
    x = ops.asarray(x)
    found = ops.argmin(*along_or_flat("argmin", x, axis), keepdims)
    return ops.reshape(found, (1,) * x.ndim) if keepdims and axis is None else found


def nonzero(x: TensorLike, /) -> tuple[Tensor, ...]:
    """The indices of the elements that are not zero, one vector an axis."""
    x = ops.asarray(x)
    if not x.ndim:
        raise ops.complain("nonzero", "a tensor with an axis", x.type)
    return ops.nonzero(x)


def _precedes(a: Tensor, b: Tensor) -> Tensor:
    """In sorted order, where NaN comes last."""
    return (a < b) | (ops.isnan(b) & ~ops.isnan(a)) if dtypes.is_float(a.dtype) else a < b


def searchsorted(x1: TensorLike, x2: TensorLike, /, side: str = "left", sorter: TensorLike | None = None) -> Tensor:
    """Where each of `x2` would go in the sorted vector `x1`: to the given `side` of any that equal it.

    `sorter` holds the positions that sort `x1`, if it is not sorted itself.
    """
    require_choice("searchsorted", "side", side, ("left", "right"))
    table, sought = map(ops.stop_gradient, promoted(x1, x2))
    if table.ndim != 1:
        raise ops.complain("searchsorted", "a vector to search in", table.type)
    if sorter is not None:
        order = ops.asarray(sorter)
        complaint = Complaint("searchsorted", "a sorter as long as the vector", (order.type, table.type))
        table = ops.take(table, ops.conform(order, table.type.shape, complaint))
    if table.type.size == 0:
        return ops.full(sought.type.shape, 0)

    def halve(_: Tensor, width: Tensor, low: Tensor) -> list[Tensor]:
        """The answer is one of the `width` positions from `low` on."""
        half = width >> 1
        probe = ops.lookup(table, low + half - 1, 0)
        beyond = _precedes(probe, sought) if side == "left" else ~_precedes(sought, probe)
        return [width - half > 1, width - half, ops.where(beyond, low + half, low)]

    width = ops.asarray(table.type.size + 1)
    return ops.while_loop(halve, [width > 1, width, ops.full(sought.type.shape, 0)])[-1]
