"""Learns about values that follow from positions alone, such as indices and masks, by computing them.

Exporters spell these in too many ways to recognise. Some thousands of frames suggest how far they reach. That is
only a conjecture: the caller proves it with `Elements`, or has each step check it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, TypeVar

import numpy as np

from plait.errors import ShapeError
from plait.ir import sizes
from plait.ir.dtypes import Array
from plait.ir.graph import INPUT, Graph, Node, Value, all_symbols
from plait.ir.sizes import Symbol
from plait.ops.axes import touched
from plait.ops.elementwise import Elementwise
from plait.ops.interpreter import interpret
from plait.ops.shapes import BROADCAST
from plait.ops.sources import CONSTANT, IOTA, SIZES
from plait.transforms.streaming.elements import Facts
from plait.transforms.streaming.signals import Time, refusal

_T = TypeVar("_T")

# A mask is square.
_FRAMES_OF_MASKS = 2048
# Enough for the reflection of 1,024 samples with which a long STFT starts and ends.
_FRAMES = 1 << 14
# The formula of a larger constant, such as a triangle, says more than the range of its elements.
_LARGEST_FOLDED = 1 << 12


class Probe:
    """`checks` are what the graph demands of the length `total`, and `most` is the longest that it takes."""

    def __init__(
        self, graph: Graph, total: Symbol, weights: Mapping[Value, Array], checks: Sequence[Node], most: int | None
    ) -> None:
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        self._total, self._weights, self._checks, self.most = total, weights, checks, most
        #: The nodes that depend on no input but the weights, and of those, the ones that use no free size.
        self._computable = {value.node for value in weights}
        self._fixed = set(self._computable)
        for node in graph.nodes:
            if all(value.node in self._computable for value in node.operands):
                self._computable.add(node)
                if all(value.node in self._fixed for value in node.operands) and not all_symbols(node):
                    self._fixed.add(node)
        #: The values that use the length, as far as time has been followed.
        self.length_users: set[Value] = set()
        self.facts = Facts(total, checks, self.length_users.__contains__, cache(self._constant))
        # The layers of a model share their masks.
        self._computed = lru_cache(maxsize=8)(self._compute)
        self._compared = cache(self._compare)
        self._findings: dict[Hashable, Any] = {}

    def once(self, study: Callable[..., _T], *arguments: Hashable) -> _T:
        """`study(self, *arguments)`, which need not be repeated each time that a step is traced."""
        if (study, arguments) not in self._findings:
            self._findings[study, arguments] = study(self, *arguments)
        finding: _T = self._findings[study, arguments]
        return finding

    def can_compute(self, value: Value) -> bool:
        return value.node in self._computable

    def is_exhaustive(self, value: Value) -> bool:
        """Whether its elements for one input are those for any that is shorter, or has other free sizes."""
        counting = (node for node in _ancestors(value) if node.op in (IOTA, SIZES))
        return value not in self.length_users and all(all_symbols(node) <= {self._total} for node in counting)

    def largest_table(self, value: Value) -> int:
        """The most elements of any stored tensor from which it is made."""
        stored = (node.result.type.size for node in _ancestors(value) if node.op in (INPUT, CONSTANT))
        return max(map(int, stored), default=0)

    def _constant(self, value: Value) -> Array | None:
        if value.node not in self._fixed:
            return None
        is_formula = isinstance(value.node.op, Elementwise) and int(value.type.size) > _LARGEST_FOLDED
        return None if is_formula else self._compute(value, 0)

    def long_enough(self, times: Sequence[Time], chunk: int) -> int:
        """A length of input, in whole chunks, that shows the structure of a signal with these times."""
        frames = max(int((_FRAMES if len(times) == 1 else _FRAMES_OF_MASKS) / times[0].rate), 8 * chunk)
        return max(min(frames, self.most or frames) // chunk, 1) * chunk

    def __call__(self, value: Value, length: int) -> Array:
        """`value` for an input of `length`. Axes that only repeat, other than time, have one element."""
        return self._computed(self.unrepeated(value), length)

    def final_frames(self, value: Value, length: int, longer: int, axes: tuple[int, ...]) -> list[int | None]:
        """Along each axis, how many first frames are the same for both lengths. None if there is no such input."""
        return self._compared(self.unrepeated(value), length, longer, axes)

    def _compare(self, value: Value, length: int, longer: int, axes: tuple[int, ...]) -> list[int | None]:
        if length > longer or not all(passes(check, self._total, length) for check in self._checks):
            return [None] * len(axes)
        short, long = self._compute(value, length), self._computed(value, longer)
        same = np.isclose(short, long[tuple(map(slice, short.shape))], 0, 0, equal_nan=True)
        frames = (np.all(same, tuple(other for other in range(same.ndim) if other != axis)) for axis in axes)
        return [int(np.argmin(np.append(each, False))) for each in frames]

    def unrepeated(self, value: Value) -> Value:
        """`value` before it was broadcast along axes other than time."""
        while value.node.op is BROADCAST and not any(
            self._total in sizes.symbols_in([value.type.shape[axis]]) for axis in touched(value.node.attrs["axes"])
        ):
            (value,) = value.node.operands
        return value

    def _compute(self, value: Value, length: int) -> Array:
        if not self.can_compute(value):
            raise refusal("which frames it uses depends on an input")
        ancestors = _ancestors(value)
        inputs = [node.result for node in ancestors if node.op is INPUT]
        nodes = [node for node in ancestors if node.op is not INPUT]
        graph = Graph(tuple(inputs), tuple(sorted(nodes, key=self._order.__getitem__)), (value,))
        bound = {**dict.fromkeys(frozenset().union(*map(all_symbols, nodes)), 1), self._total: length}
        try:
            return interpret(graph, *map(self._weights.__getitem__, inputs), outer=bound)[0]
        except ShapeError as error:
            raise refusal(f"which frames it uses cannot be worked out: {error}") from None


def passes(check: Node, total: Symbol, length: int) -> bool:
    """Whether a check of the offline graph may hold for an input of `length`."""
    margin = sizes.substitute(check.attrs["margin"], {total: length})
    return not isinstance(margin, int) or (margin == 0 if check.attrs["zero"] else margin >= 0)


def _ancestors(value: Value) -> set[Node]:
    nodes: set[Node] = set()
    pending = [value]
    while pending:
        if (node := pending.pop().node) not in nodes:
            nodes.add(node)
            pending.extend(node.operands)
    return nodes
