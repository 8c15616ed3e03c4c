"""The accuracy class of a value, from those of the primitives that lead to it."""

from collections.abc import Iterable, Sequence
from enum import IntEnum

from plait import ops
from plait.ir import dtypes
from plait.ir.graph import Node, TensorType, all_symbols, bare_symbols, subgraphs
from plait.ir.sizes import Symbol, symbols_in
from plait.ops.primitive import Accuracy, Primitive

_CORRECTLY_ROUNDED = (ops.add, ops.subtract, ops.multiply, ops.divide, ops.sqrt)


class Drift(IntEnum):
    """IEEE 754 fixes the result of one sum or product. A formula of several may be arranged in other ways."""

    NONE = 0
    ONE_STEP = 1
    ROUNDING = 2
    RANDOM = 3

    @property
    def accuracy(self) -> Accuracy:
        return (Accuracy.EXACT, Accuracy.EXACT, Accuracy.ROUNDING, Accuracy.RANDOM)[self]


class Drifts:
    """Follows the nodes of a graph in their order."""

    def __init__(self) -> None:
        self._random_sizes: set[Symbol] = set()

    def after(self, node: Node, operands: Iterable[Drift]) -> Drift:
        if not self._random_sizes.isdisjoint(all_symbols(node)):
            return Drift.RANDOM
        own, before = _own(node), max(operands, default=Drift.NONE)
        if node.op.binds_sizes and Drift.RANDOM in (own, before):
            self._random_sizes |= bare_symbols(node.types).keys()
        return Drift.ROUNDING if own is before is Drift.ONE_STEP else max(own, before)

    def fits(self, shape: Sequence[int], type: TensorType) -> bool:
        """Whether an array may stand for a value. A size from data is checked in the run, unless it is random."""
        same = (a == b for a, b in zip(shape, type.shape, strict=False) if isinstance(b, int))
        return len(shape) == type.ndim and all(same) and self._random_sizes.isdisjoint(symbols_in(type.shape))


def _own(node: Node) -> Drift:
    if graphs := subgraphs(node):
        inner = max((_own(inner) for graph in graphs for inner in graph.nodes), default=Drift.NONE)
        return Drift.ROUNDING if inner is Drift.ONE_STEP else inner
    assert isinstance(node.op, Primitive)
    if node.op.accuracy is Accuracy.RANDOM:
        return Drift.RANDOM
    if not any(dtypes.is_float(value.type.dtype) for value in (*node.operands, *node.results)):
        return Drift.NONE
    if node.op.accuracy is Accuracy.ROUNDING:
        return Drift.ROUNDING
    return Drift.ONE_STEP if node.op in _CORRECTLY_ROUNDED else Drift.NONE
