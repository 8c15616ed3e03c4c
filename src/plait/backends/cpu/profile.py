"""Measurements for a roofline: the time of each kernel, and the most that this machine can do."""

import ctypes
import math
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from statistics import median
from typing import NamedTuple

import numpy as np

from plait import ops
from plait.backends.cpu.cores import available_threads
from plait.backends.cpu.executable import Executable, build
from plait.backends.cpu.image import Image, Options
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, Node, type_of
from plait.ir.sizes import Symbol
from plait.kernel import jit, linking
from plait.kernel.function import Module, Variable
from plait.kernel.target import host
from plait.kernel.values import F32, Value, fold_lanes, multiply_add
from plait.ops.tracing import record

# Enough independent sums to hide the latency of a multiply-add, for about a millisecond.
_CHAINS, _ITERATIONS = 12, 200_000
_CALLS = 150
# 256 MiB, which is more than a cache holds.
_SHAPE_READ = (1 << 13, 1 << 13)


class Timings(NamedTuple):
    """Means over the middle half of the runs. Unlike medians, they add up."""

    seconds: float
    #: The fused graph, and the seconds and launches in a run of each of its kernels that ran, in their order.
    graph: Graph
    kernels: dict[Node, tuple[float, int]]
    sizes: dict[Symbol, int]
    outputs: list[Array]


class TimedExecutable(Executable):
    """The same kernels, with a clock read around each launch."""

    def _find_image(self, graph: Graph, constants: Mapping[int, Array], options: Options) -> Image:
        return build(graph, constants, options, timed=True)

    def profile(self, inputs: Sequence[Array], runs: int) -> Timings:
        """Nothing else may run this meanwhile."""
        prepared, image = self.prepare([x.shape for x in inputs]), self._image
        outputs = self.run(prepared, inputs)
        (state,) = self._idle
        words = np.array([(word, word + 1) for word in image.timers.values()], np.intp).reshape(-1, 2)
        readings, seconds = [state.words[words]], []
        for _ in range(runs):
            started = time.perf_counter()
            self.run(prepared, inputs)
            seconds.append(time.perf_counter() - started)
            readings.append(state.words[words])
        middle = np.argsort(seconds)[runs // 4 : runs - runs // 4]
        means = zip(image.timers, np.diff(readings, axis=0)[middle].mean(axis=0).tolist(), strict=True)
        # A kernel can be quicker than the clock's tick.
        kernels = {node: (max(nanoseconds, 1) / 1e9, math.ceil(count)) for node, (nanoseconds, count) in means if count}
        assert image.timed_graph is not None
        values = {symbol: int(state.words[word]) for symbol, word in image.symbols.items()}
        return Timings(float(np.take(seconds, middle).mean()), image.timed_graph, kernels, values, outputs)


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
        with function.loop(0, _ITERATIONS):
            for chain in chains:
                chain.set(multiply_add(x, x, chain.get()))
        function.return_(fold_lanes(reduce(Value.__add__, (chain.get() for chain in chains)), Value.__add__))
    library = linking.library(jit.machine_code(module), ["peak"])
    call = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(library.addresses["peak"])
    return lambda: (library, call(0.5)), 2 * host().lanes * len(chains) * _ITERATIONS
