"""Stands in for onnxruntime's Python API: `import plait.onnxruntime as ort`."""

from plait.onnxruntime.descriptions import ModelMetadata, NodeArg
from plait.onnxruntime.options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    set_default_logger_severity,
)
from plait.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from plait.onnxruntime.session import InferenceSession

#: Programs compare this with a least version of onnxruntime, so it is that of the API and not plait's own.
__version__ = "1.32.0"

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]
