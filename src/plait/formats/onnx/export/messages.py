"""An ONNX message whose stored tensors get their data only when it is known where that goes."""

from collections.abc import Mapping

import onnx
from onnx import helper

from plait.formats.source.bit_packing import Packed, packed
from plait.formats.source.element_types import STRING, bit_width, element_code
from plait.formats.source.graph import Metadata
from plait.formats.source.values import encoded
from plait.ir.dtypes import Array

# Before this IR version, every initializer had to be an input too.
_LEAST_IR_VERSION = 4


class Message:
    def __init__(self, opsets: Mapping[str, int], about: Metadata) -> None:
        needed = helper.find_min_ir_version_for([helper.make_opsetid("", opsets[""])], ignore_unknown=True)
        self.model = onnx.ModelProto(
            ir_version=max(needed, _LEAST_IR_VERSION),
            opset_import=[helper.make_opsetid(domain, opset) for domain, opset in opsets.items()],
            producer_name="plait",
            domain=about.domain,
            model_version=about.version,
            doc_string=about.description,
            graph=onnx.GraphProto(name=about.graph_name or "main", doc_string=about.graph_description),
        )
        helper.set_model_props(self.model, dict(about.properties))
        self.stored: list[tuple[onnx.TensorProto, Array]] = []

    def store(self, tensor: onnx.TensorProto, array: Array | Packed) -> None:
        tensor.MergeFrom(onnx.TensorProto(dims=array.shape, data_type=element_code(array.dtype)))
        if isinstance(array, Packed):
            self.stored.append((tensor, array.payload))
        elif array.dtype == STRING:
            tensor.string_data.extend(string.encode() for string in array.flat)
        elif (width := bit_width(array.dtype)) < 8:
            self.stored.append((tensor, packed(encoded(array), width)))
        else:
            self.stored.append((tensor, array))

    @staticmethod
    def subgraph(node: onnx.NodeProto, attribute: str) -> onnx.GraphProto:
        """A new, empty graph attribute."""
        graph: onnx.GraphProto = node.attribute.add(name=attribute, type=onnx.AttributeProto.GRAPH).g
        graph.name = attribute
        return graph
