"""Which reader takes a file. A new format is a folder with a module that is a `Reader`, and a line in `FORMATS`."""

from collections.abc import Callable, Collection
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from plait.formats.locating import Place
from plait.formats.source.graph import SourceModel


class Reader(Protocol):
    def read(self, source: Any, inner: Collection[str]) -> SourceModel:
        """The model at a `Place`, or in memory, with what it declares of the `inner` tensors."""


class Format(NamedTuple):
    #: The name of its module, which is imported only for such a file.
    reader: str
    recognises: Callable[[Path], bool]


#: The first that recognises a file reads it. ONNX has no magic number, so it is last, and says what else a file is.
FORMATS = [Format("plait.formats.onnx.reading", lambda path: True)]


def reader_for(source: Any) -> Reader:
    """What is not in a file can only be ONNX."""
    found = next(x for x in FORMATS if x.recognises(source.path)) if isinstance(source, Place) else FORMATS[-1]
    reader: Reader = import_module(found.reader)
    return reader
