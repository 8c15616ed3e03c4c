"""Sees through int32 operands that are really bytes less a zero point, so that products can use the bytes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plait import ops
from plait.ir import dtypes
from plait.ir.dtypes import Array, DType
from plait.ops import Tensor
from plait.ops.elementwise import CAST
from plait.ops.shapes import BROADCAST, RESHAPE, TRANSPOSE
from plait.passes.engine import producer, uniform_value


class Bytes(NamedTuple):
    """An int32 tensor as `codes + offset`, where the offset does not vary along the axes that are summed."""

    codes: Tensor
    #: None for zero.
    offset: Tensor | None


def as_bytes(x: Tensor, summed: Sequence[int], dtype: DType) -> Bytes | None:
    """`x` with codes of `dtype`, int8 or uint8, if it can be seen to fit. `summed` counts from the end."""
    if x.dtype != dtypes.int32:
        return None
    if (array := ops.known(x)) is not None and array.dtype != object and array.size:
        return _constant_as_bytes(x, array, tuple(summed), dtype)
    if (reshape := producer(x, RESHAPE)) and list(summed) == [-1] and reshape.operands[0].shape[-1:] == x.shape[-1:]:
        if (inner := as_bytes(reshape.operands[0], summed, dtype)) is None:
            return None
        rows = None if inner.offset is None else ops.broadcast_to(inner.offset, (*inner.codes.shape[:-1], 1))
        return Bytes(ops.reshape(inner.codes, x.shape), None if rows is None else ops.reshape(rows, (*x.shape[:-1], 1)))
    if turned := producer(x, TRANSPOSE):
        order = turned.attrs["order"]
        if (inner := as_bytes(turned.operands[0], [order[axis] - x.ndim for axis in summed], dtype)) is None:
            return None
        offset = (
            inner.offset if inner.offset is None or not inner.offset.ndim else ops.permute_dims(inner.offset, order)
        )
        return Bytes(ops.permute_dims(inner.codes, order), offset)
    offset = None
    if difference := producer(x, ops.subtract):
        x, zero = difference.operands
        repeated = producer(zero, BROADCAST)
        if repeated is None or any(repeated.operands[0].shape[axis] != 1 for axis in summed):
            return None
        offset = -repeated.operands[0]
    cast = producer(x, CAST)
    if cast is None or (codes := cast.operands[0]).dtype not in (dtypes.int8, dtypes.uint8):
        return None
    if moved := int(dtypes.limits(codes.dtype)[0] - dtypes.limits(dtype)[0]):
        # Flipping the top bit moves a byte by 128.
        codes = codes.astype(dtype) ^ -moved
        offset = ops.asarray(moved, dtypes.int32) if offset is None else offset + moved
    return Bytes(codes, None if offset is None or uniform_value(offset) == 0 else offset)


def _constant_as_bytes(x: Tensor, array: Array, summed: tuple[int, ...], dtype: DType) -> Bytes | None:
    low, high = dtypes.limits(dtype)
    least, greatest = array.min(summed, keepdims=True), array.max(summed, keepdims=True)
    if low <= least.min() and greatest.max() <= high:
        return Bytes(x.astype(dtype), None)
    if (greatest.astype(np.int64) - least).max() > high - low:
        return None
    shift = ops.constant(least - np.int32(low))
    return Bytes((x - shift).astype(dtype), shift)
