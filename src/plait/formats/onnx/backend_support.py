"""What `plait.backend` needs of the `onnx` package."""

from typing import Any

import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from plait.formats.onnx.schemas import NEWEST_OPSET

__all__ = ["Backend", "BackendRep", "model_of_node", "namedtupledict"]


def model_of_node(node: Any, opset: int | None) -> onnx.ModelProto:
    """A model that runs one node, on inputs of any type."""
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name] for names in (node.input, node.output)
    )
    return helper.make_model(
        helper.make_graph([node], "node", inputs, outputs),
        opset_imports=[helper.make_opsetid("", opset or NEWEST_OPSET)],
    )
