"""Stands in for onnxruntime's Python API: `import plait.onnxruntime as ort`."""

from plait.onnxruntime import capi
from plait.onnxruntime.binding import IOBinding
from plait.onnxruntime.capi.build_and_package_info import __version__, package_name
from plait.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403
from plait.onnxruntime.refused import refused_attribute as __getattr__

version, cuda_version = __version__, ""


def install() -> None:
    """From now on `import onnxruntime` gives the stand-in, anywhere in this process. Call it before that import."""
    from plait.onnxruntime import installing  # Importing importlib.metadata is slow, so only this pays for it.

    installing.install()


#: The names that programs commonly use. onnxruntime's others are here too.
__all__ = [  # noqa: F405
    "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "IOBinding", "InferenceSession", "ModelMetadata",
    "NodeArg", "OrtValue", "RunOptions", "SessionOptions", "copy_tensors", "disable_telemetry_events",
    "enable_telemetry_events", "get_all_providers", "get_available_providers", "get_build_info", "get_device",
    "install", "set_default_logger_severity", "set_global_thread_pool_sizes", "set_seed",
]  # fmt: skip
