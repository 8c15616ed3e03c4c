"""Tells a model's learnt tensors from its structural constants, which ONNX stores alike.

Where a tensor is stored says nothing: some exporters put weights in Constant nodes, and some put every constant among
the initializers. So the operators that it reaches decide, and where those could take either, its elements.
A wrong verdict changes only what is trained: the others are Variables, which can be set all the same.
"""

from __future__ import annotations

import math
import re
from collections import ChainMap, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from plait.formats.onnx.importer import is_weight
from plait.formats.onnx.source import Initializer, SourceGraph, SourceNode
from plait.ir import dtypes
from plait.ir.dtypes import Array

_ALL = range(64)
#: Operators that hand on the elements of these inputs.
_PASSING = {
    **dict.fromkeys(["Cast", "CastLike", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split"], range(1)),
    **dict.fromkeys(["Squeeze", "Tile", "Transpose", "Unsqueeze"], range(1)),
    "Concat": _ALL,
}
#: Operators that read no element of a tensor that they do not hand on.
_BLIND = frozenset({"CastLike", "EyeLike", "RandomNormalLike", "RandomUniformLike", "Shape", "Size"})
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "DeformConv", "Einsum", "FusedConv", "FusedGemm", "Gemm", "MatMul"})
#: Operators whose stored inputs are learnt, whatever they hold, unless `_STRUCTURAL` names them.
_LEARNING = _PRODUCTS | {"GRU", "LSTM", "PRelu", "RNN"}
#: The inputs that are settings, statistics, masks or scales.
_STRUCTURAL = {
    **dict.fromkeys(["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Mod", "Where"], _ALL),
    **dict.fromkeys(["NonMaxSuppression", "OneHot", "Range", "Reciprocal", "STFT", "Sqrt", "Trilu"], _ALL),
    **dict.fromkeys(["DequantizeLinear", "DynamicQuantizeMatMul", "GatherBlockQuantized", "MatMulNBits"], _ALL),
    **dict.fromkeys(["DynamicQuantizeLSTM", "MatMulIntegerToFloat", "QAttention", "QGemm"], _ALL),
    **dict.fromkeys(["Clip", "Div", "Dropout", "GridSample", "Pad", "Pow", "QuantizeLinear", "Sub"], _ALL[1:]),
    **dict.fromkeys(["GroupQueryAttention", "Resize", "RoiAlign", "RotaryEmbedding", "Upsample"], _ALL[1:]),
    **dict.fromkeys(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"], _ALL[1:]),
    **dict.fromkeys(["Attention", "BatchNormalization"], _ALL[3:]),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], range(4, 7)),
}
#: A product with a result of one of these is a change of scale.
_QUANTIZED = frozenset({"ConvInteger", "DynamicQuantizeLinear", "MatMulInteger"})
_WEIGHT_NAME = re.compile(r"(^|[._/])(w|b|weight|bias|gamma|beta)(_?\d+)?$", re.IGNORECASE)
# What is added to a score to rule it out is at most this.
_RULED_OUT = -1e4
# A look at this many elements is enough to acquit nearly every weight.
_GLANCE = 64


def parameters_in(source: SourceGraph) -> dict[Initializer, list[str]]:
    """The learnt tensors, each with the names of the nodes that use it."""
    flow = _Flow(source)
    found = {}
    for item in (item for item in flow.stored if is_weight(item) and item.array.size):
        uses = list(flow.uses(item))
        ends = [use for use in uses if not use.passes and use.node.op_type not in _BLIND]
        if ends and not any(map(flow.is_structural, ends)) and any(flow.is_learnt(item, use) for use in ends):
            found[item] = list(dict.fromkeys(use.node.name for use in uses))
    return found


class _Use(NamedTuple):
    node: SourceNode
    position: int

    @property
    def passes(self) -> bool:
        return self.position in _PASSING.get(self.node.op_type, ())


#: What a name stands for: a stored tensor, the results of a node, or an input.
_Maker = Initializer | SourceNode | None


