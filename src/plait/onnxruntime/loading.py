"""From a session's source and options to a Model."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from plait.errors import Error, FormatError
from plait.formats.locating import Place
from plait.formats.source.graph import SourceGraph
from plait.formats.source.importer import every_graph
from plait.ir.graph import quoted
from plait.model.assembling import assembled, with_general_graph
from plait.model.loading import load
from plait.model.model import Model, definition_of
from plait.onnxruntime.environment import process
from plait.onnxruntime.errors import InvalidArgument, InvalidProtobuf, also, refusal
from plait.onnxruntime.options import SessionOptions

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_ALWAYS_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def loaded(source: Any, options: SessionOptions) -> Model:
    try:
        with _overridden(source, options) as given:
            model = load(given)
            # onnxruntime passes over a label that the model does not have.
            labels = {
                n
                for name in model.inputs
                for n in definition_of(model).metadata.shapes[name] or ()
                if isinstance(n, str)
            }
            if sizes := {quoted(label)[1:-1]: size for label, size in options._sizes.items() if label in labels}:
                del model  # Or its weights would be held twice.
                model = load(given, sizes=sizes)
    except FormatError as error:
        if _is_protobuf(source):
            raise
        raise also(error, InvalidProtobuf, InvalidArgument) from None
    if process.is_seeded:
        _require_own_seeds(source_graph(model))
    return model


def require_unchanged(options: SessionOptions) -> None:
    """For a compiled file, which has no graph left to change."""
    asked = {
        "add_initializer": options._initializers,
        "add_external_initializers": options._external_initializers or options._files,
        "add_free_dimension_override": options._sizes or options._denoted_sizes,
        "optimized_model_filepath": options.optimized_model_filepath,
        "set_seed": process.is_seeded,
    }
    for name in filter(asked.get, asked):
        raise refusal(name, "a compiled file has no graph to apply it to.")


def source_graph(model: Model) -> SourceGraph:
    file = definition_of(model).file
    assert file is not None
    return file.graph


def with_inputs(model: Model, names: Collection[str]) -> Model:
    """The model with those of its overridable initializers as inputs."""
    graph, added = (
        source_graph(model),
        [item for item in definition_of(model).metadata.overridable if item.name in names],
    )
    kept = {name: item for name, item in graph.initializers.items() if name not in names}
    graph = replace(graph, inputs=(*graph.inputs, *added), initializers=kept)
    return Model(assembled(with_general_graph(graph, definition_of(model).metadata)))


@contextmanager
def _overridden(source: Any, options: SessionOptions) -> Iterator[Any]:
    """A file that the options do not change stays a path, by which the cache knows it."""
    folder = options._entries.get(_DATA_FOLDER)
    if not any([folder, options._initializers, options._external_initializers, options._files, options._denoted_sizes]):
        yield source
        return
    from plait.formats.onnx import overriding, parsing  # Importing onnx is slow, so only this pays for it.

    # A ModelProto is the caller's, and must not change.
    with parsing.parsing(source.SerializeToString() if hasattr(source, "SerializeToString") else source) as parsed:
        for values, must_exist in ((options._external_initializers, True), (options._initializers, False)):
            arrays = {name: value.numpy() for name, value in values.items()}
            overriding.replace_initializers(parsed.model, arrays, must_exist=must_exist)
        if options._files:
            overriding.embed_files(parsed.model, options._files)
        overriding.pin_denoted_sizes(parsed.model, options._denoted_sizes)
        yield parsed._replace(place=Place(os.path.join(folder, "model.onnx"))) if folder else parsed


def _is_protobuf(source: Any) -> bool:
    """Programs download a file again after `InvalidProtobuf`, so that must not stand for any other fault."""
    from plait.formats.onnx.parsing import parsing

    if isinstance(source, str | os.PathLike) and not os.path.isfile(source):
        return True  # A pipe cannot be read again.
    try:
        with parsing(source):
            return True
    except Error:
        return False


def _require_own_seeds(graph: SourceGraph) -> None:
    for node in (node for inner in every_graph(graph) for node in inner.nodes):
        draws = node.op_type in _ALWAYS_RANDOM or (node.op_type == "Dropout" and any(node.inputs[2:]))
        if draws and "seed" not in node.attrs:
            raise refusal(
                "set_seed", f"node {quoted(node.name)} would draw anew all the same. Give it a seed attribute."
            )
