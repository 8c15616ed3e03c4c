"""The part of `onnxruntime.transformers.io_binding_helper` with which packages bind PyTorch's tensors."""

from importlib import import_module
from typing import Any

from plait.errors import ArgumentError
from plait.formats.source.element_types import element_code
from plait.ir import dtypes
from plait.ir.dtypes import DType
from plait.onnxruntime.descriptions import element_name

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return _dtype(ort_type).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return getattr(import_module("torch"), _dtype(ort_type).name)

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return element_code(_dtype(ort_type))


def _dtype(ort_type: str) -> DType:
    for dtype in map(dtypes.as_dtype, ["float32", "float16", "float64", "bool", *_INTEGERS, "bfloat16"]):
        if ort_type == f"tensor({element_name(dtype)})":
            return dtype
    raise ArgumentError(f"TypeHelper does not know the type {ort_type!r}.")
