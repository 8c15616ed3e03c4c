"""A model's inputs, outputs and metadata, as onnxruntime spells them."""

from collections.abc import Sequence
from dataclasses import dataclass

from plait.formats.source.graph import Metadata
from plait.ir.dtypes import DType
from plait.model.inputs import Container, Port

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string", "float8_e8m0fnu": "float8e8m0"} | {
    name: name.replace("_", "").removesuffix("fn") for name in ("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn")
}


@dataclass(frozen=True)
class NodeArg:
    """An input or an output."""

    name: str
    #: As in "tensor(float)".
    type: str
    #: Each size is a number, the file's label, or None.
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """What a file says of itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def node_arg(name: str, port: Port, declared: Sequence[int | str | None] | None) -> NodeArg:
    """Sizes that are known, and the file's own labels for the others."""
    shape = port.shape or ()
    labels = declared if declared and len(declared) == len(shape) else [None] * len(shape)
    return NodeArg(
        name, _type_name(port), [n if isinstance(n, int) else label for n, label in zip(shape, labels, strict=True)]
    )


def _type_name(port: Port) -> str:
    if not isinstance(port, Container):
        return f"tensor({element_name(port.dtype)})"
    key = "" if port.key is None else f"{element_name(port.key)},"
    return f"{'seq' if port.kind == 'sequence' else port.kind}({key}{_type_name(port.element)})"


def element_name(dtype: DType | None) -> str:
    return "undefined" if dtype is None else _TYPE_NAMES.get(dtype.name, dtype.name.replace("_", ""))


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


@dataclass(frozen=True)
class OrtEpAssignedNode:
    name: str
    domain: str
    op_type: str


@dataclass(frozen=True)
class OrtEpAssignedSubgraph:
    ep_name: str
    _nodes: tuple[OrtEpAssignedNode, ...]

    def get_nodes(self) -> list[OrtEpAssignedNode]:
        return list(self._nodes)
