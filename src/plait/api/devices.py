"""Where compiled code runs, and how tensors get there and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from plait.cache.entries import aligned_array
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, TensorType
from plait.ops import Tensor
from plait.ops.exchange import DLPACK_CUDA, DLPACK_SIMULATED
from plait.ops.residence import on_host
from plait.options import CompileOptions

if TYPE_CHECKING:
    from plait.backends.cpu.executable import Executable
    from plait.backends.cpu.image import Options
    from plait.kernel.target import Target


class Compiler(Protocol):
    def __call__(
        self, graph: Graph, constants: Mapping[int, Array], updates: tuple[tuple[int, int], ...] = ()
    ) -> Executable:
        """Code in which the inputs at the positions in `constants` are frozen. See `Options` for `updates`."""


class Host:
    """The CPU. A buffer is what its code reads and writes: here an ndarray."""

    _reader = "a function compiled for the CPU"

    def compiler(self, chosen: CompileOptions, *, for_model: bool = False) -> Compiler:
        """Code `for_model` returns ndarrays whatever the device, and keeps a packed copy of narrow weights."""
        # Importing LLVM is slow, so only a compilation pays for it.
        from plait.backends.cpu.executable import CheckedExecutable, Executable

        kind = CheckedExecutable if chosen.checked else Executable
        options = compiler_options(chosen, for_model=for_model)
        return lambda graph, constants, updates=(): kind(graph, constants, options._replace(updates=updates))

    def ready(self, value: Any) -> Array:
        """An argument as something that code can read: `value` itself, if it is one."""
        array = value.compute() if isinstance(value, Tensor) else on_host(value, self._reader)
        if array.dtype not in dtypes.NATIVE or not (flags := array.flags).c_contiguous or not flags.aligned:
            return np.require(array, dtypes.as_dtype(array.dtype), ["C_CONTIGUOUS", "ALIGNED"])
        return array

    def kept(self, tensor: Tensor) -> Array:
        """Like `ready`, for a tensor that many calls will read."""
        return self.ready(tensor)

    def holds(self, buffer: object) -> bool:
        return type(buffer) is np.ndarray

    def copy(self, tensor: Tensor) -> Array:
        buffer = aligned_array(tensor.type)
        buffer[...] = tensor.compute()
        return buffer

    def tensor(self, type: TensorType, buffer: Array) -> Tensor:
        return Tensor(type, buffer)


HOST = Host()


def device_named(name: str) -> Host:
    if name == "cpu":
        return HOST
    from plait.api.gpus import OnGpu

    which = name.partition(":")[2]
    return OnGpu((DLPACK_SIMULATED, 0) if which == "simulated" else (DLPACK_CUDA, int(which or 0)))


def compiler_options(chosen: CompileOptions, *, for_model: bool = True, target: Target | None = None) -> Options:
    from plait.backends.cpu.image import Options
    from plait.backends.cpu.pool import available_threads
    from plait.kernel.target import host

    threads = int(chosen.threads or available_threads())
    return Options(target or host(), threads, bool(chosen.winograd), repacks=for_model, precision=chosen.precision)
