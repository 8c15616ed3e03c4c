"""Sorting. Equal elements always keep their order, and NaN counts as greatest."""

from typing import NamedTuple

from plait import ops
from plait.array.arguments import one_size, require_choice
from plait.ir.sizes import Size
from plait.ops import Complaint, Span, Tensor
from plait.ops.sources import TensorLike

__all__ = ["argsort", "sort", "top_k"]


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def sort(x: TensorLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The elements in order along an axis, with NaN as the greatest. The sort is always stable."""
    return ops.sort(ops.asarray(x), axis, descending=descending)


def argsort(x: TensorLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The positions from which `sort` takes its elements."""
    return ops.argsort(ops.asarray(x), axis, descending=descending)


def top_k(x: TensorLike, k: Size, /, axis: int = -1, *, mode: str = "largest") -> TopK:
    """The `k` "largest" or "smallest" `values` along an axis, the most extreme first, and their `indices`."""
    require_choice("top_k", "mode", mode, ("largest", "smallest"))
    x, k = ops.asarray(x), one_size("top_k", k)
    axis = ops.normalize_axis("top_k", axis, x)
    ops.require_at_most(k, x.type.shape[axis], Complaint("top_k", f"a k within axis {axis}", (k, x.type)))
    indices = ops.strided_slice(ops.argsort(x, axis, descending=mode == "largest"), {axis: Span(0, k)})
    return TopK(ops.gather(x, indices, axis), indices)
