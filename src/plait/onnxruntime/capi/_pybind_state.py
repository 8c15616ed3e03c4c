"""onnxruntime's second name for its native module."""

from plait.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403
from plait.onnxruntime.refused import refused_attribute as __getattr__
