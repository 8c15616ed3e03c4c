"""What `plait.backend` needs of the `onnx` package."""

from typing import Any

import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from plait.errors import DTypeError
from plait.formats.onnx.schemas import NEWEST_OPSET
from plait.formats.onnx.scopes import domain_of

__all__ = ["Backend", "BackendRep", "model_of_node", "namedtupledict"]


def model_of_node(node: Any, opset: int | None) -> onnx.ModelProto:
    """A model that runs one node, on inputs of any type. `opset` is that of the node's domain."""
    if not isinstance(node, onnx.NodeProto):
        raise DTypeError(f"a node must be an onnx.NodeProto, but got a {type(node).__name__}.")
    domain = domain_of(node.domain)
    newest = onnx.defs.C.schema_version_map().get(domain, (1, 1))[1] if domain else NEWEST_OPSET
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name] for names in (node.input, node.output)
    )
    return helper.make_model(
        helper.make_graph([node], "node", inputs, outputs), opset_imports=[helper.make_opsetid(domain, opset or newest)]
    )