class _Flow:
    """Who reads what, through all subgraphs."""

    def __init__(self, source: SourceGraph) -> None:
        self.stored: list[Initializer] = []
        self._readers: defaultdict[_Maker, list[_Use]] = defaultdict(list)
        self._makers: dict[SourceNode, list[_Maker]] = {}
        self._add(source, ChainMap())

    def _add(self, graph: SourceGraph, outer: ChainMap[str, _Maker]) -> None:
        own: dict[str, _Maker] = {**dict.fromkeys(item.name for item in graph.inputs), **graph.initializers}
        scope = outer.new_child(own)
        self.stored += graph.initializers.values()
        for node in graph.nodes:
            self._makers[node] = [scope.get(name) if name else None for name in node.inputs]
            for position, maker in enumerate(self._makers[node]):
                self._readers[maker].append(_Use(node, position))
            for attr in node.attrs.values():
                if isinstance(attr, SourceGraph):
                    self._add(attr, scope)
            own.update(dict.fromkeys(node.outputs, node))

    def uses(self, maker: _Maker) -> Iterator[_Use]:
        """The uses of a tensor's elements, through the nodes that only move them."""
        pending, seen = [maker], set()
        while pending:
            for use in self._readers[pending.pop()]:
                yield use
                if use.passes and use.node not in seen:
                    seen.add(use.node)
                    pending.append(use.node)

    def is_structural(self, use: _Use) -> bool:
        node = use.node
        if use.position in _STRUCTURAL.get(node.op_type, ()) or node.op_type.startswith("QLinear"):
            return True
        sources = self._sources(node)
        if node.op_type == "Mul" and any(isinstance(x, SourceNode) and x.op_type in _QUANTIZED for x in sources):
            return True
        # Beyond the next node: frequencies on their way to a sine and a cosine, and a variance to its root.
        after = {later.node.op_type for later in self.uses(node)}
        is_stored_sum = node.op_type == "Add" and all(isinstance(x, Initializer) for x in sources)
        return {"Sin", "Cos"} <= after or (is_stored_sum and "Sqrt" in after)

    def is_learnt(self, item: Initializer, use: _Use) -> bool:
        array, op_type = item.array, use.node.op_type
        if op_type in _LEARNING or op_type.endswith("Normalization"):
            return not _is_fourier_basis(array)
        if array.size == 1:
            # One number is a constant of some formula, unless it is a layer's only bias, or is called a weight.
            is_bias = op_type == "Add" and any(map(self._is_layer, self._sources(use.node)))
            return is_bias or _WEIGHT_NAME.search(item.name) is not None
        return not _is_mask(array) and not _is_table_of_waves(array)

    def _sources(self, node: SourceNode) -> list[_Maker]:
        """Where the elements of each input come from, before the nodes that only move them."""
        sources = []
        for maker in self._makers[node]:
            while isinstance(maker, SourceNode) and maker.op_type in _PASSING and len(_PASSING[maker.op_type]) == 1:
                maker = self._makers[maker][0]
            sources.append(maker)
        return sources

    def _is_layer(self, maker: _Maker) -> bool:
        """Whether it is a product with a weight, and has no bias of its own."""
        if not isinstance(maker, SourceNode) or maker.op_type not in _PRODUCTS or len(maker.inputs) != 2:
            return False
        return isinstance(self._sources(maker)[1], Initializer)


def _is_mask(array: Array) -> bool:
    """Zeros, and either ones or a number that rules a score out. An untrained layer has only one of the two."""
    if len(set(array.flat[:_GLANCE].tolist())) > 2:
        return False
    values = np.unique(array.astype(dtypes.float64)).tolist()
    return values == [0, 1] or (values[0] <= _RULED_OUT and values[1:] in ([], [0]))


def _is_fourier_basis(array: Array) -> bool:
    """Filters of rising frequency under one window, as in a spectrogram: the first two give the third."""
    filters = np.squeeze(array)
    if filters.ndim != 2 or min(filters.shape) < 4:
        return False
    first, second, third = filters[:3].astype(dtypes.float64)
    turn = np.cos(2 * np.pi * np.arange(len(first)) / len(first))
    return bool(abs(2 * turn * second - first - third).max() < 2**-7 * abs(second).max())


def _is_table_of_waves(array: Array) -> bool:
    """Sines and cosines of positions: the first row has the angle 0, and the next starts with one radian."""
    table = np.squeeze(array)
    if table.ndim != 2 or not np.isin(table[0].astype(dtypes.float64), (0, 1)).all():
        return False
    return any(math.isclose(float(table[1, 0]), wave(1), rel_tol=2**-8) for wave in (math.sin, math.cos))
