"""What the names, attributes and opsets of a node mean where it stands: in the model, or inside a call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import onnx

from plait.errors import FormatError, UnsupportedError
from plait.formats.onnx.parsing import text
from plait.formats.onnx.schemas import NEWEST_OPSET
from plait.formats.source.graph import SourceNode
from plait.ir.graph import quoted

# A hint about memory in opset 1, which has no bearing on any result.
_HINT = "consumed_inputs"

FunctionKey = tuple[str, str, str]
#: Each attribute with the scope in which it was written, since a graph can be passed to a function.
Attributes = Mapping[str, tuple[onnx.AttributeProto, "Scope"]]


@dataclass(frozen=True)
class Scope:
    """What names mean in the model's own graphs, or in one call of a function."""

    opsets: Mapping[str, int]
    calls: tuple[FunctionKey, ...] = ()
    prefix: str = ""
    arguments: Mapping[str, str] = field(default_factory=dict)
    attributes: Attributes = field(default_factory=dict)

    def name(self, given: str) -> str:
        return self.arguments.get(given, given and self.prefix + text(given))

    def called(
        self, key: FunctionKey, function: onnx.FunctionProto, call: SourceNode, given: Attributes, number: int
    ) -> Scope:
        """The scope inside one call of a function. `number` keeps its names apart from any other call's."""
        where = f"node {quoted(call.name)} calls the function {quoted(call.op_type)}"
        if key in self.calls:
            raise FormatError(f"{where} from within itself, but functions cannot be recursive.")
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise FormatError(f"{where} with more inputs or outputs than it has.")
        arguments = dict.fromkeys(function.input, "") | dict(zip(function.input, call.inputs, strict=False))
        attributes = dict(given)
        opsets = {**self.opsets, **opsets_of(function.opset_import)}
        scope = Scope(opsets, (*self.calls, key), f"{call.name}#{number}/", arguments, attributes)
        for default in function.attribute_proto:
            attributes.setdefault(text(default.name), (default, scope))
        return scope


def domain_of(given: str) -> str:
    return "" if given == "ai.onnx" else text(given)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {domain_of(item.domain): item.version for item in imports}
    if opsets.get("", 0) > NEWEST_OPSET:
        raise UnsupportedError(f"the model uses opset {opsets['']}, but the newest that plait knows is {NEWEST_OPSET}.")
    return opsets


def bare_node(proto: onnx.NodeProto, scope: Scope) -> SourceNode:
    """The node without its attributes."""
    domain, op_type = domain_of(proto.domain), text(proto.op_type)
    opset = scope.opsets.get(domain, 1 if domain else 0)
    if opset < 1:
        raise FormatError(f"the model does not say which opset of {quoted(domain or 'ai.onnx')} it uses.")
    name = scope.prefix + text(proto.name or next(filter(None, proto.output), op_type) or "?")
    inputs, outputs = ([*map(scope.name, names)] for names in (proto.input, proto.output))
    # Only Split gives a meaning to the number of its outputs, even of those without a name.
    while len(outputs) > 1 and not outputs[-1] and op_type != "Split":
        outputs.pop()
    # A Loop has a place for its limit and one for its condition, even if both are empty.
    while len(inputs) > (2 if (domain, op_type) == ("", "Loop") else 0) and not inputs[-1]:
        inputs.pop()
    return SourceNode(name, domain, op_type, opset, tuple(inputs), tuple(outputs), {})


def attributes_of(proto: onnx.NodeProto, scope: Scope) -> Attributes:
    """A reference to an attribute that the function's caller left out leaves this one out too."""
    attributes = {}
    for item in proto.attribute:
        found = scope.attributes.get(text(item.ref_attr_name)) if item.ref_attr_name else (item, scope)
        if found and item.name != _HINT:
            attributes[text(item.name)] = found
    return attributes
