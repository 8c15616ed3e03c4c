"""Writes a model to the path that the user gave, and large weights to one file beside it.

A `Message` gives its stored tensors their data only when it is known where that goes.
"""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import BinaryIO

import numpy as np
import onnx
from onnx import helper

from plait.formats.files import destination, flush, replacing
from plait.formats.source.element_types import STRING, Packed, bit_width, element_code, packed
from plait.formats.source.graph import Metadata
from plait.formats.source.values import encoded
from plait.ir.dtypes import Array

# Before this IR version, every initializer had to be an input too.
_LEAST_IR_VERSION = 4
#: Protobuf reads no larger message. Past it, the weights go into a file of their own.
MOST_INLINE_BYTES = (1 << 31) - 1
# Smaller tensors stay in the model, where shape inference can see them.
_LEAST_EXTERNAL_BYTES = 1024
# A generous bound on the tags and lengths that a tensor's data adds to the message.
_FRAMING = 32
# Each tensor starts on a page, so that a runtime can map it.
_ALIGNMENT = 4096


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


def save(message: Message, given: str | os.PathLike[str]) -> None:
    """No file is replaced until all are written in full."""
    model = message.model
    too_large = model.ByteSize() + sum(x.nbytes + _FRAMING for _, x in message.stored) > MOST_INLINE_BYTES
    # The stack unwinds in reverse, so the data is in place before the model that names it.
    with destination(given, "model") as path, ExitStack() as files:
        file = files.enter_context(replacing(path))
        if too_large:
            beside = path.with_name(f"{path.name}.data")
            _store_outside(message, files.enter_context(replacing(beside)), beside.name)
        for tensor, array in message.stored:
            if not tensor.external_data:
                tensor.raw_data = array.tobytes()
        file.write(model.SerializeToString())
        flush(file)


def _store_outside(message: Message, file: BinaryIO, location: str) -> None:
    for tensor, array in message.stored:
        if array.nbytes >= _LEAST_EXTERNAL_BYTES:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": location, "offset": file.tell(), "length": array.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.ascontiguousarray(array).view(np.uint8).data)
