"""Checks on the arguments that are not tensors."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from plait import ops
from plait.errors import ArgumentError, DTypeError
from plait.ir import dtypes
from plait.ir.dtypes import DType
from plait.ir.sizes import Shape, Size
from plait.ops import Complaint, Tensor
from plait.ops.checks import GREATEST_SIZE
from plait.ops.shapes import as_shape

ShapeLike: TypeAlias = Size | Iterable[Size]


def new_shape(operation: str, shape: ShapeLike) -> Shape:
    """Sizes, none of which may be negative."""
    wanted = as_shape(shape, operation)
    for size in wanted:
        ops.require_at_most(0, size, Complaint(operation, "sizes of at least 0", (wanted,)))
    if math.prod(size for size in wanted if isinstance(size, int) and size) > GREATEST_SIZE:
        raise ops.complain(operation, "at most 2**48 elements", wanted)
    return wanted


def one_size(operation: str, size: Size) -> Size:
    return new_shape(operation, [size])[0]


def dtype_or(given: Any, default: DType) -> DType:
    return default if given is None else dtypes.as_dtype(given)


def float_type(operation: str, given: Any) -> DType:
    dtype = dtype_or(given, dtypes.float32)
    if not dtypes.is_float(dtype):
        raise ops.complain(operation, "a float type", dtype, kind=DTypeError)
    return dtype


def require_choice(operation: str, name: str, given: object, choices: Sequence[str]) -> None:
    if not isinstance(given, str) or given not in choices:
        need = f"{name} to be {' or '.join(map(repr, choices))}"
        raise ops.complain(operation, need, repr(given), kind=ArgumentError)


def require_matrices(operation: str, x: Tensor) -> None:
    if x.ndim < 2:
        raise ops.complain(operation, "at least two axes", x.type)


def flattened(x: Tensor) -> Tensor:
    return ops.reshape(x, (x.type.size,))


def along_or_flat(operation: str, x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """`x` and the axis counted from the front, or without an axis, all the elements in a row."""
    return (flattened(x), 0) if axis is None else (x, ops.normalize_axis(operation, axis, x))
