"""A GPU on the host, for testing: the same plan and kernels, with guard pages around its memory."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from plait.backends.cpu import guards
from plait.backends.cuda.device import Device, DeviceArray, Launcher
from plait.ir.dtypes import Array, DType
from plait.kernel import jit, linking
from plait.kernel.function import Module
from plait.kernel.target import host
from plait.ops.exchange import DLPACK_SIMULATED

_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class Simulation(Device):
    place = (DLPACK_SIMULATED, 0)
    # Few, so that blocks have to loop.
    most_blocks = 5
    #: The order of the blocks of a grid and the threads of a block. Only a race makes a result depend on it.
    backwards = False

    def __init__(self) -> None:
        super().__init__()
        self.target = replace(host(), platform=host().platform._replace(has_libm=False))
        self._memory: dict[int, Array] = {}

    def load(self, module: Module, names: Sequence[str]) -> Mapping[str, Launcher]:
        library = linking.library(jit.machine_code(module), names)
        return {name: partial(self._launch, library, name) for name in names}

    def _launch(self, library: linking.Library, name: str, blocks: int, arguments: Sequence[int]) -> None:
        words = np.array(arguments, np.int64)
        _Kernel(library.addresses[name])(words.ctypes.data, blocks, self.backwards)

    def upload(self, address: int, array: Array) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, array: Array, address: int) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def wait(self) -> None:
        """Each launch has finished when it returns."""

    def empty(self, shape: Sequence[int], dtype: DType) -> DeviceArray:
        """Memory that is used again must not hold an earlier run's right answer."""
        array = super().empty(shape, dtype)
        self._memory[array.address].fill(guards.POISON)
        return array

    def _allocate(self, size: int) -> int | None:
        try:
            memory = guards.guarded_bytes(size, guards.SIDES[-1])
        except (MemoryError, OSError, OverflowError):
            return None
        self._memory[memory.ctypes.data] = memory
        return int(memory.ctypes.data)

    def _free(self, address: int) -> None:
        del self._memory[address]
