"""The element types in which each operator is written.

The standard leaves out some types, and runtimes leave out more. An operator is written in a type that
onnxruntime has too, between two casts if need be.
"""

import numpy as np

from plait.ir import dtypes
from plait.ir.dtypes import DType, bool_, float16, float32, float64, int8, int32, int64, uint8, uint32, uint64

_FLOATS = frozenset({float16, float32, float64})
_INTEGERS = frozenset(filter(dtypes.is_integer, dtypes.NATIVE))
_COMMON = _FLOATS | {int32, int64}
_GROUPS = {
    "Atan Ceil Conv ConvTranspose Cos Erf Exp Floor Log Mod Round Sin Sqrt Tanh": _FLOATS,
    "AveragePool Gelu LayerNormalization LogSoftmax MaxPool Relu Sigmoid Softmax Softplus": _FLOATS,
    "ReduceLogSumExp ReduceMean": _FLOATS,
    "CumSum MatMul Pow ReduceMax ReduceMin ReduceProd ReduceSum TopK": _COMMON,
    "Neg": _COMMON | {int8},
    "Where": _COMMON | {uint8},
    "Max Min": _COMMON | {uint32, uint64},
    "Pad": _COMMON | {int8, uint8, uint32, uint64},
    "Abs Add Div Less LessOrEqual Mul Sub": _FLOATS | _INTEGERS,
    "Equal Expand": _FLOATS | _INTEGERS | {bool_},
    "ScatterElements": _INTEGERS | {float32, float64},
    "BitShift": frozenset({uint8, uint32, uint64}),
}
_TYPES = {op_type: types for group, types in _GROUPS.items() for op_type in group.split()}


def carrier(op_type: str, dtype: DType) -> DType:
    """The type in which to write an operator on `dtype`. It holds every value, but for uint64 only the bits."""
    types = _TYPES.get(op_type)
    if types is None or dtype in types:
        return dtype
    if dtypes.is_float(dtype):
        return float32
    return next((wide for wide in (uint8, int32, uint32) if wide in types and np.can_cast(dtype, wide)), int64)
