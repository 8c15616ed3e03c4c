"""From whatever the user gave to a protobuf message, or to an error that says what it was instead."""

import io
import os
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from plait.errors import DTypeError, FormatError, MissingFileError
from plait.formats.onnx.locating import LFS_POINTER, Place
from plait.formats.onnx.skimming import Skimmer
from plait.ir.dtypes import Array
from plait.ir.graph import quoted

#: How deeply subgraphs and calls of functions may lie within one another.
MOST_NESTING = 24

_EXPORT = "Export the model with torch.onnx.export."
_LOOKALIKES: dict[tuple[bytes, ...], str] = {
    (LFS_POINTER,): "is a Git LFS pointer, not the model itself. Run `git lfs pull`.",
    (b"<!doctype", b"<html", b"<head", b"<?xml"): "is an HTML page. Download the raw file, not the page about it.",
    (b"pk\x03\x04",): f"is a zip archive, such as a PyTorch pickle, and not ONNX. {_EXPORT}",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): f"is a PyTorch or other pickle, not ONNX. {_EXPORT}",
    (b"\x1f\x8b",): "is compressed with gzip. Unpack it first.",
    (b"gguf",): "is a GGUF file, not ONNX.",
}


class Parsed(NamedTuple):
    model: onnx.ModelProto
    #: The bytes of large tensors, by the token that stands in their `raw_data`.
    payloads: Mapping[bytes, Array]
    #: None if the model came from memory.
    place: Place | None


def parse(source: Any) -> Parsed:
    if isinstance(source, onnx.ModelProto):
        if not source.HasField("graph"):
            raise FormatError("the ModelProto is empty: it has no graph.")
        return Parsed(source, {}, None)
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(io.BytesIO(source), "the data given", None)
    if not isinstance(source, str | os.PathLike | Place):
        raise DTypeError(f"a model must be a path, bytes or an onnx.ModelProto, but got a {type(source).__name__}.")
    place = source if isinstance(source, Place) else Place(os.fsdecode(source))
    name = quoted(place.given)
    try:
        with place.path.open("rb") as file:
            return _parse(file if file.seekable() else io.BytesIO(file.read()), name, place)
    except (FileNotFoundError, NotADirectoryError):
        raise MissingFileError(f"there is no file {name}.") from None
    except OSError as error:
        raise MissingFileError(f"cannot read {name}: {error.strerror}.") from None


def too_deep() -> FormatError:
    return FormatError(f"the model nests subgraphs or functions more than {MOST_NESTING} deep.")


def _parse(file: BinaryIO, name: str, place: Place | None) -> Parsed:
    head = file.read(256)
    if not head:
        raise FormatError(f"{name} is empty.")
    skimmer, problem = Skimmer(file), "is not an ONNX model."
    try:
        model = onnx.ModelProto.FromString(skimmer.model())
    except (EOFError, ValueError, DecodeError) as error:
        if "depth" in str(error).lower():
            raise too_deep() from None
        cut_off = isinstance(error, EOFError)
    else:
        if model.HasField("graph"):
            return Parsed(model, skimmer.payloads, place)
        cut_off = True
    # Every exporter begins with the field that holds the IR version.
    if head.startswith(b"\x08"):
        problem = "is cut off. Download or copy it again." if cut_off else "is damaged, or is not an ONNX model."
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    problem = next((what for signatures, what in _LOOKALIKES.items() if start.startswith(signatures)), problem)
    raise FormatError(f"{name} {problem}")


def text(given: str | bytes) -> str:
    """A string from a message. Protobuf hands over bytes where one is not valid UTF-8."""
    return given if isinstance(given, str) else given.decode(errors="backslashreplace")
