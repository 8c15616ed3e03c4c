"""Writes a loaded model with its own nodes, names and opsets: as a whole file, or as a part of a larger one."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from plait.errors import UnsupportedError
from plait.formats.onnx.export.saving import Message
from plait.formats.onnx.export.steps import Names
from plait.formats.onnx.schemas import attribute_kind, schema_of
from plait.formats.source.element_types import element_code
from plait.formats.source.graph import Declaration, Initializer, Metadata, SourceGraph, SourceNode
from plait.formats.source.importer import every_graph
from plait.ir.dtypes import Array
from plait.ir.graph import Origin, quoted

#: The first opset with Gelu. A later one would shut out runtimes for no gain.
OPSET = 20


class OpsetError(UnsupportedError):
    """No one opset has all the operators of a file."""


def restate(source: SourceGraph, weights: Mapping[Initializer, Array], about: Metadata) -> Message:
    message = Message(opsets_of([source]), about)
    Restater(message, weights, lambda name: name, Names()).fill(message.model.graph, source)
    inner = {name for node in source.nodes for name in node.outputs} - {item.name for item in source.outputs}
    hints = (onnx.ValueInfoProto.FromString(hint) for name, hint in about.hints.items() if name in inner)
    message.model.graph.value_info.extend(hints)
    return message


class Restater:
    """Writes a model's graphs once. `rename` gives the name of each tensor in the message."""

    def __init__(
        self, message: Message, weights: Mapping[Initializer, Array], rename: Callable[[str], str], nodes: Names
    ) -> None:
        self._message, self._weights, self._rename, self._nodes = message, weights, rename, nodes

    def fill(self, proto: onnx.GraphProto, graph: SourceGraph) -> None:
        for side, items in ((proto.input, graph.inputs), (proto.output, graph.outputs)):
            side.extend(onnx.ValueInfoProto(name=self._rename(item.name), type=_type(item)) for item in items)
        self.store(proto, graph)
        self.add_nodes(proto, graph)

    def store(self, proto: onnx.GraphProto, graph: SourceGraph) -> None:
        for name, item in graph.initializers.items():
            if item.node is None:
                tensor = proto.initializer.add(name=self._rename(name))
            else:
                node = proto.node.add(op_type="Constant", name=self._nodes.give((self, item), item.node))
                node.output.append(self._rename(name))
                tensor = node.attribute.add(name="value", type=onnx.AttributeProto.TENSOR).t
            self._message.store(tensor, self._weights.get(item, item.data))

    def add_nodes(self, proto: onnx.GraphProto, graph: SourceGraph) -> None:
        for node in graph.nodes:
            written = proto.node.add(op_type=node.op_type, name=self._nodes.give((self, node), node.name))
            written.domain = node.domain
            written.input.extend(name and self._rename(name) for name in node.inputs)
            written.output.extend(name and self._rename(name) for name in node.outputs)
            for name, attr in node.attrs.items():
                if isinstance(attr, SourceGraph):
                    self.fill(self._message.subgraph(written, name), attr)
                else:
                    written.attribute.append(_attribute(node, name, attr))


def opsets_of(sources: Iterable[SourceGraph]) -> dict[str, int]:
    """One version of each domain. The nodes of an inlined function or of a second model may have come with another."""
    # Inlining adds Identity nodes, which are at home in any opset.
    graphs = (graph for source in sources for graph in every_graph(source))
    nodes = [node for graph in graphs for node in graph.nodes if (node.op_type, node.opset) != ("Identity", 1)]
    opsets = {node.domain: node.opset for node in sorted(nodes, key=lambda node: node.opset)}
    for node in nodes:
        own, common = (schema_of(node.domain, node.op_type, n) for n in (node.opset, opsets[node.domain]))
        if own and common and own.since_version != common.since_version:
            raise OpsetError(
                f"{quoted(node.op_type)} {Origin(node.name)} has opset {node.opset}, but one file can have only"
                f" {opsets[node.domain]}."
            )
    return {"": OPSET} | opsets


def _attribute(node: SourceNode, name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, np.ndarray):
        return helper.make_attribute(name, numpy_helper.from_array(value))
    if isinstance(value, Declaration):
        return helper.make_attribute(name, _type(value))
    # An empty list does not tell what it is a list of.
    kind: Any = (attribute_kind(node, name) or onnx.AttributeProto.INTS) if value == () else None
    return helper.make_attribute(name, value, attr_type=kind)


def _type(item: Declaration) -> onnx.TypeProto | None:
    if item.dtype is None:
        return None
    type = helper.make_tensor_type_proto(element_code(item.dtype), item.shape)
    for kind, keys in reversed(item.containers):
        if keys is not None:
            type = helper.make_map_type_proto(element_code(keys), type)
        else:
            type = (helper.make_sequence_type_proto if kind == "sequence" else helper.make_optional_type_proto)(type)
    return type
