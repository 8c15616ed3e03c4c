"""Learns about values that follow from positions alone, such as indices and masks, by computing them.

Exporters spell these in too many ways to recognise. Their structure repeats along the signal, so some thousands
of frames show all of it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache

import numpy as np

from plait.errors import ShapeError
from plait.ir import sizes
from plait.ir.dtypes import Array
from plait.ir.graph import INPUT, Graph, Node, Value, all_symbols
from plait.ir.sizes import Symbol
from plait.ops.axes import touched
from plait.ops.interpreter import interpret
from plait.ops.shapes import BROADCAST
from plait.transforms.streaming.signals import Time, refusal

# A mask is square. This is twice the longest window that is told apart from one without end.
_FRAMES_OF_MASKS = 2048
# Enough for the reflection of 1,024 samples with which a long STFT starts and ends.
_FRAMES = 1 << 14


class Probe:
    """`takes` says whether the graph takes an input of some length, and `most` is the longest that it does."""

    def __init__(
        self,
        graph: Graph,
        total: Symbol,
        weights: Mapping[Value, Array],
        takes: Callable[[int], bool],
        most: int | None,
    ) -> None:
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        self._total, self._weights, self._takes, self._most = total, weights, takes, most
        # The layers of a model share their masks.
        self._computed = lru_cache(maxsize=8)(self._compute)
        self._compared = cache(self._compare)

    def long_enough(self, times: Sequence[Time], chunk: int) -> int:
        """A length of input, in whole chunks, that shows the structure of a signal with these times."""
        frames = max(int((_FRAMES if len(times) == 1 else _FRAMES_OF_MASKS) / times[0].rate), 8 * chunk)
        return max(min(frames, self._most or frames) // chunk, 1) * chunk

    def __call__(self, value: Value, length: int) -> Array:
        """`value` for an input of `length`. Axes that only repeat, other than time, have one element."""
        return self._computed(self._unrepeated(value), length)

    def final_frames(self, value: Value, length: int, longer: int, axes: tuple[int, ...]) -> list[int | None]:
        """Along each axis, how many first frames are the same for both lengths. None if there is no such input."""
        return self._compared(self._unrepeated(value), length, longer, axes)

    def _compare(self, value: Value, length: int, longer: int, axes: tuple[int, ...]) -> list[int | None]:
        if length > longer or not self._takes(length):
            return [None] * len(axes)
        short, long = self._compute(value, length), self._computed(value, longer)
        same = np.isclose(short, long[tuple(map(slice, short.shape))], 0, 0, equal_nan=True)
        frames = (np.all(same, tuple(other for other in range(same.ndim) if other != axis)) for axis in axes)
        return [int(np.argmin(np.append(each, False))) for each in frames]

    def _unrepeated(self, value: Value) -> Value:
        while value.node.op is BROADCAST and not any(
            self._total in sizes.symbols_in([value.type.shape[axis]]) for axis in touched(value.node.attrs["axes"])
        ):
            (value,) = value.node.operands
        return value

    def _compute(self, value: Value, length: int) -> Array:
        nodes: set[Node] = set()
        inputs: dict[Value, None] = {}
        pending = [value]
        while pending:
            if (node := pending.pop().node).op is INPUT:
                inputs[node.result] = None
            elif node not in nodes:
                nodes.add(node)
                pending.extend(node.operands)
        if not inputs.keys() <= self._weights.keys():
            raise refusal("which frames it uses depends on an input")
        graph = Graph(tuple(inputs), tuple(sorted(nodes, key=self._order.__getitem__)), (value,))
        bound = {**dict.fromkeys(frozenset().union(*map(all_symbols, nodes)), 1), self._total: length}
        try:
            return interpret(graph, *map(self._weights.__getitem__, inputs), outer=bound)[0]
        except ShapeError as error:
            raise refusal(f"which frames it uses cannot be worked out: {error}") from None
