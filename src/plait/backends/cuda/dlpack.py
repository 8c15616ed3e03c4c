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
from plait.ir.dtypes import Array
from plait.ops.exchange import DLPACK_DEVICE, ExchangeError, knows_read_only
from plait.ops.origins import complain

_UNSIGNED, _BFLOAT, _LEGACY_STREAM = 1, 4, 1
#: By the name of a capsule, how far into it the DLTensor lies.
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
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
    if (name := _name_of(capsule)) not in _OFFSETS:
        raise BufferError(f"a capsule named {name!r}")
    return _Label.from_address(_pointer_in(capsule, name) + _OFFSETS[name])


def capsule_of(array: DeviceArray, max_version: tuple[int, int] | None, copy: bool | None) -> Any:
    """As on the CPU, a consumer gets a copy unless it refuses one."""
    if is_copy := copy is not False:
        array = array.copy()
    array.lend()
    is_bfloat = dtypes.is_bfloat16(array.dtype)
    described = {
        "version": 3,
        "shape": array.shape,
        "typestr": "<u2" if is_bfloat else array.dtype.str,
        "data": (array.address, not is_copy and knows_read_only(max_version)),
    }
    holder = SimpleNamespace(array=array, __array_interface__=described)
    label = _label(capsule := np.asarray(holder).__dlpack__(max_version=max_version))
    label.place[:], label.code = array.device.place, _BFLOAT if is_bfloat else label.code
    return capsule


def from_dlpack(x: Any, device: Device) -> DeviceArray:
    """Another library's array on `device`, without a copy. The default stream then waits for the work on it."""
    try:
        label = _label(capsule := _capsule_from(x))
        is_bfloat = label.code == _BFLOAT
        with _as_on_host(label):
            producer = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: DLPACK_DEVICE)
            described, is_aligned, owner = _description(np.from_dlpack(producer))
    except (BufferError, RuntimeError) as error:
        raise complain("DLPack", f"an array that {device.name} can read", error, kind=ExchangeError) from None
    if described["strides"] or not is_aligned:
        got = f"the strides {described['strides']}" if is_aligned else "one that is not aligned"
        raise complain("DLPack", f"a dense, row-major array on {device.name}", got, kind=ExchangeError)
    dtype = dtypes.bfloat16() if is_bfloat else dtypes.as_dtype(described["typestr"])
    return DeviceArray(device, described["data"][0], described["shape"], dtype, owner)


def _capsule_from(x: Any) -> Any:
    try:
        return x.__dlpack__(stream=_LEGACY_STREAM, max_version=(1, 0), copy=False)
    except TypeError:  # That is how a producer from before version 1.0 answers.
        return x.__dlpack__(stream=_LEGACY_STREAM)


def _description(view: Array) -> tuple[dict[str, Any], bool, Any]:
    """The view itself is not kept: a debugger that printed it would read the device's addresses."""
    return view.__array_interface__, view.flags.aligned, view.base


@contextmanager
def _as_on_host(label: _Label) -> Iterator[None]:
    place, code = tuple(label.place), label.code
    label.place[:], label.code = DLPACK_DEVICE, _UNSIGNED if code == _BFLOAT else code
    try:
        yield
    finally:
        label.place[:], label.code = place, code
