"""A GPU on the host, for testing: the same plan and kernels, with guard pages around its memory."""

import ctypes
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from plait.backends.cpu import guards
from plait.backends.cuda.device import Device, Launcher
from plait.ir.dtypes import Array
from plait.kernel import jit
from plait.kernel.function import Module
from plait.kernel.target import host

_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_DLPACK_OTHER = 12


class Simulation(Device):
    """The threads of a block go forwards in one launch and backwards in the next."""

    name, place = "cuda:simulated", (_DLPACK_OTHER, 0)
    # Few, so that blocks have to loop.
    most_blocks = 5

    def __init__(self) -> None:
        super().__init__()
        self.target = replace(host(), has_libm=False)
        self._memory: dict[int, Array] = {}
        self._launches = itertools.count()

    def load(self, module: Module, names: Sequence[str]) -> Mapping[str, Launcher]:
        library = jit.Library(jit.machine_code(module), names, {}) if names else None
        return {name: partial(self._launch, library, name) for name in names if library}

    def _launch(self, library: jit.Library, name: str, blocks: int, arguments: Sequence[int]) -> None:
        words = np.array(arguments, np.int64)
        _Kernel(library.addresses[name])(words.ctypes.data, blocks, next(self._launches) % 2)

    def upload(self, address: int, array: Array) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, array: Array, address: int) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def wait(self) -> None:
        """Each launch has finished when it returns."""

    def _allocate(self, size: int) -> int | None:
        try:
            memory = guards.guarded_bytes(size, guards.SIDES[-1])
        except (MemoryError, OSError, OverflowError):
            return None
        self._memory[memory.ctypes.data] = memory
        return int(memory.ctypes.data)

    def _free(self, address: int) -> None:
        del self._memory[address]
