"""The time of each kernel."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from plait.backends.cpu.executable import Executable, build
from plait.backends.cpu.image import Image, Options
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, Node
from plait.ir.sizes import Symbol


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
        return Timings(
            float(np.take(seconds, middle).mean()), image.timed_graph, kernels, self._symbol_values(state), outputs
        )
