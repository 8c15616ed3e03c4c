"""A real GPU, through NVIDIA's bindings of the driver API. Everything goes to the default stream, in order."""

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from plait.backends.cuda.device import Device, Launcher
from plait.errors import DeviceError, OutOfMemoryError
from plait.ir.dtypes import Array
from plait.kernel import jit
from plait.kernel.blocks import THREADS
from plait.kernel.function import Module
from plait.kernel.target import gpu
from plait.ops.exchange import DLPACK_CUDA

#: PTX is written for the first of these that a GPU can run.
ARCHITECTURES = (90, 80, 75)
_DEFAULT_STREAM = 0


class Gpu(Device):
    most_blocks = (1 << 31) - 1

    def __init__(self, number: int) -> None:
        super().__init__()
        self.place = (DLPACK_CUDA, number)
        try:
            from cuda.bindings import driver
        except ImportError:
            raise DeviceError(
                'the device "cuda" needs NVIDIA\'s cuda-bindings. Install plait\'s extra "cuda".'
            ) from None
        self._api = api = driver
        try:
            (status,) = api.cuInit(0)
        except (RuntimeError, OSError) as error:
            raise DeviceError(f'the device "cuda" needs NVIDIA\'s driver, which cannot be loaded: {error}') from None
        count = 0
        if status != api.CUresult.CUDA_ERROR_NO_DEVICE:
            self._require(status, "cuInit")
            count = self._call("cuDeviceGetCount")
        if number >= count:
            raise DeviceError(f"there is no device {self.name}: NVIDIA's driver finds {count or 'none'}.")
        handle, names = self._call("cuDeviceGet", number), api.CUdevice_attribute
        major, minor = (
            self._call("cuDeviceGetAttribute", name, handle)
            for name in (
                names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        if 10 * major + minor < min(ARCHITECTURES):
            raise DeviceError(
                f"plait needs a GPU of compute capability 7.5 or later, but {self.name} has {major}.{minor}."
            )
        self.target = gpu(f"sm_{next(n for n in ARCHITECTURES if n <= 10 * major + minor)}")
        # Other libraries in the process use the primary context too, so memory can pass between them.
        self._context = self._call("cuDevicePrimaryCtxRetain", handle)
        self._process = os.getpid()
        #: Modules that nothing can launch any more.
        self._unused: list[Any] = []

    def _require(self, status: Any, call: str) -> None:
        if status != self._api.CUresult.CUDA_SUCCESS:
            kind = OutOfMemoryError if status == self._api.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
            raise kind(f"NVIDIA's driver answered {status.name} to {call}, for {self.name}.")

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        self._require(status, name)
        return results[0] if results else None

    @contextmanager
    def current(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise DeviceError(
                f"{self.name} cannot be used in a process that was forked after its parent had used it.\n"
                '  Start the process with the method "spawn".'
            )
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._api.cuCtxPopCurrent()

    def load(self, module: Module, names: Sequence[str]) -> Mapping[str, Launcher]:
        # Asking first whether the list is empty would race with other threads.
        with suppress(IndexError):
            while True:
                self._call("cuModuleUnload", self._unused.pop())
        loaded = _Loaded(self._call("cuModuleLoadData", np.frombuffer(jit.ptx(module).encode() + b"\0", np.uint8)))
        weakref.finalize(loaded, self._unused.append, loaded.handle).atexit = False
        functions = {name: self._call("cuModuleGetFunction", loaded.handle, name.encode()) for name in names}
        return {name: partial(self._launch, loaded, function) for name, function in functions.items()}

    def _launch(self, loaded: "_Loaded", function: Any, blocks: int, arguments: Sequence[int]) -> None:
        """The driver takes the address of each argument, and copies them before it returns."""
        words = np.array(arguments, np.int64)
        places = np.arange(len(words), dtype=np.int64) * 8 + words.ctypes.data
        self._call("cuLaunchKernel", function, blocks, 1, 1, THREADS, 1, 1, 0, _DEFAULT_STREAM, places.ctypes.data, 0)

    def upload(self, address: int, array: Array) -> None:
        self._call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)

    def download(self, array: Array, address: int) -> None:
        self._call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)

    def copy(self, destination: int, source: int, size: int) -> None:
        self._call("cuMemcpyDtoD", destination, source, size)

    def wait(self) -> None:
        self._call("cuCtxSynchronize")

    def _allocate(self, size: int) -> int | None:
        status, address = self._api.cuMemAlloc(min(size, (1 << 63) - 1))
        if status == self._api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            return None
        self._require(status, "cuMemAlloc")
        return int(address)

    def _free(self, address: int) -> None:
        self._call("cuMemFree", address)


class _Loaded:
    def __init__(self, handle: Any) -> None:
        self.handle = handle
