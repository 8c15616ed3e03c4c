"""Finds int32 matrix products whose operands are bytes less a zero point, and does them on the bytes."""

from typing import NamedTuple

import numpy as np

from plait import ops
from plait.ir import dtypes
from plait.ir.dtypes import DType
from plait.ops import Tensor
from plait.ops.elementwise import CAST
from plait.ops.shapes import BROADCAST, RESHAPE
from plait.passes.engine import producer


class Bytes(NamedTuple):
    """An int32 tensor as `codes + offset`, where the offset does not vary along the depth."""

    codes: Tensor
    #: None for zero.
    offset: Tensor | None


def as_bytes(x: Tensor, depth_axis: int, dtype: DType) -> Bytes | None:
    """`x` with codes of `dtype`, int8 or uint8, if it can be seen to fit."""
    if x.dtype != dtypes.int32:
        return None
    low, high = dtypes.limits(dtype)
    if (array := ops.known(x)) is not None and array.dtype != object and array.size:
        least, greatest = array.min(depth_axis, keepdims=True), array.max(depth_axis, keepdims=True)
        if low <= least.min() and greatest.max() <= high:
            return Bytes(x.astype(dtype), None)
        if (greatest.astype(np.int64) - least).max() > high - low:
            return None
        shift = ops.constant(least - np.int32(low))
        return Bytes((x - shift).astype(dtype), shift)

    shape, offset = x.shape, None
    if (
        (reshape := producer(x, RESHAPE))
        and depth_axis == -1
        and reshape.operands[0].shape[-1:] == shape[-1:]
    ):
        (x,) = reshape.operands
    if difference := producer(x, ops.subtract):
        x, zero = difference.operands
        if (repeated := producer(zero, BROADCAST)) is None or repeated.attrs["axes"][depth_axis] is None:
            return None
        offset = -ops.cut(zero, {zero.ndim + depth_axis: ops.Span(0, 1)})
        offset = ops.reshape(offset, (*shape[:-1], 1)) if x.shape != shape else offset
    if (cast := producer(x, CAST)) is None or (codes := cast.operands[0]).dtype not in (
        dtypes.int8,
        dtypes.uint8,
    ):
        return None
    if moved := int(dtypes.limits(codes.dtype)[0] - low):
        codes, offset = (
            (x - moved).astype(dtype),
            ops.asarray(moved, dtypes.int32) if offset is None else offset + moved,
        )
    return Bytes(ops.reshape(codes, shape), offset)


def corrected(product: Tensor, a: Bytes, b: Bytes, whole_b: Tensor) -> Tensor:
    """From the product of the codes to that of the tensors."""
    if a.offset is not None:
        product = product + a.offset * ops.sum(whole_b, -2, keepdims=True)
    if b.offset is not None:
        product = product + ops.sum(a.codes.astype(dtypes.int32), -1, keepdims=True) * b.offset
    return product
