"""The most that this machine can do, by measurement."""

import ctypes
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from statistics import median

import numpy as np

from plait import ops
from plait.backends.cpu.executable import Executable
from plait.backends.cpu.image import Options
from plait.backends.cpu.pool import available_threads
from plait.ir.graph import type_of
from plait.kernel import jit, linking
from plait.kernel.function import Module, Variable
from plait.kernel.target import host
from plait.kernel.values import F32, Value, fold_lanes, multiply_add
from plait.ops.tracing import record

# Enough independent sums to hide the latency of a multiply-add, for about a millisecond.
_CHAINS, _TURNS = 12, 200_000
_CALLS = 150
# 256 MiB, which is more than a cache holds.
_SHAPE_READ = (1 << 13, 1 << 13)


@cache
def measured(threads: int) -> tuple[float, float]:
    """The float32 operations a second on registers, and bytes a second from memory."""
    peak, operations = peak_loop()
    data = np.ones(_SHAPE_READ, np.float32)
    total = Executable(record(lambda x: ops.sum(x, 1), [type_of(data)]), {}, Options(host(), threads))
    prepared = total.prepare([data.shape])
    # All at once, since two threads may share one core's arithmetic.
    with ThreadPoolExecutor(cores := min(threads, available_threads())) as pool:
        computing = list(pool.map(lambda _: median(timeit.repeat(peak, number=1, repeat=_CALLS)), range(cores)))
    reading = min(timeit.repeat(lambda: total.run(prepared, [data]), number=1, repeat=5))
    return sum(operations / seconds for seconds in computing), data.nbytes / reading


def peak_loop() -> tuple[Callable[[], object], int]:
    """Independent multiply-adds on registers alone, and the operations in one call."""
    module = Module(host())
    with module.function("peak", [F32], F32, export=True) as function:
        x = function.parameters[0].splat(host().lanes)
        chains = [Variable(x + chain) for chain in range(_CHAINS if host().is_x86 else 2 * _CHAINS)]
        with function.loop(0, _TURNS):
            for chain in chains:
                chain.set(multiply_add(x, x, chain.get()))
        function.return_(fold_lanes(reduce(Value.__add__, (chain.get() for chain in chains)), Value.__add__))
    library = linking.Library(jit.machine_code(module), ["peak"], {})
    call = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(library.addresses["peak"])
    return lambda: (library, call(0.5)), 2 * host().lanes * len(chains) * _TURNS
