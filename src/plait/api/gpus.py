"""A GPU as `jit` and `Model.compile` use it. Its buffers are device arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

from plait.api.devices import Compiler, Host
from plait.backends.cuda.device import DeviceArray
from plait.backends.cuda.executable import Executable, Prepared
from plait.backends.cuda.tensors import borrowed, device_at, resident
from plait.errors import ArgumentError
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, TensorType
from plait.ops import Tensor
from plait.ops.exchange import gpu_of
from plait.ops.residence import resident_tensor
from plait.options import CompileOptions


class OnGpu(Host):
    def __init__(self, place: tuple[int, int]) -> None:
        self._device = device_at(place)
        self._reader = f"a function compiled for {self._device.name}"

    def compiler(self, chosen: CompileOptions, *, for_model: bool = False) -> Compiler:
        """Nothing here is Winograd's or in bfloat16, so `winograd` and `precision` change nothing."""
        if chosen.threads is not None:
            raise ArgumentError(f"threads is for the CPU, but the device is {self._device.name}.")

        def compile(graph: Graph, constants: Mapping[int, Array], updates: tuple[tuple[int, int], ...] = ()) -> Any:
            return (_ToHost if for_model else Executable)(
                graph, constants, self._device, updates, checked=chosen.checked
            )

        return compile

    def ready(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return borrowed(value, self._device.place) if gpu_of(value) == self._device.place else super().ready(value)
        buffer = value._resident and value._resident.buffer
        return buffer if self.holds(buffer) else super().ready(value)

    def kept(self, tensor: Tensor) -> Any:
        if not self.holds(buffer := self.ready(tensor)):
            with self._device.current():
                buffer = self._device.holding(buffer)
            tensor._resident = resident(buffer, is_home=False)
        return buffer

    def holds(self, buffer: object) -> bool:
        return isinstance(buffer, DeviceArray) and buffer.device is self._device

    def copy(self, tensor: Tensor) -> Any:
        if self.holds(buffer := self.ready(tensor)):
            return buffer.copy()
        with self._device.current():
            return self._device.holding(buffer)

    def tensor(self, type: TensorType, buffer: Any) -> Tensor:
        return resident_tensor(type, resident(buffer))


class _ToHost(Executable):
    def run(
        self, prepared: Prepared, inputs: Sequence[Any], into: Mapping[int, DeviceArray] | None = None
    ) -> list[Any]:
        return [array.to_host() for array in super().run(prepared, inputs, into)]
