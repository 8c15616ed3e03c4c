"""`Model.save`: from a Model to a file. Whatever came from a file goes back with its own nodes, if it can."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

from plait.errors import UnsupportedError
from plait.formats.onnx.export import saving
from plait.formats.onnx.export.assembly import Contents, assemble
from plait.formats.onnx.export.restating import OpsetError, restate
from plait.formats.onnx.export.saving import Message
from plait.formats.source.graph import FILE, Declaration, Metadata, SourceGraph
from plait.ir.graph import Graph, TensorType
from plait.model.boundary import port_of
from plait.model.inputs import is_plain
from plait.model.variants import Variant, Variants
from plait.state.variable import Variable


def save(
    variants: Variants,
    outputs: Sequence[str],
    variables: Mapping[str, Variable],
    about: Metadata,
    path: str | os.PathLike[str],
) -> None:
    saving.save(message_of(variants, outputs, variables, about), path)


def message_of(
    variants: Variants, outputs: Sequence[str], variables: Mapping[str, Variable], about: Metadata
) -> Message:
    def assembled(graph: Graph) -> Message:
        forms = variants.for_all_inputs().decoding.forms
        if not all(map(is_plain, [*variants.declared.values(), *map(port_of, forms)])):
            raise UnsupportedError("a model with more than plain tensors can be saved only as it was loaded.")
        names = {x: name for name, x in variables.items()}
        weights = [(names.get(x, ""), x.value.compute()) for x in variants.for_all_inputs().weights]
        files = {node.attrs["file"]: None for node in graph.nodes if node.op is FILE}
        sources = {file.graph: file.arrays() for file in files}
        return assemble(Contents(graph, list(variants.declared), outputs, weights, about, sources))

    try:
        if (file := variants.file) and file.graph.is_onnx:
            message = restate(_with_true_outputs(file.graph, variants.general), file.arrays(), about)
        else:
            message = assembled(variants.outline or variants.for_all_inputs().graph)
    except OpsetError as error:
        if variants.general is None:
            raise
        message = assembled(variants.general.graph)
        warnings.warn(f"The saved model has plait's operators instead of the file's own: {error}", stacklevel=4)
    return message


def _with_true_outputs(source: SourceGraph, general: Variant | None) -> SourceGraph:
    """A cut has outputs of which the file says nothing, and what a file does say is sometimes false."""

    def mended(stated: Declaration, type: object) -> Declaration:
        if not isinstance(type, TensorType) or stated.containers:
            return stated
        labels = stated.shape if stated.shape is not None and len(stated.shape) == type.ndim else [None] * type.ndim
        shape = (
            label if isinstance(label, str) else size if isinstance(size, int) else spellings.get(str(size))
            for label, size in zip(labels, type.shape, strict=True)
        )
        return replace(stated, dtype=type.dtype, shape=tuple(shape))

    spellings = {label: label for item in source.inputs for label in item.shape or () if isinstance(label, str)}
    return replace(source, outputs=tuple(map(mended, source.outputs, general.decoding.forms))) if general else source
