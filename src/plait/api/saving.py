"""`Model.save`: from a Model to a file."""

import os
from collections.abc import Mapping, Sequence

from plait.api.variants import Variants
from plait.formats.onnx.export import saving
from plait.formats.onnx.export.assembly import Contents, assemble
from plait.formats.onnx.export.restating import restate
from plait.formats.onnx.source import Metadata
from plait.state.variable import Variable


def save(
    variants: Variants,
    outputs: Sequence[str],
    variables: Mapping[str, Variable],
    about: Metadata,
    path: str | os.PathLike[str],
) -> None:
    if variants.general is None and (file := variants.file):
        message = restate(file.graph, {item: x.value.compute() for item, x in file.weights.items()}, about)
    else:
        variant, names = variants.for_all_inputs(), {x: name for name, x in variables.items()}
        weights = [(names.get(x, ""), x.value.compute()) for x in variant.weights]
        message = assemble(Contents(variant.graph, list(variants.declared), outputs, weights, about))
    saving.save(message, path)
