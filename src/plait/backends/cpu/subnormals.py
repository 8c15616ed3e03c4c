"""Rewrites that read a product's subnormal weights and biases as zeros.

Weight decay leaves whole channels of some real models there, and an Intel processor takes a hundred times as
long over each multiplication that meets one. Values that arrive at run time are never changed.
"""

import numpy as np

from plait import ops
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import Payload
from plait.lowering.contraction import CONTRACT
from plait.ops import Tensor
from plait.ops.shapes import BROADCAST, RESHAPE, TRANSPOSE
from plait.passes.engine import Call, producer

_LEAST_NORMAL = np.finfo(np.float32).smallest_normal
# In a tensor with no larger element, tiny numbers are taken to be meant.
_LEAST_PEAK = 2.0**-32


class Subnormals:
    """The rules for one compilation, in which all the uses of a weight share one flushed copy."""

    def __init__(self) -> None:
        self._copies: dict[Payload, Array | None] = {}

    def flush_weights(self, call: Call) -> Tensor | None:
        a, b = call.operands
        if (flushed := self._flushed(b)) is not None:
            return ops.apply(call.op, a, flushed, **call.attrs)
        return None if (flushed := self._flushed(a)) is None else ops.apply(call.op, flushed, b, **call.attrs)

    def flush_bias(self, call: Call) -> Tensor | None:
        """Else a dead channel would pass a subnormal number on to the next product."""
        for x, bias in (call.operands, call.operands[::-1]):
            if _is_product(x) and (flushed := self._flushed(bias)) is not None:
                return x + flushed
        return None

    def _flushed(self, x: Tensor) -> Tensor | None:
        repeated = producer(x, BROADCAST)
        if x.dtype != dtypes.float32 or (array := ops.known(repeated.operands[0] if repeated else x)) is None:
            return None
        if (key := Payload(array)) not in self._copies:
            self._copies[key] = _without_subnormals(array)
        return None if (copy := self._copies[key]) is None else ops.broadcast_to(ops.constant(copy), x.shape)


def _is_product(x: Tensor) -> bool:
    while view := producer(x, TRANSPOSE) or producer(x, RESHAPE):
        (x,) = view.operands
    summed = producer(x, ops.sum)
    return bool(producer(summed.operands[0], ops.multiply) if summed else producer(x, CONTRACT))


def _without_subnormals(array: Array) -> Array | None:
    is_subnormal = (array < _LEAST_NORMAL) & (array > -_LEAST_NORMAL) & (array != 0)
    if not is_subnormal.any() or not np.abs(array).max() >= _LEAST_PEAK:
        return None
    # A read-only array keeps its identity in the graph.
    return ops.constant(np.where(is_subnormal, np.float32(0), array)).compute()
