"""Puts a graph together as an ONNX message."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx
from onnx import helper

from plait.errors import ArgumentError
from plait.formats.onnx.element_types import element_code
from plait.formats.onnx.export import rules  # noqa: F401  (fills the table)
from plait.formats.onnx.export.messages import Message
from plait.formats.onnx.export.naming import Names, node_names
from plait.formats.onnx.export.steps import Body, Step, Wire
from plait.formats.onnx.export.table import write_graph
from plait.formats.onnx.export.writer import Writer
from plait.formats.onnx.source import Metadata
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, TensorType, quoted

#: The first opset with Gelu, and its IR version. A later one would shut out runtimes for no gain.
OPSET, _IR_VERSION = 20, 9
#: The same for the operators that came later.
_LATER = {"BitCast": (26, 13)}


@dataclass(frozen=True)
class Contents:
    """What is saved. The graph takes the inputs, then the weights."""

    graph: Graph
    inputs: Sequence[str]
    outputs: Sequence[str]
    weights: Sequence[tuple[str, Array]]
    metadata: Metadata


def assemble(contents: Contents) -> Message:
    body, tensors = _main_graph(contents)
    steps = list(body.every_step())
    opset, ir_version = max([(OPSET, _IR_VERSION), *(_LATER[s.op_type] for s in steps if s.op_type in _LATER)])
    message = Message({"": opset}, ir_version, contents.metadata)
    _Assembler(tensors, node_names(steps)).fill(message.model.graph, body, labels=Names())
    for wire in dict.fromkeys([*(wire for step in steps for wire in step.inputs), *body.outputs]):
        if wire and wire.array is not None:
            message.store(message.model.graph, tensors[wire], wire.array)
    return message


def _main_graph(contents: Contents) -> tuple[Body, Names]:
    graph, w, names = contents.graph, Writer(), Names()
    inputs = {Wire(type.dtype): type for type in graph.input_types[: len(contents.inputs)]}
    weights = {Wire(array.dtype, array): name for name, array in contents.weights}
    w.read_sizes(list(inputs), list(inputs.values()))
    results = write_graph(w, graph, [*inputs, *weights])
    body = w.finish(inputs, results, graph.output_types)

    # An input or a weight that is an output too, under its own name, needs no copy.
    given = dict(zip(inputs, contents.inputs, strict=True)) | weights
    copies = {
        output: result
        for output, result, name in zip(body.outputs, results, contents.outputs, strict=True)
        if given.get(result) == name
    }
    body = replace(
        body,
        steps=[step for step in body.steps if step.outputs[0] not in copies],
        outputs={copies.get(wire, wire): type for wire, type in body.outputs.items()},
    )
    for wire, name in zip([*inputs, *body.outputs], [*contents.inputs, *contents.outputs], strict=True):
        if not name or names.give(wire, name) != name:
            raise ArgumentError(f"ONNX needs a name of its own for each input and output, but got {quoted(name)}.")
    for wire, name in weights.items():
        names.give(wire, name or "weight")
    return body, names


class _Assembler:
    def __init__(self, tensors: Names, nodes: Names) -> None:
        self._tensors, self._nodes = tensors, nodes

    def fill(self, proto: onnx.GraphProto, body: Body, labels: Names | None = None) -> None:
        """Without `labels`, free sizes are left unnamed: inside a loop, one may differ from turn to turn."""
        proto.input.extend(self._declared(wire, type, labels) for wire, type in body.inputs.items())
        for step in body.steps:
            self._add(proto, step)
        proto.output.extend(self._declared(wire, type, labels) for wire, type in body.outputs.items())

    def _add(self, graph: onnx.GraphProto, step: Step) -> None:
        name = self._nodes[step]
        node = graph.node.add(
            op_type=step.op_type,
            name=name,
            input=[self._tensors.give(wire, "constant") if wire else "" for wire in step.inputs],
            output=[self._tensors.give(wire, f"{name}:{i}") for i, wire in enumerate(step.outputs)],
        )
        self._set_attributes(node, step.attrs)

    def _set_attributes(self, node: onnx.NodeProto, attrs: Mapping[str, Any]) -> None:
        for name, attr in attrs.items():
            if isinstance(attr, Body):
                self.fill(Message.subgraph(node, name), attr)
            else:
                node.attribute.append(helper.make_attribute(name, attr))

    def _declared(self, wire: Wire, type: TensorType, labels: Names | None) -> onnx.ValueInfoProto:
        shape = [n if isinstance(n, int) else None if labels is None else labels.give(n, str(n)) for n in type.shape]
        return helper.make_tensor_value_info(self._tensors.give(wire, "carried"), element_code(type.dtype), shape)
