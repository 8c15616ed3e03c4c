"""Operators that make a tensor from a few numbers."""

from plait import ops
from plait.formats.onnx.converters import as_sizes, converts
from plait.formats.onnx.element_types import element_type
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array
from plait.ir.sizes import Size
from plait.ops import Complaint, Tensor
from plait.ops.origins import current_origin


@converts("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    wanted = as_sizes(shape, "the shape")
    for size in wanted:
        ops.require_at_most(0, size, Complaint("ConstantOfShape", "sizes of at least 0", (wanted,)))
    return ops.full(wanted, 0.0 if value is None else ops.reshape(ops.constant(value), ()))


@converts("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    dtype = start.dtype
    if not dtypes.is_float(dtype):
        working = dtypes.int64
    elif dtype.itemsize == 2:
        working = element_type(stash_type, f"the stash_type of Range {current_origin()}")
    else:
        working = dtype
    start, limit, delta = (ops.reshape(x, ()).astype(working) for x in (start, limit, delta))
    return (start + ops.iota(_count(limit - start, delta)).astype(working) * delta).astype(dtype)


def _count(distance: Tensor, delta: Tensor) -> Size:
    if dtypes.is_float(delta.dtype):
        count = ops.ceil(distance.astype(dtypes.float64) / delta).astype(dtypes.int64)
    else:
        whole, step = ops.known(distance), ops.known(delta)
        if whole is not None and step is not None and step.dtype != object and step != 0:
            sign = 1 if step > 0 else -1
            return sizes.maximum(sizes.ceil_divide(whole.item() * sign, step.item() * sign), 0)
        count = -(-distance // delta)
    # A step of 0 never arrives, which the check on the size then reports.
    return ops.as_size(ops.where(delta == 0, -1, ops.maximum(count, 0)), "range")
