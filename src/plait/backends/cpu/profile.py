"""The time of each kernel, beside the work that it does."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from plait.backends.cpu.executable import Executable, Prepared, build
from plait.backends.cpu.image import Image, Options
from plait.ir import sizes
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, Node, TensorType, with_sizes
from plait.ops.composite import cost_of


class KernelProfile(NamedTuple):
    node: Node
    #: The types of its operands and then its result, with sizes as numbers.
    types: tuple[TensorType, ...]
    seconds: float
    operations: int
    #: The size of its operands and result, though a gather reads only part of its table.
    nbytes: int


class TimedExecutable(Executable):
    """The same kernels, with a clock read around each launch."""

    def _find_image(self, graph: Graph, constants: Mapping[int, Array], options: Options) -> Image:
        return build(graph, constants, options, timed=True)

    def profile(self, prepared: Prepared, inputs: Sequence[Array], runs: int) -> list[KernelProfile]:
        """The median times of the kernels that ran, in their order. Nothing else may run this meanwhile."""
        self.run(prepared, inputs)
        (state,) = self._idle
        readings = []
        for _ in range(runs + 1):
            readings.append([state.words[word] for word in self._image.timers.values()])
            self.run(prepared, inputs)
        values = self._symbol_values(state)
        profiles = []
        for node, nanoseconds in zip(self._image.timers, np.median(np.diff(readings, axis=0), axis=0), strict=True):
            if nanoseconds:
                types = with_sizes((*node.attrs["body"].input_types, *node.types), values)
                operations = sizes.substitute(cost_of(node.attrs["body"]), values)
                nbytes = sizes.total(type.nbytes for type in types)
                assert isinstance(operations, int) and isinstance(nbytes, int)
                profiles.append(KernelProfile(node, types, nanoseconds / 1e9, operations, nbytes))
        return profiles
