"""A GPU as `jit` and `Model.compile` use it. Its buffers are device arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

from plait.api.devices import Compiler, Host
from plait.backends.cuda import dlpack
from plait.backends.cuda.device import DeviceArray
from plait.backends.cuda.driver import Gpu
from plait.backends.cuda.executable import Executable, Prepared
from plait.backends.cuda.simulation import Simulation
from plait.errors import ArgumentError
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, TensorType
from plait.ops import Tensor
from plait.ops.exchange import Resident
from plait.ops.residence import resident_tensor


class OnGpu(Host):
    def __init__(self, which: str) -> None:
        self._device = Simulation() if which == "simulated" else Gpu(int(which or 0))

    def compiler(
        self, threads: int | None, *, winograd: bool, checked: bool = False, to_host: bool = False
    ) -> Compiler:
        """No convolution here is Winograd's, so `winograd` changes nothing."""
        if threads is not None:
            raise ArgumentError(f"threads is for the CPU, but the device is {self._device.name}.")

        def compile(graph: Graph, constants: Mapping[int, Array], updates: tuple[tuple[int, int], ...] = ()) -> Any:
            return (_ToHost if to_host else Executable)(graph, constants, self._device, updates, checked=checked)

        return compile

    def ready(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return (
                value._resident.buffer
                if value._resident and self.holds(value._resident.buffer)
                else super().ready(value)
            )
        if hasattr(value, "__dlpack_device__") and tuple(value.__dlpack_device__()) == self._device.place:
            return dlpack.from_dlpack(value, self._device)
        return super().ready(value)

    def kept(self, tensor: Tensor) -> Any:
        if not self.holds(buffer := self.ready(tensor)):
            with self._device.current():
                buffer = self._device.holding(buffer)
            tensor._resident = self._resident(buffer, is_home=False)
        return buffer

    def holds(self, buffer: object) -> bool:
        return isinstance(buffer, DeviceArray) and buffer.device is self._device

    def copy(self, tensor: Tensor) -> Any:
        if self.holds(buffer := self.ready(tensor)):
            return buffer.copy()
        with self._device.current():
            return self._device.holding(buffer)

    def tensor(self, type: TensorType, buffer: Any) -> Tensor:
        return resident_tensor(type, self._resident(buffer, is_home=True))

    def _resident(self, buffer: DeviceArray, *, is_home: bool) -> Resident:
        return Resident(
            buffer,
            self._device.place,
            is_home,
            buffer.to_host,
            lambda copy: dlpack.capsule_of(buffer.copy() if copy else buffer),
        )


class _ToHost(Executable):
    def run(
        self, prepared: Prepared, inputs: Sequence[Any], into: Mapping[int, DeviceArray] | None = None
    ) -> list[Any]:
        return [array.to_host() for array in super().run(prepared, inputs, into)]
