"""Tells a model's learnt tensors from its structural constants, which ONNX stores alike.

Where a tensor is stored says nothing: some exporters put weights in Constant nodes, and some put every constant among
the initializers. So the operators that it reaches decide, and where those could take either, its elements.
A wrong verdict changes only what is trained: the others are Variables, which can be set all the same.
"""

from __future__ import annotations

import math
import re
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from plait.formats.source.filters import is_fixed_kernel, is_fixed_transform
from plait.formats.source.graph import Initializer, SourceGraph, SourceNode
from plait.formats.source.importer import is_weight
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
_CONVOLUTIONS = frozenset({"Conv", "ConvTranspose", "FusedConv"})
_PRODUCTS = _CONVOLUTIONS | {"DeformConv", "Einsum", "FusedGemm", "FusedMatMul", "Gemm", "MatMul"}
#: Operators whose stored inputs are learnt, whatever they hold, unless `_STRUCTURAL` names them.
_LEARNING = frozenset({"GRU", "LSTM", "PRelu", "RNN"})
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
_STATISTIC_NAME = re.compile(r"(^|[._/])i?(means?|stds?|stddev|cmvn)(_inv|_?\d+)?$", re.IGNORECASE)
#: The means and deviations of ImageNet, of CLIP, of Caffe's ImageNet, and of a range from -1 to 1.
_IMAGE_STATISTICS = (
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    ((123.68 / 255, 116.779 / 255, 103.939 / 255), (58.393 / 255, 57.12 / 255, 57.375 / 255)),
    ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
)
# What is added to a score to rule it out is at most this.
_RULED_OUT = -1e4
# A look at this many elements is enough to acquit nearly every weight.
_GLANCE = 64


class Weights(NamedTuple):
    learnt: Set[Initializer]
    #: The names of the nodes that use each stored tensor, learnt or not.
    users: Mapping[Initializer, Sequence[str]]


def weights_in(source: SourceGraph) -> Weights:
    flow = _Flow(source)
    learnt, users = set(), {}
    for item in (item for item in flow.stored if is_weight(item) and item.array.size):
        uses = list(flow.uses(item))
        users[item] = list(dict.fromkeys(use.node.name for use in uses))
        ends = [use for use in uses if use.reads]
        with np.errstate(all="ignore"):  # A tensor may hold infinities.
            may_learn = item.is_learnt is None and not any(map(flow.is_structural, ends))
            if may_learn and any(flow.is_learnt(item, use) for use in ends):
                learnt.add(item)
    stated = {item for item in users if item.is_learnt}
    return Weights(stated | (learnt - flow.input_statistics(source, learnt)), users)


class _Use(NamedTuple):
    node: SourceNode
    position: int

    @property
    def passes(self) -> bool:
        return self.position in _PASSING.get(self.node.op_type, ())

    @property
    def reads(self) -> bool:
        return not self.passes and self.node.op_type not in _BLIND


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
            for subgraph in node.subgraphs.values():
                self._add(subgraph, scope)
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
        if op_type in _CONVOLUTIONS and use.position == 1 and is_fixed_kernel(array):
            return False
        if op_type in _PRODUCTS:
            return not is_fixed_transform(array)
        if op_type in _LEARNING or op_type.endswith("Normalization"):
            return True
        if array.size == 1:
            # One number is a constant of some formula, unless it is a layer's only bias, or is called a weight.
            is_bias = op_type == "Add" and any(map(self._is_layer, self._sources(use.node)))
            return is_bias or _WEIGHT_NAME.search(item.name) is not None
        return not (_is_mask(array) or _is_table_of_waves(array) or is_fixed_transform(array))

    def input_statistics(self, source: SourceGraph, learnt: Set[Initializer]) -> set[Initializer]:
        """Those of `learnt` that only standardise the data, before any layer has seen it."""
        statistics: set[Initializer] = set()
        #: The nodes whose results depend on something learnt.
        later: set[_Maker] = set()
        for node in source.nodes:
            sources = self._sources(node)
            weights = {x for x in sources if isinstance(x, Initializer) and x in learnt}
            if node.subgraphs or later.intersection(sources):
                later.add(node)
            elif len(weights) == 1 and self._standardises(node, *weights):
                statistics |= weights
            elif weights:
                later.add(node)
        return statistics

    def _standardises(self, node: SourceNode, item: Initializer) -> bool:
        if node.op_type not in ("Add", "Mul") or _WEIGHT_NAME.search(item.name):
            return False
        if any(use.reads and use.node is not node for use in self.uses(item)):
            return False
        if _STATISTIC_NAME.search(item.name) or _is_image_statistic(item.array):
            return True
        # A layer scales and then shifts. Standardising shifts, and then scales.
        if node.op_type == "Add":
            readers = [use.node for use in self.uses(node) if use.reads]
            return len(readers) == 1 and self._is_division_by_deviation(readers[0])
        return self._is_division_by_deviation(node)

    def _is_division_by_deviation(self, node: SourceNode) -> bool:
        """Whether it scales what has just been shifted, by stored positive numbers, and no bias follows."""
        if node.op_type not in ("Mul", "Div") or (factor := self._stored_operand(node)) is None:
            return False
        shifts = (x for x in self._sources(node) if isinstance(x, SourceNode) and x.op_type in ("Add", "Sub"))
        is_centred = any((mean := self._stored_operand(x)) and mean.array.size > 1 for x in shifts)
        has_bias = any(use.node.op_type == "Add" and self._stored_operand(use.node) for use in self.uses(node))
        is_deviation = factor.array.size > 1 and (factor.array > 0).all() and (factor.array != 1).any()
        return bool(is_centred and is_deviation and not has_bias)

    def _stored_operand(self, node: SourceNode) -> Initializer | None:
        """The node's one stored tensor of floats, unless that is called a weight."""
        stored = [x for x in self._sources(node) if isinstance(x, Initializer) and is_weight(x)]
        return stored[0] if len(stored) == 1 and not _WEIGHT_NAME.search(stored[0].name) else None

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


def _is_image_statistic(array: Array) -> bool:
    """A published mean or deviation of colours, as a term or a factor: for pixels up to 1 or 255, as RGB or BGR."""
    if array.size != 3:
        return False
    values = array.reshape(3).astype(dtypes.float64)
    forms = (
        form
        for mean, deviation in np.array(_IMAGE_STATISTICS)
        for top in (1, 255)
        for form in (-mean * top, 1 / (deviation * top), -mean / deviation, np.full(3, 1 / 255))
    )
    return any(np.allclose(order, form, rtol=2**-8, atol=0) for form in forms for order in (values, values[::-1]))


def _is_table_of_waves(array: Array) -> bool:
    """Sines and cosines of positions: the first row has the angle 0, and the next starts with one radian."""
    table = np.squeeze(array)
    if table.ndim != 2 or not np.isin(table[0].astype(dtypes.float64), (0, 1)).all():
        return False
    return any(math.isclose(float(table[1, 0]), wave(1), rel_tol=2**-8) for wave in (math.sin, math.cos))
