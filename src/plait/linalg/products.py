"""Products of vectors, and diagonals."""

from typing import Any

from plait import ops
from plait.array.arguments import require_matrices
from plait.array.statistics import sum
from plait.ir import sizes
from plait.ops import Tensor
from plait.ops.axes import as_integer
from plait.ops.elementwise import promoted
from plait.ops.sources import TensorLike


def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The cross product of the vectors of length 3 along `axis`. The other axes broadcast."""
    given = promoted(x1, x2)
    complaint = ops.Complaint("cross", f"a length of 3 along axis {axis}", tuple(x.type for x in given))
    a, b = (ops.moveaxis(x, ops.normalize_axis("cross", axis, x), -1) for x in given)
    a, b = (ops.conform(x, (*x.type.shape[:-1], 3), complaint) for x in (a, b))
    return ops.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The matrix of the products of each element of one vector with each of another."""
    a, b = promoted(x1, x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ops.complain("outer", "two vectors", a.type, b.type)
    return a[:, None] * b


def _diagonal(operation: str, x: Tensor, offset: int) -> Tensor:
    require_matrices(operation, x)
    offset = as_integer(operation, offset)
    *batch, rows, columns = x.type.shape
    row, column = max(-offset, 0), max(offset, 0)
    length = sizes.maximum(sizes.minimum(rows - row, columns - column), 0)
    places = ops.iota(length) * (columns + 1) + (row * columns + column)
    return ops.lookup(ops.reshape(x, (*batch, rows * columns)), places, len(batch))


def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    """The diagonal of the last two axes, or the one that lies `offset` above it."""
    return _diagonal("diagonal", ops.asarray(x), offset)


def trace(x: TensorLike, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The sum of `diagonal`, in `dtype`. By default integers are summed in 64 bits."""
    return sum(_diagonal("trace", ops.asarray(x, dtype), offset), -1, dtype=dtype)
