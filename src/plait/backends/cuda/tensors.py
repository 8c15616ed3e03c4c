"""The process's devices, and tensors that lie on them."""

from functools import partial
from typing import Any

from plait.backends.cuda import dlpack
from plait.backends.cuda.device import Device, DeviceArray
from plait.backends.cuda.driver import Gpu
from plait.backends.cuda.simulation import Simulation
from plait.ir.locks import fork_safe_lock
from plait.ops.exchange import DLPACK_SIMULATED, Resident

_devices: dict[tuple[int, int], Device] = {}
_opening = fork_safe_lock()


def device_at(place: tuple[int, int]) -> Device:
    """The one object for a device, as DLPack names it."""
    with _opening:
        if place not in _devices:
            _devices[place] = Simulation() if place[0] == DLPACK_SIMULATED else Gpu(place[1])
        return _devices[place]


def resident(array: DeviceArray, *, is_home: bool = True) -> Resident:
    return Resident(array, array.device.place, is_home, array.to_host, partial(dlpack.capsule_of, array))


def borrowed(x: Any, place: tuple[int, int]) -> DeviceArray:
    """Another library's array at `place`."""
    return dlpack.from_dlpack(x, device_at(place))
