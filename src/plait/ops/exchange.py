"""What the Array API standard asks of tensors that pass between libraries: a version, a device and DLPack."""

from collections.abc import Callable
from typing import Any, NamedTuple

from plait.errors import ArgumentError, UnsupportedError
from plait.ir.dtypes import Array
from plait.ops.origins import complain

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
DEVICE = "cpu"
#: DLPack's number for the CPU, and which one.
DLPACK_DEVICE = (1, 0)
#: Its numbers for NVIDIA's GPUs, and for the devices that it leaves to each library.
DLPACK_CUDA, DLPACK_SIMULATED = 2, 12


class ExchangeError(UnsupportedError, BufferError):
    """Memory cannot pass through DLPack. The protocol demands a `BufferError`."""


class Resident(NamedTuple):
    """A tensor's elements on a device."""

    buffer: Any
    #: As DLPack names it.
    place: tuple[int, int]
    #: Whether the tensor was made there, rather than copied there.
    is_home: bool
    fetch: Callable[[], Array]
    #: Given DLPack's `max_version` and `copy`.
    capsule: Callable[[tuple[int, int] | None, bool | None], Any]


def require_device(operation: str, device: object) -> None:
    if device is not None and not (isinstance(device, str) and device == DEVICE):
        raise complain(operation, f"the device {DEVICE!r}", repr(device), kind=ArgumentError)


def gpu_of(x: Any) -> tuple[int, int] | None:
    """The GPU on which any library's array lies, if it does."""
    try:
        kind, number = x.__dlpack_device__()
    except (AttributeError, BufferError, TypeError):  # It is no array, or lies on several devices.
        return None
    return (int(kind), int(number)) if kind in (DLPACK_CUDA, DLPACK_SIMULATED) else None


def name_of(gpu: tuple[int, int]) -> str:
    return f"cuda:{'simulated' if gpu[0] == DLPACK_SIMULATED else gpu[1]}"


def knows_read_only(max_version: tuple[int, int] | None) -> bool:
    return max_version is not None and max_version[0] >= 1


def capsule(array: Array, *, max_version: tuple[int, int] | None, copy: bool | None, **options: Any) -> Any:
    """A read-only array as a DLPack capsule. PyTorch ignores that flag, so only `copy=False` shares its memory."""
    can_be_read_only = knows_read_only(max_version)
    if copy is not False:
        array = array.copy()
    try:
        if not can_be_read_only:
            array = array.view()
            array.flags.writeable = True
        return array.__dlpack__(max_version=max_version, **options)
    except (BufferError, RuntimeError, ValueError) as error:
        raise complain("DLPack", "a tensor that NumPy can export", error, kind=ExchangeError) from None
