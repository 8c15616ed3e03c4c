"""Writes a loaded model with its own operators, for one that has no single graph of primitives."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from plait.errors import UnsupportedError
from plait.formats.onnx.element_types import element_code
from plait.formats.onnx.export.messages import Message
from plait.formats.onnx.export.naming import Names
from plait.formats.onnx.importer import every_graph
from plait.formats.onnx.schemas import schema_of
from plait.formats.onnx.source import Declaration, Initializer, Metadata, SourceGraph, SourceNode
from plait.ir.dtypes import Array
from plait.ir.graph import Origin, quoted

# Before this IR version, every initializer had to be an input too.
_LEAST_IR_VERSION = 4


def restate(source: SourceGraph, weights: Mapping[Initializer, Array], about: Metadata) -> Message:
    opsets = _opsets([node for graph in every_graph(source) for node in graph.nodes])
    ir_version = helper.find_min_ir_version_for([helper.make_opsetid("", opsets[""])], ignore_unknown=True)
    message, names = Message(opsets, max(ir_version, _LEAST_IR_VERSION), about), Names()

    def fill(proto: onnx.GraphProto, graph: SourceGraph) -> None:
        proto.input.extend(map(_declared, graph.inputs))
        proto.output.extend(map(_declared, graph.outputs))
        for name, item in graph.initializers.items():
            message.store(proto, name, weights.get(item, item.array))
        for node in graph.nodes:
            written = proto.node.add(op_type=node.op_type, domain=node.domain, name=names.give(node, node.name))
            written.input.extend(node.inputs)
            written.output.extend(node.outputs)
            for name, attr in node.attrs.items():
                if isinstance(attr, SourceGraph):
                    fill(message.subgraph(written, name), attr)
                else:
                    written.attribute.append(_attribute(node, name, attr))

    fill(message.model.graph, source)
    return message


def _opsets(nodes: list[SourceNode]) -> dict[str, int]:
    """One version of each domain. The nodes of an inlined function may have come with another."""
    opsets = {"": 1}
    for node in nodes:
        opsets[node.domain] = max(node.opset, opsets.get(node.domain, 1))
    for node in nodes:
        own, common = (schema_of(node.domain, node.op_type, n) for n in (node.opset, opsets[node.domain]))
        if node.op_type != "Identity" and own and common and own.since_version != common.since_version:
            raise UnsupportedError(
                f"{quoted(node.op_type)} {Origin(node.name)} has opset {node.opset}, but one file can have only"
                f" {opsets[node.domain]}.\n  Fix the model's inputs with plait.trace, and save that."
            )
    return opsets


def _attribute(node: SourceNode, name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, np.ndarray):
        return helper.make_attribute(name, numpy_helper.from_array(value))
    # An empty list does not tell what it is a list of.
    schema: Any = schema_of(node.domain, node.op_type, node.opset) if value == () else None
    kind = schema and schema.attributes[name].type.value
    return helper.make_attribute(name, value, attr_type=kind)


def _declared(item: Declaration) -> onnx.ValueInfoProto:
    if item.dtype is None:
        return onnx.ValueInfoProto(name=item.name)
    return helper.make_tensor_value_info(item.name, element_code(item.dtype), item.shape)
