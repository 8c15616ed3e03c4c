"""One tensor in a .pb file, as in ONNX's test data."""

from pathlib import Path

import onnx

from plait.formats.onnx.locating import Place
from plait.formats.onnx.parsing import Parsed, text
from plait.formats.onnx.tensors import TensorReader
from plait.ir.dtypes import Array


def read_tensor(path: Path) -> tuple[str, Array]:
    """Its name, which may be empty, and its elements."""
    proto = onnx.TensorProto.FromString(path.read_bytes())
    return text(proto.name), TensorReader(Parsed(onnx.ModelProto(), {}, Place(str(path.absolute())))).dense(proto, "it")
