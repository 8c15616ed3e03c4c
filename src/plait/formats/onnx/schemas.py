"""Holds nodes to the standard's schemas, so that a converter gets only arguments of the right kinds."""

import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import onnx
from onnx.defs import OpSchema

from plait import ops
from plait.errors import FormatError, UnsupportedError
from plait.formats.source.converters import CONTEXT, Converter, converter_for, is_registered
from plait.formats.source.graph import SourceNode
from plait.formats.source.signatures import kind_of, may_be_left_out, parameters_of
from plait.ir.graph import Origin, quoted

#: A later opset could give an operator a new meaning under its old name, as 13 did to Softmax.
NEWEST_OPSET = min(29, onnx.defs.onnx_opset_version())

_Kind = onnx.AttributeProto
_Option = OpSchema.FormalParameterOption


class _Rules(NamedTuple):
    #: None where any kind will do.
    kinds: Mapping[str, int | None]
    required: frozenset[str]
    #: For each input, whether it may be left out. The last entry serves for any further ones.
    optional: tuple[bool, ...]
    input_counts: range


@lru_cache(maxsize=1024)
def schema_of(domain: str, op_type: str, opset: int) -> OpSchema | None:
    """The operator's schema in `opset`, or its first one if the file uses it ahead of its time."""
    for version in range(min(opset, NEWEST_OPSET), NEWEST_OPSET + 1):
        if onnx.defs.has(op_type, version, domain):
            return onnx.defs.get_schema(op_type, version, domain)
    return None


def standard_body(node: SourceNode) -> onnx.FunctionProto | None:
    """The operator as a function of others, if the standard gives one that holds for every type."""
    schema = schema_of(node.domain, node.op_type, node.opset)
    if schema is None or not schema.has_function:  # type: ignore[attr-defined]
        return None
    body = onnx.FunctionProto()
    body.CopyFrom(schema.function_body)
    for name, attribute in schema.attributes.items():
        if attribute.default_value.type:
            body.attribute_proto.append(attribute.default_value)
            body.attribute_proto[-1].name = name
    return body


@lru_cache(maxsize=1024)
def _standard_rules(schema: OpSchema) -> _Rules:
    attributes = schema.attributes
    return _Rules(
        {name: int(item.type) for name, item in attributes.items()},  # type: ignore[call-overload]
        frozenset(name for name, attribute in attributes.items() if attribute.required),
        tuple(item.option == _Option.Optional for item in schema.inputs),
        range(schema.min_input, schema.max_input + 1),
    )


@lru_cache(maxsize=1024)
def _own_rules(converter: Converter) -> _Rules:
    """For an operator outside the standard, or one that the user has registered."""
    inputs = [p for p in parameters_of(converter) if p.kind is not p.KEYWORD_ONLY]
    attributes = [p for p in parameters_of(converter) if p.kind is p.KEYWORD_ONLY]
    single = [p for p in inputs if p.kind is not p.VAR_POSITIONAL]
    return _Rules(
        {p.name: _Kind.AttributeType.Value(kind) if (kind := kind_of(p)) else None for p in attributes},
        frozenset(p.name for p in attributes if p.default is p.empty and p.name not in CONTEXT),
        tuple(map(may_be_left_out, inputs)),
        range(sum(p.default is p.empty for p in single), len(single) + 1 if single == inputs else sys.maxsize),
    )


def _rules_for(node: SourceNode) -> _Rules:
    if not is_registered(node) and (schema := schema_of(node.domain, node.op_type, node.opset)):
        return _standard_rules(schema)
    converter = converter_for(node)
    assert converter is not None
    return _own_rules(converter)


def attribute_kind(node: SourceNode, name: str) -> int | None:
    """The kind that an attribute of a well-formed node must have. None if any will do."""
    return _rules_for(node).kinds[name]


def require_well_formed(node: SourceNode, kinds: Mapping[str, int]) -> None:
    """Checks the inputs of `node`, and its attributes, given as the kind of each."""
    rules = _rules_for(node)

    def refuse(need: str, got: object, kind: type[FormatError | UnsupportedError] = FormatError) -> None:
        raise ops.Complaint(node.op_type, need, (got,), kind).error(Origin(node.name))

    for name, kind in kinds.items():
        if name not in rules.kinds:
            refuse(f"attributes that it has in opset {node.opset}", quoted(name), UnsupportedError)
        if (needed := rules.kinds[name]) and kind != needed:
            wanted, given = (_Kind.AttributeType.Name(k).lower() for k in (needed, kind))
            refuse(f"its attribute {quoted(name)} to be of the kind {wanted}", given)
    for name in sorted(rules.required - kinds.keys()):
        refuse(f"the attribute {quoted(name)}", "none")
    if len(node.inputs) not in rules.input_counts:
        least, most = rules.input_counts[0], rules.input_counts[-1]
        bound = f"at least {least}" if len(node.inputs) < least else f"at most {most}"
        refuse(f"{bound} inputs", len(node.inputs))
    for position, name in enumerate(node.inputs):
        if not name and not rules.optional[min(position, len(rules.optional) - 1)]:
            refuse(f"its input {position}", "an empty name")
    if not node.outputs:
        refuse("an output", "none")
