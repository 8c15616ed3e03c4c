"""A GPU as a `Backend`. Its buffers are device arrays, and its code takes ndarrays too."""

from collections.abc import Mapping
from typing import Any

from plait.backends.cuda.device import DeviceArray
from plait.backends.cuda.executable import Executable
from plait.backends.cuda.tensors import borrowed, device_at, resident
from plait.backends.interface import Buffer, Entry, host_array
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, TensorType, Updates
from plait.ops import Tensor
from plait.ops.exchange import DLPACK_CUDA, DLPACK_SIMULATED, gpu_of
from plait.ops.residence import resident_tensor
from plait.options import CompileOptions


class Cuda:
    def __init__(self, which: str) -> None:
        """`which` is a device's number, "simulated", or empty for the first."""
        self.device = device_at((DLPACK_SIMULATED, 0) if which == "simulated" else (DLPACK_CUDA, int(which or 0)))
        self._reader = f"a function compiled for {self.device.name}"

    def compile(
        self, graph: Graph, weights: Mapping[int, Array], updates: Updates, options: CompileOptions
    ) -> Executable:
        """`winograd`, `precision` and `repack` change nothing here."""
        return Executable(graph, weights, self.device, updates, checked=options.checked)

    def ready(self, value: Any) -> Buffer:
        if isinstance(value, Tensor):
            if value._resident and self.holds(value._resident.buffer):
                return value._resident.buffer
        elif gpu_of(value) == self.device.place:
            return borrowed(value, self.device.place)
        return host_array(value, self._reader)

    def kept(self, tensor: Tensor) -> Buffer:
        if not self.holds(buffer := self.ready(tensor)):
            buffer = self._uploaded(buffer)
            tensor._resident = resident(buffer, is_home=False)
        return buffer

    def copy(self, tensor: Tensor) -> Buffer:
        buffer = self.ready(tensor)
        return buffer.copy() if self.holds(buffer) else self._uploaded(buffer)

    def holds(self, buffer: object) -> bool:
        return isinstance(buffer, DeviceArray) and buffer.device is self.device

    def tensor(self, type: TensorType, buffer: DeviceArray) -> Tensor:
        return resident_tensor(type, resident(buffer))

    def to_host(self, entry: Entry) -> Entry:
        return lambda *arguments: [result.to_host() for result in entry(*arguments)]

    def _uploaded(self, array: Array) -> DeviceArray:
        with self.device.current():
            return self.device.holding(array)
