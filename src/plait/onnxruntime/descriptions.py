"""A model's inputs, outputs and metadata, as onnxruntime spells them."""

from collections.abc import Sequence
from dataclasses import dataclass

from plait.api.inputs import Port
from plait.formats.onnx.source import Metadata

_TYPE_NAMES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class NodeArg:
    name: str
    #: As in "tensor(float)".
    type: str
    #: Each size is a number, the file's label, or None.
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def node_arg(name: str, port: Port, declared: Sequence[int | str | None] | None) -> NodeArg:
    """Sizes that are known, and the file's own labels for the others."""
    element = port.dtype.name if port.dtype else "undefined"
    shape = port.shape or ()
    labels = declared if declared and len(declared) == len(shape) else [None] * len(shape)
    return NodeArg(
        name,
        f"tensor({_TYPE_NAMES.get(element, element)})",
        [n if isinstance(n, int) else label for n, label in zip(shape, labels, strict=True)],
    )


def model_metadata(about: Metadata) -> ModelMetadata:
    return ModelMetadata(
        producer_name=about.producer,
        graph_name=about.graph_name,
        domain=about.domain,
        description=about.description,
        graph_description=about.graph_description,
        version=about.version,
        custom_metadata_map=dict(about.properties),
    )
