"""The distinct elements or slices of a tensor."""

import numpy as np

from plait import ops
from plait.array.sets import unique_all
from plait.formats.onnx.narrow import numbers
from plait.formats.source.converters import converts
from plait.formats.source.element_types import STRING
from plait.formats.source.values import AnyTensor, codes_of, in_python, moved
from plait.ir import dtypes, sizes
from plait.ir.dtypes import Array
from plait.ir.graph import TensorType
from plait.ops import Tensor
from plait.ops.loops import Tensors


@converts("Unique")
def unique(x: AnyTensor, *, axis: int | None = None, sorted: int = 1) -> list[AnyTensor]:
    if axis is None:
        x = moved(lambda codes: ops.reshape(codes, (codes.size,)), x)
    axis = ops.normalize_axis("Unique", axis or 0, codes_of(x))
    if x.dtype != STRING:
        keys = ops.stop_gradient(numbers(x))
    else:
        keys = in_python(_alphabetical, [TensorType(dtypes.int64, x.shape)], [x])[0] if sorted else codes_of(x)
    _, firsts, inverse, counts = unique_all(keys if keys.ndim == 1 else _ranks(ops.moveaxis(keys, axis, -1)))
    if not sorted:
        order = ops.argsort(firsts)
        firsts, counts = ops.lookup(firsts, order, 0), ops.lookup(counts, order, 0)
        inverse = ops.lookup(ops.argsort(order), inverse, 0)
    return [moved(lambda codes: ops.lookup(codes, firsts, axis), x), firsts, inverse, counts]


def _alphabetical(texts: Array) -> list[Array]:
    return [np.unique(texts, return_inverse=True)[1].reshape(texts.shape)]


def _ranks(x: Tensor) -> Tensor:
    """For each slice along the last axis, its rank in lexicographic order. Equal slices share one."""
    count = x.shape[-1]
    digits, places = ops.reshape(x, (sizes.product(x.shape[:-1]), count)), ops.iota(count)

    def sort_by(order: Tensors, digit: Tensors) -> tuple[Tensors, Tensors]:
        return [ops.lookup(order[0], ops.argsort(ops.lookup(digit[0], order[0], 0)), 0)], []

    # A stable sort by each digit, from the least significant on.
    (order,), _ = ops.scan(sort_by, [places], [digits], digits.shape[0], reverse=True)
    before = ops.lookup(order, ops.maximum(places - 1, 0), 0)
    differs = ops.max(ops.lookup(digits, order, 1) != ops.lookup(digits, before, 1), 0)
    return ops.scatter(places, order, ops.cumulative_sum(differs.astype(dtypes.int64), 0), 0)
