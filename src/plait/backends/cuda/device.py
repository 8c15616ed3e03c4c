"""What a plan asks of a device, whether real or simulated, and arrays in its memory."""

import math
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np

from plait.errors import OutOfMemoryError
from plait.ir.dtypes import Array, DType
from plait.kernel.function import Module
from plait.kernel.target import Target

#: Launches a kernel on a grid of so many blocks, with its arguments as 64-bit words. It holds its module.
Launcher: TypeAlias = Callable[[int, Sequence[int]], None]
# Each run allocates its outputs, and the driver is slow at that.
_MOST_SPARE_BLOCKS = 64


class Device(ABC):
    """All but `current` are called within `current`. Work is done in the order in which it is asked for."""

    name: str
    target: Target
    #: As DLPack has it: the kind of device, and which one.
    place: tuple[int, int]
    #: The largest grid that is launched. Each block loops if there is more work than that.
    most_blocks: int

    def __init__(self) -> None:
        #: Memory that has been let go, by size and address. Finalisers add to it, so they never call the driver.
        self._spare: deque[tuple[int, int]] = deque()

    def current(self) -> AbstractContextManager[object]:
        return nullcontext()

    @abstractmethod
    def load(self, module: Module, names: Sequence[str]) -> Mapping[str, Launcher]: ...

    @abstractmethod
    def upload(self, address: int, array: Array) -> None: ...

    @abstractmethod
    def download(self, array: Array, address: int) -> None:
        """Returns when the work before it is done, and the array is filled."""

    @abstractmethod
    def copy(self, destination: int, source: int, size: int) -> None: ...

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def _allocate(self, size: int) -> int | None: ...

    @abstractmethod
    def _free(self, address: int) -> None: ...

    def empty(self, shape: Sequence[int], dtype: DType) -> "DeviceArray":
        size = max(math.prod(shape) * dtype.itemsize, 1)
        address = self._reused(size) or self._allocate(size)
        if address is None:
            self._reused(0, keep=0)
            if (address := self._allocate(size)) is None:
                raise OutOfMemoryError(f"the run needs {size:,} bytes more than {self.name} has free.")
        array = DeviceArray(self, address, tuple(shape), dtype)
        weakref.finalize(array, self._spare.append, (size, address)).atexit = False
        return array

    def _reused(self, size: int, keep: int = _MOST_SPARE_BLOCKS) -> int | None:
        for left in reversed(range(len(self._spare))):
            try:
                spare = self._spare.popleft()
            except IndexError:
                break
            if spare[0] == size:
                return spare[1]
            self._spare.append(spare) if left < keep else self._free(spare[1])
        return None

    def holding(self, array: Array) -> "DeviceArray":
        copy = self.empty(array.shape, array.dtype)
        if array.size:
            self.upload(copy.address, np.ascontiguousarray(array))
        return copy

    def read(self, address: int, shape: Sequence[int], dtype: DType) -> Array:
        if (array := np.empty(shape, dtype)).size:
            self.download(array, address)
        return array


class DeviceArray:
    """A dense array on a device. `owner` is whatever else must live for as long as it does."""

    def __init__(self, device: Device, address: int, shape: tuple[int, ...], dtype: DType, owner: Any = None) -> None:
        self.device, self.address, self.shape, self.dtype, self._owner = device, address, shape, dtype, owner
        self.ndim, self.nbytes = len(shape), math.prod(shape) * dtype.itemsize

    def to_host(self) -> Array:
        with self.device.current():
            return self.device.read(self.address, self.shape, self.dtype)

    def copy(self) -> "DeviceArray":
        with self.device.current():
            copy = self.device.empty(self.shape, self.dtype)
            if self.nbytes:
                self.device.copy(copy.address, self.address, self.nbytes)
        return copy
