"""Tensors in files of their own: one in a .pb file, as in ONNX's test data, or a model's external data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import onnx

from plait.formats.locating import Place
from plait.formats.onnx.parsing import Parsed, parsing, text
from plait.formats.onnx.tensors import TensorReader
from plait.ir.dtypes import Array


def read_tensor(stream: BinaryIO, place: Place) -> tuple[str, Array]:
    """Its name, which may be empty, and its elements."""
    proto = onnx.TensorProto.FromString(stream.read())
    return text(proto.name), TensorReader(Parsed(onnx.ModelProto(), {}, place)).dense(proto, "it")


def external_data_of(model: str) -> list[Path]:
    """The data files that a model's file names. No weight is read."""
    with parsing(place := Place(model, mmap=True)) as parsed:
        tensors = (tensor for tensor in _tensors_in(parsed.model) if tensor.data_location == onnx.TensorProto.EXTERNAL)
        locations = {text(entry.value) for x in tensors for entry in x.external_data if entry.key == "location"}
    return [place.find(location) for location in locations]


def _tensors_in(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    messages: list[Any] = [model]
    while messages:
        if isinstance(message := messages.pop(), onnx.TensorProto):
            yield message
            continue
        for field, value in message.ListFields():
            if field.message_type:
                messages += [value] if hasattr(value, "ListFields") else value
