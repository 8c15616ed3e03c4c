"""`plait.load`: from a file to a Model."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from plait import ops
from plait.api.boundary import Boundary, usual_forms
from plait.api.containers import port_of
from plait.api.inputs import Container, Port, Spec, Unranked, is_plain
from plait.api.model import Model
from plait.api.registration import registrations, uses_registered
from plait.api.variants import File, Variant, Variants
from plait.cache import store
from plait.cache.keys import file_digest, file_stamp, graph_digest, key_of
from plait.errors import ArgumentError, DTypeError, Error, FormatError, ShapeError
from plait.formats.onnx.cutting import cut, labels_in, pinned, redeclared, require_inputs, require_pins, require_tensors
from plait.formats.onnx.element_types import carrier
from plait.formats.onnx.importer import (
    Imported,
    NeedsInputsError,
    every_graph,
    import_graph,
    is_weight,
    may_make_strings,
    require_supported,
)
from plait.formats.onnx.inference import with_implied_shapes
from plait.formats.onnx.locating import Place
from plait.formats.onnx.parameters import parameters_in
from plait.formats.onnx.source import Declaration, Initializer, Metadata, SourceGraph
from plait.formats.onnx.values import Form, tensor_type
from plait.ir.dtypes import Array
from plait.ir.garbage import collecting_rarely
from plait.ir.graph import TensorType, calls_python, quoted
from plait.ir.sizes import Size, Symbol
from plait.state.variable import Parameter, Variable


def load(
    source: Any,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    sizes: Mapping[str, int] | None = None,
    types: Mapping[str, Spec | TensorType] | None = None,
) -> Model:
    """Loads an ONNX model from a path, bytes, an `onnx.ModelProto` or "hf://owner/repo/file.onnx".

    `inputs` and `outputs` cut the model at any tensors, by name. `sizes` fixes free sizes, by label.
    `types` gives inputs a `plait.spec` in place of what the file declares.
    """
    starts, ends = _names("inputs", inputs), _names("outputs", outputs)
    if outputs is not None and not ends:
        raise ArgumentError("outputs must name at least one tensor.")
    if not isinstance(pins := {} if sizes is None else sizes, Mapping):
        raise DTypeError(f"sizes must be a dict from label to size, but got a {type(sizes).__name__}.")
    overrides = _declarations({} if types is None else types)
    path = (source := Place(os.fsdecode(source))).path if isinstance(source, str | os.PathLike) else None
    if path is None or store.folder() is None or not (stamp := file_stamp(path)):
        return _model(_import(source, starts, ends, pins, overrides))
    key = key_of(
        "model", file_digest(path), starts, ends, list(pins.items()), list(overrides.values()), registrations()
    )

    def is_whole(loaded: _Loaded) -> bool:
        """Whether the key stands for all that went into the model, and a file can hold all of that."""
        holds_functions = loaded.general is not None and calls_python(loaded.general.graph)
        if loaded.general:
            graph_digest(loaded.general.graph)  # It is then kept with the graph, which spares each start the work.
        return loaded.is_self_contained and not holds_functions and file_stamp(path) == stamp

    return _model(store.remembered(key, lambda: _import(source, starts, ends, pins, overrides), is_whole, mapped=True))


class _Loaded(NamedTuple):
    """A file, and its general graph if it has one: all that a load needs of `onnx` and the converters."""

    source: SourceGraph
    metadata: Metadata
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    general: Imported | None
    #: False if other files, or functions that the user has registered, have gone into it.
    is_self_contained: bool
    learnt: Mapping[Initializer, Sequence[str]]


@collecting_rarely()
def _import(
    source: Any,
    starts: Sequence[str],
    ends: Sequence[str],
    pins: Mapping[str, int],
    overrides: Mapping[str, Declaration],
) -> _Loaded:
    from plait.formats.onnx.reading import read  # Importing onnx is slow, so only this pays for it.

    file = read(source, {*starts, *ends})
    graph = redeclared(file.graph, overrides)
    labels = labels_in(graph.inputs)
    # The labels of inner tensors are known only after the cut, and their sizes follow from those before it.
    require_pins({label: size for label, size in pins.items() if label in labels}, labels)
    graph = pinned(graph, pins)
    if starts or ends:
        graph = redeclared(_part(graph, starts, ends, file.inner), overrides)
    require_inputs(overrides, [*file.graph.inputs, *graph.inputs])
    require_pins(pins, [*labels, *labels_in(graph.inputs)])
    require_supported(graph)
    is_self_contained = not file.uses_other_files and not uses_registered(file.graph)
    shapes = {**file.metadata.shapes, **{name: item.shape for name, item in overrides.items()}}
    return _with_general_graph(pinned(graph, pins), replace(file.metadata, shapes=shapes), is_self_contained)


def _declarations(types: Mapping[str, Spec | TensorType]) -> dict[str, Declaration]:
    if not isinstance(types, Mapping) or not all(isinstance(type, Spec | TensorType) for type in types.values()):
        raise DTypeError(f"types must be a dict from an input's name to a plait.spec, but got {types!r}.")
    return {
        name: Declaration(name, type.dtype, tuple(n if isinstance(n, int) else str(n) for n in type.shape))
        for name, type in types.items()
    }


def _names(argument: str, given: Sequence[str] | None) -> list[str]:
    names = [] if given is None else [given] if isinstance(given, str) else given
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise DTypeError(f"{argument} must be a list of names, but got {given!r}.")
    return list(dict.fromkeys(names))


def _part(
    whole: SourceGraph, starts: Sequence[str], ends: Sequence[str], inner: Mapping[str, Declaration]
) -> SourceGraph:
    require_tensors(whole, [*starts, *ends])
    own = {item.name: item for item in whole.inputs}
    stated = {name: Declaration(name, None, None) for name in (*starts, *ends)}
    stated |= {**inner, **{item.name: item for item in whole.outputs}, **own}
    found = stated | _inferred(whole, [stated[name] for name in starts if name not in own])
    inputs = [found[name] for name in starts] or whole.inputs
    return cut(whole, inputs, [stated[name] for name in ends] or whole.outputs)


def _inferred(whole: SourceGraph, wanted: Sequence[Declaration]) -> dict[str, Declaration]:
    """The types of those inner tensors that can be inferred: with all of the model, or with what leads to them."""
    found: dict[str, Declaration] = {}
    spellings: dict[Size, str] = {}

    def label(size: Size) -> int | str:
        # Sizes that come from data may differ and yet be spelt alike.
        if not isinstance(size, int) and size not in spellings:
            spellings[size] = str(size) + "'" * sum(str(other) == str(size) for other in spellings)
        return size if isinstance(size, int) else spellings[size]

    everything = list(dict.fromkeys([*wanted, *whole.outputs]))
    for outputs in chain([everything, wanted], ([item] for item in wanted)):
        if missing := {item.name for item in wanted if item in outputs} - found.keys():
            spellings.clear()
            with suppress(Error):
                require_supported(part := cut(whole, (), outputs))
                model = _model(_with_general_graph(part, Metadata()))
                model._variants.for_all_inputs()
                for item in outputs:
                    if item.name in missing and isinstance(type := model.outputs[item.name], TensorType):
                        found[item.name] = Declaration(item.name, type.dtype, tuple(map(label, type.shape)))
    return found


def _with_general_graph(source: SourceGraph, metadata: Metadata, is_self_contained: bool = True) -> _Loaded:
    labels: dict[str, Symbol] = {}
    inputs, outputs = (
        {item.name: declared_port(item, labels) for item in side} for side in (source.inputs, source.outputs)
    )
    try:
        general = _general_graph(source, inputs)
    except ShapeError:
        # A label may falsely say that two sizes are equal.
        general = _general_graph(source, {item.name: declared_port(item, None) for item in source.inputs})
    return _Loaded(source, metadata, inputs, outputs, general, is_self_contained, parameters_in(source))


def _general_graph(source: SourceGraph, inputs: Mapping[str, Port]) -> Imported | None:
    declared = {name: port.shape for name, port in inputs.items() if isinstance(port, TensorType)}
    shapes = with_implied_shapes(source, declared)
    types = [
        TensorType(carrier(port.dtype), shapes[name]) for name, port in inputs.items() if name in shapes and port.dtype
    ]
    with suppress(NeedsInputsError):
        return import_graph(source, usual_forms(inputs), types, {}) if len(types) == len(inputs) else None
    return None


def _model(loaded: _Loaded) -> Model:
    source, inputs, outputs, general = loaded.source, loaded.inputs, loaded.outputs, None
    stored = [item for graph in every_graph(source) for item in graph.initializers.values() if is_weight(item)]
    learnt = loaded.learnt
    parameters = {item: (Parameter if item in learnt else Variable)(ops.constant(item.array)) for item in stored}
    file = File(source, parameters)
    if loaded.general:
        general, used = _variant(file, loaded.general), set(loaded.general.weights)
        shapes = (type.shape for type in general.graph.input_types)
        inputs = {name: tensor_type(port.dtype, next(shapes)) for name, port in inputs.items() if port.dtype}
        # Only the file can tell that an output which is always there is meant as an optional.
        found = zip(outputs.items(), map(port_of, general.decoding.forms), strict=True)
        outputs = {name: stated if isinstance(stated, Container) else port for (name, stated), port in found}
        stored = [item for item in stored if item in used]
    weights = {name: parameters[item] for name, item in _by_unique_name(stored).items()}
    ports = [*inputs.values(), *outputs.values()]
    # Strings that stay inside need their table only if Python reads them.
    reads_strings = may_make_strings(source) and (general is None or calls_python(general.graph))
    if all(port.dtype is not None and is_plain(port) for port in ports) and not reads_strings:
        variants = Variants(loaded.inputs, general, partial(_build_plain, file, list(inputs)), file)
    else:
        variants = Boundary(loaded.inputs, general, partial(_build, file), file)
    return Model(
        inputs, outputs, weights, variants, loaded.metadata, {parameters[x]: users for x, users in learnt.items()}
    )


def _build(file: File, forms: Sequence[Form], types: Sequence[TensorType], values: Mapping[str, Array]) -> Variant:
    return _variant(file, import_graph(file.graph, forms, types, values))


def _build_plain(file: File, names: Sequence[str], types: Sequence[TensorType], values: Mapping[str, Array]) -> Variant:
    variant = _build(file, names, types, values)
    for item, port in zip(file.graph.outputs, map(port_of, variant.decoding.forms), strict=True):
        if not is_plain(port):
            raise FormatError(f"output {quoted(item.name)} is declared as a tensor of {item.dtype}, but is {port}.")
    return variant


def _variant(file: File, imported: Imported) -> Variant:
    return Variant(imported.graph, tuple(file.weights[item] for item in imported.weights), decoding=imported.decoding)


def declared_port(declared: Declaration, labels: dict[str, Symbol] | None) -> Port:
    """The declared type. Sizes with one label share the symbol in `labels`, if that is given."""
    if declared.containers:
        (kind, key), *inner = declared.containers
        return Container(kind, declared_port(replace(declared, containers=tuple(inner)), labels), key)
    if declared.shape is None or declared.dtype is None:
        return Unranked(declared.dtype)

    def size(axis: int, given: int | str | None) -> Size:
        if isinstance(given, int):
            return given
        symbol = Symbol(declared.label(axis))
        return symbol if given is None or labels is None else labels.setdefault(given, symbol)

    return tensor_type(declared.dtype, tuple(size(axis, given) for axis, given in enumerate(declared.shape)))


def _by_unique_name(stored: Sequence[Initializer]) -> dict[str, Initializer]:
    """Two branches may each have a tensor of one name."""
    named: dict[str, Initializer] = {}
    for item in stored:
        name = item.name
        while name in named:
            name += "'"
        named[name] = item
    return named
