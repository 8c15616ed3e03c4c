"""ONNX's numbers for element types."""

from plait.errors import FormatError, UnsupportedError
from plait.ir import dtypes
from plait.ir.dtypes import DType

# In the order of `TensorProto.DataType`, so that converters need not import protobuf.
_NAMES = (
    *("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool"),
    *("float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4", "int4", "float4e2m1"),
    *("float8e8m0", "uint2", "int2", "float6e2m3", "float6e3m2"),
)
_SUPPORTED = frozenset(_NAMES[1:17]) - {"string", "complex64", "complex128"}


def element_type(code: int, owner: str) -> DType:
    """The element type that `code` stands for. `owner` says, for an error, what has that type."""
    if code <= 0:
        raise FormatError(f"{owner} has no element type.")
    name = _NAMES[code] if code < len(_NAMES) else f"number {code}"
    if name not in _SUPPORTED:
        raise UnsupportedError(f"{owner} has the element type {name}, which plait does not support.")
    return dtypes.as_dtype(name)


def element_code(dtype: DType) -> int:
    return _NAMES.index(dtype.name)
