"""Writes a model to the path that the user gave, and large weights to one file beside it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx

from plait.errors import ArgumentError, DTypeError, MissingFileError
from plait.formats.onnx.export.messages import Message
from plait.ir.graph import quoted

#: Protobuf reads no larger message. Past it, the weights go into a file of their own.
MOST_INLINE_BYTES = (1 << 31) - 1
# Smaller tensors stay in the model, where shape inference can see them.
_LEAST_EXTERNAL_BYTES = 1024
# A generous bound on the tags and lengths that a tensor's data adds to the message.
_FRAMING = 32
# Each tensor starts on a page, so that a runtime can map it.
_ALIGNMENT = 4096


def save(message: Message, destination: str | os.PathLike[str]) -> None:
    """No file is replaced until all are written in full."""
    if not isinstance(destination, str | os.PathLike):
        raise DTypeError(f"a model is saved to a path, but got a {type(destination).__name__}.")
    path = Path(os.fsdecode(destination))
    if not os.path.isdir(path.parent):
        raise MissingFileError(f"there is no folder {quoted(str(path.parent))} to save the model in.")
    model = message.model
    too_large = model.ByteSize() + sum(x.nbytes + _FRAMING for _, x in message.stored) > MOST_INLINE_BYTES
    try:
        # The stack unwinds in reverse, so the data is in place before the model that names it.
        with ExitStack() as files:
            file = files.enter_context(_replacing(path))
            if too_large:
                beside = path.with_name(f"{path.name}.data")
                _store_outside(message, files.enter_context(_replacing(beside)), beside.name)
            for tensor, array in message.stored:
                if not tensor.external_data:
                    tensor.raw_data = array.tobytes()
            file.write(model.SerializeToString())
            _flush(file)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ArgumentError(f"cannot write {quoted(str(path))}: {reason}.") from None


def _store_outside(message: Message, file: BinaryIO, location: str) -> None:
    for tensor, array in message.stored:
        if array.nbytes >= _LEAST_EXTERNAL_BYTES:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": location, "offset": file.tell(), "length": array.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.ascontiguousarray(array).view(np.uint8).data)
    _flush(file)


def _flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`. A link is replaced, not followed, and a mapping stays good."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError(f"{quoted(path.name)} is not a plain file")
    partial = path.with_name(f".plait-{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
