"""Execution providers, devices and kinds of memory. plait has one of each: the CPU's."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from plait.errors import ArgumentError
from plait.ir.graph import quoted
from plait.onnxruntime.enums import (
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtHardwareDeviceType,
    OrtMemoryInfoDeviceType,
    OrtMemType,
)
from plait.onnxruntime.errors import misuse, refusal

CPU = "CPUExecutionProvider"
_GPU_NAMES = ("cuda", "gpu", "dml", "webgpu")
_DEVICE_TYPES = {"cpu": 0, **dict.fromkeys(_GPU_NAMES, 1), "fpga": 2, "npu": 3, "cann": 3}


def get_available_providers() -> list[str]:
    """Only the CPU's."""
    return [CPU]


def get_all_providers() -> list[str]:
    """Only the CPU's."""
    return [CPU]


def get_device() -> str:
    """Always "CPU"."""
    return "CPU"


def as_list(given: Any) -> list[Any]:
    """An argument that lists things: None is none of them, and a name or any other single thing is one."""
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def check_providers(providers: Sequence[Any] | None, options: Sequence[Mapping[Any, Any]] | None) -> None:
    """Takes names and (name, options) pairs. Like onnxruntime, it warns of those that it lacks, and goes on."""
    providers, options = as_list(providers), as_list(options)
    if options and providers and len(options) != len(providers):
        raise ArgumentError(f"provider_options needs {len(providers)} entries, like providers, but got {len(options)}.")
    for provider in providers:
        match provider:
            case str(name) | (str(name), Mapping()):
                if name != CPU:
                    warnings.warn(f"the provider {quoted(name)} is not available; using {CPU}.", stacklevel=3)
            case _:
                raise ArgumentError(f"a provider is a name or a (name, options) pair, but got {provider!r}.")


def require_cpu(device: "str | OrtDevice") -> None:
    if not (device.device_type() == 0 if isinstance(device, OrtDevice) else str(device).lower() == "cpu"):
        raise refusal(f"memory on the device {device!r}", 'its stand-in for onnxruntime has only "cpu".')


class OrtDevice:
    """Names a device. Any can be named, but only the CPU can hold a value."""

    def __init__(self, device_type: int, mem_type: int, *ids: int) -> None:
        self._type, self._mem_type = device_type, mem_type
        self._vendor_id, self._id = (0, *ids)[-2:]

    def __repr__(self) -> str:
        return f"OrtDevice({self._type}, {self._mem_type}, {self._vendor_id}, {self._id})"

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> "OrtDevice":
        if ort_device_name not in _DEVICE_TYPES:
            raise misuse(f"there is no kind of device {ort_device_name!r}.")
        usual_vendor = {"cuda": 0x10DE, "dml": 0x1414, "cann": 0x19E5}.get(ort_device_name, 0)
        return OrtDevice(_DEVICE_TYPES[ort_device_name], 0, usual_vendor if vendor_id < 0 else vendor_id, device_id)

    def device_id(self) -> int:
        return self._id

    def device_type(self) -> int:
        return self._type

    def device_vendor_id(self) -> int:
        return self._vendor_id

    def device_mem_type(self) -> int:
        return self._mem_type

    # onnxruntime's `capi` has a second class of this name, with these.
    vendor_id, mem_type = device_vendor_id, device_mem_type
    cpu = default_memory = staticmethod(lambda: 0)
    gpu = cuda = dml = webgpu = staticmethod(lambda: 1)
    fpga = staticmethod(lambda: 2)
    npu = cann = staticmethod(lambda: 3)


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0
    _device_type: OrtMemoryInfoDeviceType | None = None

    @staticmethod
    def create_v2(
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
    ) -> "OrtMemoryInfo":
        mem_type = OrtMemType.DEFAULT
        return OrtMemoryInfo(name, allocator_type, device_id, mem_type, device_mem_type, vendor_id, device_type)

    @property
    def _device(self) -> str:
        return self.name if self._device_type is None else self._device_type.name


CPU_MEMORY = OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, OrtMemType.DEFAULT)


@dataclass
class OrtArenaCfg:
    """Only remembered: plait plans a model's memory when it compiles. The first argument may be a dict of them all."""

    max_mem: Any = 0
    arena_extend_strategy: int = -1
    initial_chunk_size_bytes: int = -1
    max_dead_bytes_per_chunk: int = -1
    initial_growth_chunk_size_bytes: int = -1
    max_power_of_two_extend_bytes: int = -1

    def __post_init__(self) -> None:
        if isinstance(settings := self.max_mem, Mapping):
            if unknown := settings.keys() - vars(self).keys():
                raise misuse(f"an arena has no setting {unknown.pop()!r}.")
            vars(self).update({"max_mem": 0, **settings})


@dataclass(frozen=True)
class OrtHardwareDevice:
    type: OrtHardwareDeviceType = OrtHardwareDeviceType.CPU
    vendor: str = ""
    vendor_id: int = 0
    device_id: int = 0
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OrtEpDevice:
    ep_name: str = CPU
    ep_vendor: str = "plait"
    ep_metadata: dict[str, str] = field(default_factory=dict)
    ep_options: dict[str, str] = field(default_factory=dict)
    device: OrtHardwareDevice = field(default_factory=OrtHardwareDevice)

    def memory_info(self, memory_type: OrtDeviceMemoryType) -> OrtMemoryInfo | None:
        return CPU_MEMORY if memory_type == OrtDeviceMemoryType.DEFAULT else None

    def create_sync_stream(self) -> NoReturn:
        raise misuse("the CPU has no streams.")


def get_ep_devices() -> list[OrtEpDevice]:
    """Only the CPU."""
    return [OrtEpDevice()]


def get_hardware_devices() -> list[OrtHardwareDevice]:
    return [OrtHardwareDevice()]
