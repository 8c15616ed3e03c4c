"""Finds what can be quantised in a graph."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

from plait import ops
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, Node, Value, mentioned_symbols, subgraphs
from plait.ops import Tensor
from plait.ops.checks import RETYPE
from plait.ops.convolution import CONV, CONV_TRANSPOSE
from plait.ops.elementwise import CAST
from plait.ops.gathering import TAKE
from plait.ops.linear import MATMUL
from plait.ops.quantization import MOST_PRODUCTS
from plait.ops.shapes import BROADCAST, RESHAPE, TRANSPOSE
from plait.ops.sources import CONSTANT

# With fewer weights for each scale, storing them as codes saves too little.
_SHORTEST_CHANNEL = 16


class Kind(Enum):
    #: A matrix product or a convolution of an activation by a weight.
    PRODUCT = "product"
    #: Rows looked up in a weight.
    TABLE = "table"
    #: Another use of a weight: as a left factor, in a transposed convolution, or inside a branch or a loop.
    WEIGHT = "weight"
    #: The sum of two activations, of which a product reads one too. It may read the same codes.
    SUM = "sum"


class Weight(NamedTuple):
    value: Value
    #: Along which its channels run.
    axis: int

    @property
    def source(self) -> Value:
        """As the model stores it, which may be in 16 bits and in another shape."""
        value = self.value
        while value.node.op in (CAST, RESHAPE, TRANSPOSE):
            (value,) = value.node.operands
        return value


class Layer(NamedTuple):
    kind: Kind
    node: Node
    #: The operand that is the weight, or for a sum, the activation.
    position: int
    #: The operand, or the matrix whose transpose that is.
    weight: Weight | None = None

    @property
    def reads(self) -> int:
        """The operand that a product or a sum would read as codes."""
        return self.position if self.kind is Kind.SUM else 0

    @property
    def activation(self) -> Value:
        """That operand, as all the layers that read it in any shape share it."""
        return unshaped(self.node.operands[self.reads])

    @property
    def takes_codes(self) -> bool:
        """Whether it can compute on integers, exactly."""
        if self.weight is None or self.kind is not Kind.PRODUCT:
            return self.kind is Kind.SUM
        type = self.weight.value.type
        return int(type.size // type.shape[self.weight.axis]) <= MOST_PRODUCTS


def unshaped(value: Value) -> Value:
    while value.node.op in (RESHAPE, RETYPE):
        (value,) = value.node.operands
    return value


class Survey:
    """The layers of a graph whose last inputs are `weights`."""

    def __init__(self, graph: Graph, weights: Sequence[Array]) -> None:
        self.graph = graph
        self.uses = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.operands)])
        #: What follows from stored data alone. Each is computed only if it is asked for.
        self.fixed = dict(zip(reversed(graph.inputs), map(ops.constant, reversed(weights)), strict=False))
        found: list[Layer] = []
        for node in graph.nodes:
            if self._is_fixed(node):
                results = ops.apply_all(node.op, [self.fixed[value] for value in node.operands], node.attrs)
                self.fixed.update(zip(node.results, results, strict=True))
            else:
                found.extend(self._layers_of(node))
        read = {layer.activation for layer in found if layer.kind is Kind.PRODUCT and layer.takes_codes}
        self.layers = [layer for layer in found if layer.kind is not Kind.SUM or layer.activation in read]

    def _is_fixed(self, node: Node) -> bool:
        if node.op.has_effect or node.op.calls_python or subgraphs(node) or mentioned_symbols(node):
            return False
        return node.op is CONSTANT or (bool(node.operands) and all(value in self.fixed for value in node.operands))

    def _layers_of(self, node: Node) -> Iterator[Layer]:
        positions = [i for i, value in enumerate(node.operands) if _is_weight(self.fixed.get(value))]
        if node.op is ops.add and not any(value in self.fixed for value in node.operands):
            yield from (Layer(Kind.SUM, node, position) for position in range(2))
        elif positions == [1] and (node.op is CONV or (node.op is MATMUL and node.types[0].ndim == 2)):
            yield from self._layer(Kind.PRODUCT, node, 1, 0 if node.op is CONV else 1)
        elif positions == [0] and node.op is TAKE and row_indices(node) is not None:
            yield from self._layer(Kind.TABLE, node, 0, 0)
        elif node.op in (MATMUL, CONV_TRANSPOSE) or subgraphs(node):
            for position in positions:
                shape = self.fixed[node.operands[position]].compute().shape
                if np.prod(shape) >= _SHORTEST_CHANNEL * max(shape):
                    yield from self._layer(Kind.WEIGHT, node, position, shape.index(max(shape)))

    def _layer(self, kind: Kind, node: Node, position: int, axis: int) -> Iterator[Layer]:
        value = node.operands[position]
        if value.node.op is TRANSPOSE and value.type.ndim == 2 and kind is not Kind.TABLE:
            # A weight that is tied to another is then stored once.
            value, axis = value.node.operands[0], 1 - axis
        if value.node.op is not BROADCAST and np.isfinite(self.fixed[value].compute()).all():
            yield Layer(kind, node, position, Weight(value, axis))


def _is_weight(x: Tensor | None) -> bool:
    return x is not None and x.dtype == dtypes.float32 and x.ndim >= 2 and x.type.size != 0


def row_indices(node: Node) -> Value | None:
    """If a gather takes whole rows of a matrix, the column of their numbers."""
    indices = node.operands[1]
    if indices.type.ndim != 2 or node.attrs["axes"][0] is None or indices.node.op is not BROADCAST:
        return None
    (column,) = indices.node.operands
    return column if column.type.shape == (indices.type.shape[0], 1) else None
