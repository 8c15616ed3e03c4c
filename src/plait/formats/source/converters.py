"""The table of ONNX operators, and the call of a node's converter.

A converter is a function of Tensors. It takes the node's inputs by position (None where one is left out)
and its attributes by keyword, and returns its outputs. An attribute that it does not name is refused, so
none is ever ignored. A graph attribute arrives as a `Subgraph`. Two more keywords are passed to
converters that name them: `opset`, and `outputs`, the number of outputs that the node has.

Strings, narrow types, sequences and maps reach only parameters whose annotations admit them: see `values`.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeAlias, TypeVar

from plait import ops
from plait.errors import ArgumentError, DTypeError, FormatError, UnsupportedError
from plait.formats.source.graph import SourceGraph, SourceNode
from plait.formats.source.moving import moves_codes, on_codes
from plait.formats.source.values import AnyTensor, Value, described
from plait.ops import Tensor

Converter: TypeAlias = Callable[..., Value | Sequence[Value]]
_C = TypeVar("_C", bound=Converter)


#: For each domain and operator, its converters by the first opset that each one serves.
CONVERTERS: dict[tuple[str, str], dict[int, Converter]] = {}
#: Likewise for those that the user has registered, which come first.
REGISTERED: dict[tuple[str, str], dict[int, Converter]] = {}
#: The keywords that need no attribute. A node's attribute of the same name comes first.
CONTEXT = ("opset", "outputs")
# The standard gives these only 0 and 1, and runtimes read other numbers in opposite ways.
_FLAGS = frozenset(
    {"ceil_mode", "interleaved", "is_causal", "keepdims", "largest", "noop_with_empty_axes", "sorted", "training_mode"}
)


def converts(op_type: str, since: int = 1, domain: str = "") -> Callable[[_C], _C]:
    """Registers the converter of an operator, from opset `since` up to that of its next converter."""

    def register(converter: _C) -> _C:
        versions = CONVERTERS.setdefault((domain, op_type), {})
        assert since not in versions, f"{op_type} has two converters for opset {since}"
        versions[since] = converter
        return converter

    return register


@cache
def table() -> dict[tuple[str, str], dict[int, Converter]]:
    """`CONVERTERS`, filled. A model that comes from the cache needs none, so they are imported late."""
    import_module("plait.formats.onnx.operators")
    return CONVERTERS


def converter_for(node: SourceNode) -> Converter | None:
    return node.converter or _found(REGISTERED, node) or _found(table(), node)


def is_registered(node: SourceNode) -> bool:
    return _found(REGISTERED, node) is not None


def _found(converters: dict[tuple[str, str], dict[int, Converter]], node: SourceNode) -> Converter | None:
    versions = converters.get((node.domain, node.op_type), {})
    return versions.get(max((since for since in versions if since <= node.opset), default=0))


_signature = cache(inspect.signature)


def convert(node: SourceNode, inputs: Sequence[Value | None], attrs: dict[str, Any]) -> Sequence[Value]:
    """Builds one node."""
    if moves_codes(node, inputs):
        return on_codes(node, inputs, partial(convert, node, attrs=attrs))
    converter = converter_for(node)
    assert converter is not None
    signature = _signature(converter)
    keywords = {name for name, p in signature.parameters.items() if p.kind is p.KEYWORD_ONLY}
    context = dict(zip(CONTEXT, (node.opset, len(node.outputs)), strict=True))
    if unknown := sorted(attrs.keys() - keywords):
        need = f"attributes that plait knows in opset {node.opset}"
        raise ops.complain(node.op_type, need, *map(ascii, unknown), kind=UnsupportedError)
    for name in sorted(attrs.keys() & _FLAGS):
        if not is_registered(node) and attrs[name] not in (0, 1):
            raise ops.complain(node.op_type, f"{name} to be 0 or 1", attrs[name], kind=ArgumentError)
    try:
        call = signature.bind(*inputs, **{name: context[name] for name in keywords & context.keys()} | attrs)
    except TypeError as error:
        raise ops.complain(node.op_type, "its standard inputs and attributes", error, kind=FormatError) from None
    for position, x in enumerate(inputs):
        if x is not None and not isinstance(x, _admitted(converter, position)):
            raise ops.complain(node.op_type, f"another type for its input {position}", described(x), kind=DTypeError)
    results = converter(*call.args, **call.kwargs)
    return results if isinstance(results, Sequence) else [results]


@cache
def _admitted(converter: Converter, position: int) -> Any:
    """The annotation of a positional parameter. Having none means plain tensors."""
    parameters = inspect.signature(converter, eval_str=True).parameters.values()
    annotations = [p.annotation for p in parameters if p.kind is not p.KEYWORD_ONLY]
    annotation = annotations[min(position, len(annotations) - 1)]
    return Tensor if annotation in (Any, inspect.Parameter.empty) else annotation


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute, as a function of values."""

    source: SourceGraph
    build: Callable[..., Sequence[Value]]

    def __call__(self, *inputs: Value) -> Sequence[Value]:
        return self.build(*inputs)


def tensors_from(operation: str, results: Sequence[Value]) -> list[AnyTensor]:
    """The results of a subgraph that may return only tensors."""
    if others := [described(x) for x in results if not isinstance(x, AnyTensor)]:
        raise ops.complain(operation, "tensors from its body", *others, kind=DTypeError)
    return [x for x in results if isinstance(x, AnyTensor)]
