"""DLPack for memory on a device.

NumPy already makes and takes capsules, and sees to their lifetimes. It never reads the elements to do so, so it is
given a view of the device's addresses, and the capsule's label is changed on the way.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from plait.backends.cuda.device import Device, DeviceArray
from plait.ir import dtypes
from plait.ops.exchange import DLPACK_DEVICE, ExchangeError

_UNSIGNED, _BFLOAT, _LEGACY_STREAM = 1, 4, 1
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Label(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("place", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


def _label(capsule: Any) -> _Label:
    return _Label.from_address(_pointer_in(capsule, b"dltensor"))


def capsule_of(array: DeviceArray) -> Any:
    """Every run has finished when it returns, so a consumer's stream has nothing to wait for."""
    is_bfloat = dtypes.is_bfloat16(array.dtype)
    described = {"shape": array.shape, "typestr": "<u2" if is_bfloat else array.dtype.str, "version": 3}
    capsule = np.asarray(
        SimpleNamespace(array=array, __array_interface__=described | {"data": (array.address, False)})
    ).__dlpack__()
    label = _label(capsule)
    label.place[:], label.code = array.device.place, _BFLOAT if is_bfloat else label.code
    return capsule


def from_dlpack(x: Any, device: Device) -> DeviceArray:
    """Another library's array on `device`, without a copy."""
    label = _label(capsule := x.__dlpack__(stream=_LEGACY_STREAM))
    is_bfloat = label.code == _BFLOAT
    with _as_on_host(label):
        view = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: DLPACK_DEVICE))
    if not view.flags.c_contiguous or not view.flags.aligned:
        raise ExchangeError(
            f"an array on {device.name} must be dense and row-major, but has the strides {view.strides}."
        )
    return DeviceArray(
        device, view.ctypes.data, view.shape, dtypes.bfloat16() if is_bfloat else dtypes.as_dtype(view.dtype), view
    )


@contextmanager
def _as_on_host(label: _Label) -> Iterator[None]:
    place, code = tuple(label.place), label.code
    label.place[:], label.code = DLPACK_DEVICE, _UNSIGNED if code == _BFLOAT else code
    try:
        yield
    finally:
        label.place[:], label.code = place, code
