"""Holds nodes to the standard's schemas, so that a converter gets only arguments of the right kinds."""

import inspect
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import onnx
from onnx.defs import OpSchema

from plait import ops
from plait.errors import FormatError, UnsupportedError
from plait.formats.onnx.converters import Converter, converter_for
from plait.formats.onnx.source import SourceNode
from plait.ir.graph import Origin, quoted

#: A later opset could give an operator a new meaning under its old name, as 13 did to Softmax.
NEWEST_OPSET = min(29, onnx.defs.onnx_opset_version())

_Kind = onnx.AttributeProto
_Option = OpSchema.FormalParameterOption
_KINDS_BY_DEFAULT = {int: _Kind.INT, float: _Kind.FLOAT, str: _Kind.STRING}


class _Rules(NamedTuple):
    kinds: Mapping[str, int]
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


def _own_rules(converter: Converter) -> _Rules:
    """For an operator outside the standard, whose converter gives each attribute a default."""
    parameters = inspect.signature(converter).parameters.values()
    optional = tuple(p.default is None for p in parameters if p.kind is not p.KEYWORD_ONLY)
    kinds = {p.name: _KINDS_BY_DEFAULT[type(p.default)] for p in parameters if type(p.default) in _KINDS_BY_DEFAULT}
    return _Rules(kinds, frozenset(), optional, range(optional.count(False), len(optional) + 1))


def require_well_formed(node: SourceNode, kinds: Mapping[str, int]) -> None:
    """Checks the inputs of `node`, and its attributes, given as the kind of each."""
    if schema := schema_of(node.domain, node.op_type, node.opset):
        rules = _standard_rules(schema)
    else:
        converter = converter_for(node)
        assert converter is not None
        rules = _own_rules(converter)

    def refuse(need: str, got: object, kind: type[FormatError | UnsupportedError] = FormatError) -> None:
        raise ops.Complaint(node.op_type, need, (got,), kind).error(Origin(node.name))

    for name, kind in kinds.items():
        if name not in rules.kinds:
            refuse(f"attributes that it has in opset {node.opset}", quoted(name), UnsupportedError)
        if kind != rules.kinds[name]:
            wanted, given = (_Kind.AttributeType.Name(k).lower() for k in (rules.kinds[name], kind))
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
