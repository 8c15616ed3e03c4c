"""Turns an ONNX file into plain, checked objects."""

import os
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from plait.formats.onnx.element_types import element_type
from plait.formats.onnx.source import Declaration, Initializer, SourceGraph, SourceNode


def read(source: Any) -> SourceGraph:
    """The main graph of the model in a file, in bytes or in an `onnx.ModelProto`."""
    if isinstance(source, bytes):
        source = onnx.load_from_string(source)
    model = source if isinstance(source, onnx.ModelProto) else onnx.load(os.fspath(source))
    return _graph(model.graph, {item.domain: item.version for item in model.opset_import})


def _graph(graph: onnx.GraphProto, opsets: dict[str, int]) -> SourceGraph:
    stored = {t.name: Initializer(t.name, numpy_helper.to_array(t)) for t in graph.initializer}
    nodes = []
    for node in graph.node:
        attrs = {attr.name: _plain(onnx.helper.get_attribute_value(attr), opsets) for attr in node.attribute}
        if node.op_type == "Constant":
            (value,) = attrs.values()
            array = np.asarray(value, np.float32 if attrs.keys() & {"value_float", "value_floats"} else None)
            stored[node.output[0]] = Initializer(node.output[0], array)
        else:
            name, names = node.name or node.output[0], (tuple(node.input), tuple(node.output))
            nodes.append(SourceNode(name, node.domain, node.op_type, opsets[node.domain], *names, attrs))
    inputs = tuple(_declaration(item) for item in graph.input if item.name not in stored)
    return SourceGraph(inputs, tuple(map(_declaration, graph.output)), stored, tuple(nodes))


def _plain(value: Any, opsets: dict[str, int]) -> Any:
    if isinstance(value, onnx.GraphProto):
        return _graph(value, opsets)
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return tuple(_plain(item, opsets) for item in value)
    return value.decode() if isinstance(value, bytes) else value


def _declaration(info: onnx.ValueInfoProto) -> Declaration:
    type = info.type.tensor_type
    shape = tuple(d.dim_value if d.dim_value > 0 else d.dim_param.strip("?") or None for d in type.shape.dim)
    dtype = element_type(type.elem_type, info.name) if type.elem_type else None
    return Declaration(info.name, dtype, shape if type.HasField("shape") else None)
