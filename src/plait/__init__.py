"""plait: a tensor compiler in pure Python."""

from plait.api.loading import load
from plait.api.model import Model
from plait.errors import (
    ArgumentError,
    DTypeError,
    Error,
    FormatError,
    MissingFileError,
    OutOfMemoryError,
    OutOfRangeError,
    ShapeError,
    TracingError,
    UnsupportedError,
)
