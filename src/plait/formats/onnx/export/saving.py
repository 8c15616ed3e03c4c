"""Writes a model to the path that the user gave, and large weights to one file beside it."""

import os
from contextlib import ExitStack
from typing import BinaryIO

import numpy as np
import onnx

from plait.formats.files import destination, flush, replacing
from plait.formats.onnx.export.messages import Message

#: Protobuf reads no larger message. Past it, the weights go into a file of their own.
MOST_INLINE_BYTES = (1 << 31) - 1
# Smaller tensors stay in the model, where shape inference can see them.
_LEAST_EXTERNAL_BYTES = 1024
# A generous bound on the tags and lengths that a tensor's data adds to the message.
_FRAMING = 32
# Each tensor starts on a page, so that a runtime can map it.
_ALIGNMENT = 4096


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
