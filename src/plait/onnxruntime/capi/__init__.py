"""The modules from which programs import onnxruntime's exception classes, and a few other names."""

from plait.onnxruntime.capi import (
    _pybind_state,
    build_and_package_info,
    onnxruntime_inference_collection,
    onnxruntime_pybind11_state,
)
