"""From the nodes of a file to a Model: its general graph, its ports and its weights."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

from plait import ops
from plait.errors import ArgumentError, FormatError, ShapeError
from plait.formats.source.element_types import carrier
from plait.formats.source.graph import Declaration, Initializer, Metadata, SourceGraph
from plait.formats.source.importer import (
    Imported,
    NeedsInputsError,
    every_graph,
    import_graph,
    is_weight,
    may_make_strings,
)
from plait.formats.source.inference import with_implied_shapes
from plait.formats.source.parameters import Weights, weights_in
from plait.formats.source.values import Form, tensor_type
from plait.ir.dtypes import Array
from plait.ir.graph import TensorType, calls_python, quoted
from plait.ir.sizes import Size, Symbol
from plait.model.boundary import Boundary, port_of, usual_forms
from plait.model.inputs import Container, Port, Unranked, is_plain
from plait.model.train_mode import TrainMode
from plait.model.variants import Definition, File, Variant, Variants
from plait.state.variable import Parameter, Variable


class Loaded(NamedTuple):
    """A file, and its general graph if it has one: all that a load needs of `onnx` and the converters."""

    source: SourceGraph
    metadata: Metadata
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    general: Imported | None
    #: False if functions that the user has registered have gone into it.
    is_self_contained: bool
    weights: Weights


def with_general_graph(source: SourceGraph, metadata: Metadata, is_self_contained: bool = True) -> Loaded:
    # An input that only one branch reads gets a placeholder when the other runs, whatever its labels say.
    labels: defaultdict[Hashable, dict[str, Symbol]] = defaultdict(dict)
    readers = _only_reader(source)
    inputs = {item.name: declared_port(item, labels[readers.get(item.name)]) for item in source.inputs}
    outputs = {item.name: declared_port(item, labels[None]) for item in source.outputs}
    try:
        general = _general_graph(source, inputs)
    except ShapeError:
        # A label may falsely say that two sizes are equal.
        general = _general_graph(source, {item.name: declared_port(item, None) for item in source.inputs})
    return Loaded(source, metadata, inputs, outputs, general, is_self_contained, weights_in(source))


def _only_reader(source: SourceGraph) -> dict[str, SourceGraph]:
    """For each name that is read in just one branch of the graph's If nodes, that branch."""
    readers: defaultdict[str, set[SourceGraph]] = defaultdict(set)
    for item in source.outputs:
        readers[item.name].add(source)
    for node in source.nodes:
        for name in node.inputs:
            readers[name].add(source)
        for subgraph in node.subgraphs.values():
            for name in (name for graph in every_graph(subgraph) for inner in graph.nodes for name in inner.inputs):
                readers[name].add(subgraph if node.op_type == "If" else source)
    return {name: graphs.pop() for name, graphs in readers.items() if len(graphs) == 1 and source not in graphs}


def _general_graph(source: SourceGraph, inputs: Mapping[str, Port]) -> Imported | None:
    declared = {name: port.shape for name, port in inputs.items() if isinstance(port, TensorType)}
    shapes = with_implied_shapes(source, declared)
    types = [
        TensorType(carrier(port.dtype), shapes[name]) for name, port in inputs.items() if name in shapes and port.dtype
    ]
    with suppress(NeedsInputsError):
        return import_graph(source, usual_forms(inputs), types, {}) if len(types) == len(inputs) else None
    return None


def assembled(loaded: Loaded, variables: Mapping[Initializer, Variable] = MappingProxyType({})) -> Definition:
    """The model. It takes on `variables` for the weights that have one."""
    source, inputs, outputs, general = loaded.source, loaded.inputs, loaded.outputs, None
    stored = [item for graph in every_graph(source) for item in graph.initializers.values() if is_weight(item)]
    learnt, users = loaded.weights
    parameters = {
        item: variables[item] if item in variables else _variable(item in learnt, item.array) for item in stored
    }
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
    may_vary_in_rank = general is None and any(node.subgraphs for node in source.nodes)
    if all(port.dtype is not None and is_plain(port) for port in ports) and not (reads_strings or may_vary_in_rank):
        variants = Variants(loaded.inputs, general, partial(_build_plain, file, list(inputs)), file)
    else:
        variants = Boundary(loaded.inputs, general, partial(_build, file), file)
    return Definition(
        inputs, outputs, weights, variants, loaded.metadata, {parameters[x]: names for x, names in users.items()}
    )


def _variable(is_learnt: bool, array: Array) -> Variable:
    return (Parameter if is_learnt else Variable)(ops.constant(array))


def in_both_modes(
    file: File, metadata: Metadata, *, dropout: bool, batch_norm: bool
) -> tuple[Definition, TrainMode | None]:
    """The file in eval mode, and what it computes in train mode. They share its variables."""
    from plait.formats.onnx import modes  # It imports all the converters.

    wanted = {kind for kind, is_wanted in ((modes.DROPOUT, dropout), (modes.BATCH_NORM, batch_norm)) if is_wanted}
    kinds = wanted & modes.kinds_in(file.graph)
    if wanted and not kinds:
        raise ArgumentError(
            f"the model has no {' or '.join(sorted(wanted))} node, so train mode would change nothing.\n"
            "  An export in eval mode drops dropout, and folds batch normalisation into convolutions.\n"
            "  Export the network in train mode, without constant folding."
        )
    arrays = {item: x.value.compute() for item, x in file.weights.items()}
    loaded = with_general_graph(modes.inference_form(file.graph, arrays), metadata)
    # A tensor that was stored once for a scale and a variance turns out to be a parameter.
    promoted = {item for item in loaded.weights.learnt & arrays.keys() if not isinstance(file.weights[item], Parameter)}
    model = assembled(loaded, {**file.weights, **{item: _variable(True, arrays[item]) for item in promoted}})
    if not kinds:
        return model, None
    own = model.file
    assert own is not None
    form = modes.training_form(own.graph, kinds)
    variants = assembled(with_general_graph(form.graph, metadata), own.weights).variants
    variants.file = None  # It is not for saving.
    return model, TrainMode(variants, tuple(own.weights[item] for item in form.statistics), form.draws, variants)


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
