"""An ONNX message whose stored tensors get their data only when it is known where that goes."""

from collections.abc import Mapping

import onnx
from onnx import helper

from plait.formats.onnx.element_types import element_code
from plait.formats.onnx.source import Metadata
from plait.ir.dtypes import Array


class Message:
    def __init__(self, opsets: Mapping[str, int], ir_version: int, about: Metadata) -> None:
        self.model = onnx.ModelProto(
            ir_version=ir_version,
            opset_import=[helper.make_opsetid(domain, opset) for domain, opset in opsets.items()],
            producer_name="plait",
            domain=about.domain,
            model_version=about.version,
            doc_string=about.description,
            graph=onnx.GraphProto(name=about.graph_name or "main", doc_string=about.graph_description),
        )
        helper.set_model_props(self.model, dict(about.properties))
        self.stored: list[tuple[onnx.TensorProto, Array]] = []

    def store(self, graph: onnx.GraphProto, name: str, array: Array) -> None:
        tensor = graph.initializer.add(name=name, dims=array.shape, data_type=element_code(array.dtype))
        self.stored.append((tensor, array))

    @staticmethod
    def subgraph(node: onnx.NodeProto, attribute: str) -> onnx.GraphProto:
        """A new, empty graph attribute."""
        graph: onnx.GraphProto = node.attribute.add(name=attribute, type=onnx.AttributeProto.GRAPH).g
        graph.name = attribute
        return graph
