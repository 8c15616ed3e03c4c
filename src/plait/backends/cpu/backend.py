"""The CPU as a `Backend`. Its buffers are ndarrays. Importing LLVM is slow, so only a compilation pays for it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.backends.interface import Entry, Executable, host_array
from plait.ir.buffers import aligned_array
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, TensorType, Updates
from plait.ops import Tensor
from plait.options import CompileOptions

if TYPE_CHECKING:
    from plait.backends.cpu.image import Options
    from plait.kernel.target import Target


class Cpu:
    def compile(
        self, graph: Graph, weights: Mapping[int, Array], updates: Updates, options: CompileOptions
    ) -> Executable:
        from plait.backends.cpu import executable

        kind = executable.CheckedExecutable if options.checked else executable.Executable
        return kind(graph, weights, resolved(options, updates))

    def ready(self, value: Any) -> Array:
        return host_array(value, "a function compiled for the CPU")

    def kept(self, tensor: Tensor) -> Array:
        return self.ready(tensor)

    def copy(self, tensor: Tensor) -> Array:
        buffer = aligned_array(tensor.type)
        buffer[...] = tensor.compute()
        return buffer

    def holds(self, buffer: object) -> bool:
        return type(buffer) is np.ndarray

    def tensor(self, type: TensorType, buffer: Array) -> Tensor:
        return Tensor(type, buffer)

    def to_host(self, entry: Entry) -> Entry:
        return entry


CPU = Cpu()


def resolved(options: CompileOptions, updates: Updates = (), target: Target | None = None) -> Options:
    """The options with all that they leave to this machine filled in."""
    from plait.backends.cpu.cores import available_threads
    from plait.backends.cpu.image import Options
    from plait.backends.cpu.runtime import this_machine

    threads = int(options.threads or available_threads())
    target = target or this_machine()
    return Options(target, threads, bool(options.winograd), updates, bool(options.repack), options.precision)
