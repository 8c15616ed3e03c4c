"""Where onnxruntime defines its classes that are written in Python."""

from plait.onnxruntime.binding import IOBinding
from plait.onnxruntime.enums import OrtDeviceVendorId
from plait.onnxruntime.providers import OrtDevice
from plait.onnxruntime.refused import refused_attribute as __getattr__
from plait.onnxruntime.session import InferenceSession
from plait.onnxruntime.values import OrtValue, copy_tensors

Session = InferenceSession


def get_ort_device_type(device_type: str) -> int:
    return OrtDevice.make(device_type, 0).device_type()
