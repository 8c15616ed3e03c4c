"""What a plan asks of a device, whether real or simulated, and arrays in its memory."""

import math
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from plait.errors import OutOfMemoryError
from plait.ir.dtypes import Array, DType
from plait.kernel.function import Module
from plait.kernel.target import Target
from plait.ops.exchange import name_of

#: Launches a kernel on a grid of so many blocks, with its arguments as 64-bit words. It holds its module.
Launcher: TypeAlias = Callable[[int, Sequence[int]], None]
# Each run allocates its outputs, and the driver is slow at that.
_MOST_SPARE_BLOCKS = 64


@dataclass(eq=False)
class _Memory:
    address: int
    size: int
    #: Whether another library has seen it. That one's streams may still be using it after it is let go.
    was_lent: bool = False


class Device(ABC):
    """All but `current` are called within `current`. Work is done in the order in which it is asked for.

    Whoever asks for work on an array holds the array until it has waited, so memory that is let go is idle.
    """

    target: Target
    #: As DLPack has it: the kind of device, and which one.
    place: tuple[int, int]
    #: The largest grid that is launched. Each block loops if there is more work than that.
    most_blocks: int

    def __init__(self) -> None:
        #: Memory that has been let go, oldest first. Finalisers add to it, so they never call the driver.
        self._spare: deque[_Memory] = deque()

    @property
    def name(self) -> str:
        return name_of(self.place)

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
                raise OutOfMemoryError(f"the run needs another {size:,} bytes, which {self.name} does not have free.")
        array = DeviceArray(self, address, tuple(shape), dtype, memory := _Memory(address, size))
        weakref.finalize(array, self._spare.append, memory).atexit = False
        return array

    def _reused(self, size: int, keep: int = _MOST_SPARE_BLOCKS) -> int | None:
        """The address of a spare block of that size. On the way, it frees all but the last `keep` of the others."""
        for left in reversed(range(len(self._spare))):
            try:
                spare = self._spare.popleft()
            except IndexError:  # Another thread has taken the rest.
                break
            if spare.was_lent:
                self.wait()
                spare.was_lent = False
            if spare.size == size:
                return spare.address
            if left < keep:
                self._spare.append(spare)
            else:
                self._free(spare.address)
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
                self.device.wait()
        return copy

    def lend(self) -> None:
        """Readies it for another library, whose streams do not wait for ours, nor ours for them."""
        if isinstance(self._owner, _Memory):
            self._owner.was_lent = True
        with self.device.current():
            self.device.wait()
