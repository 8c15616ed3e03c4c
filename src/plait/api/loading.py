"""`plait.load`: from a file to a Model."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from plait import ops
from plait.api.inputs import Port, Unranked
from plait.api.model import Model
from plait.api.variants import Variant, Variants
from plait.errors import ShapeError
from plait.formats.onnx.importer import (
    NeedsInputsError,
    every_graph,
    import_graph,
    is_weight,
    require_supported,
)
from plait.formats.onnx.source import Declaration, Initializer, SourceGraph
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, TensorType, quoted
from plait.ir.sizes import Size, Symbol
from plait.state.variable import Parameter, Variable


def load(source: Any) -> Model:
    """Loads an ONNX model from a path, bytes, an `onnx.ModelProto` or "hf://owner/repo/file.onnx"."""
    from plait.formats.onnx.reading import read  # Importing onnx is slow, so only a load pays for it.

    graph = read(source)
    require_supported(graph)
    return _model(graph)


def _model(source: SourceGraph) -> Model:
    stored = [
        item for graph in every_graph(source) for item in graph.initializers.values() if is_weight(item)
    ]
    parameters = {item: Parameter(ops.constant(item.array)) for item in stored}

    def build(types: Sequence[TensorType], values: Mapping[str, Array]) -> tuple[Graph, tuple[Variable, ...]]:
        imported = import_graph(source, types, values)
        return imported.graph, tuple(parameters[item] for item in imported.weights)

    labels: dict[str, Symbol] = {}
    declared = {item.name: _port(item, labels) for item in source.inputs}
    general = None
    if len(types := [port for port in declared.values() if isinstance(port, TensorType)]) == len(declared):
        with suppress(NeedsInputsError):
            try:
                general = Variant(*build(types, {}))
            except ShapeError:
                # A label may falsely say that two sizes are equal.
                apart = [port for item in source.inputs if isinstance(port := _port(item, None), TensorType)]
                general = Variant(*build(apart, {}))

    inputs, outputs = declared, {item.name: _port(item, labels) for item in source.outputs}
    if general:
        inputs = dict(zip(declared, general.graph.input_types, strict=False))
        outputs = dict(zip((item.name for item in source.outputs), general.graph.output_types, strict=True))
        used = set(general.weights)
        stored = [item for item in stored if parameters[item] in used]
    weights = {name: parameters[item] for name, item in _by_unique_name(stored).items()}
    return Model(inputs, outputs, weights, Variants(declared, general, build))


def _port(declared: Declaration, labels: dict[str, Symbol] | None) -> Port:
    """The declared type. Sizes with one label share the symbol in `labels`, if that is given."""
    if declared.shape is None or declared.dtype is None:
        return Unranked(declared.dtype)

    def size(axis: int, given: int | str | None) -> Size:
        if isinstance(given, int):
            return given
        symbol = Symbol(quoted(given or f"{declared.name}_{axis}")[1:-1])
        return symbol if given is None or labels is None else labels.setdefault(given, symbol)

    return TensorType(declared.dtype, tuple(size(axis, given) for axis, given in enumerate(declared.shape)))


def _by_unique_name(stored: Sequence[Initializer]) -> dict[str, Initializer]:
    """Two branches may each have a tensor of one name."""
    named: dict[str, Initializer] = {}
    for item in stored:
        name = item.name
        while name in named:
            name += "'"
        named[name] = item
    return named
