"""What the formats of weights have in common."""

import json
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from plait.errors import FormatError
from plait.formats.input_files import InputFile
from plait.ir import dtypes
from plait.ir.dtypes import Array, DType

#: The entry that holds a file's metadata.
RESERVED = "__metadata__"


class Weights(NamedTuple):
    arrays: dict[str, Array]
    metadata: dict[str, str]


@dataclass(frozen=True)
class LazyArray:
    """A tensor that is still in its file, and that `np.asarray` reads. Transposing it or slicing rows reads nothing."""

    file: InputFile
    offset: int
    dtype: DType
    shape: tuple[int, ...]
    #: Whether the file holds the transpose.
    is_transposed: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def T(self) -> Self:
        return replace(self, shape=self.shape[::-1], is_transposed=not self.is_transposed)

    def __getitem__(self, rows: slice) -> Self:
        start, stop, step = rows.indices(self.shape[0])
        assert step == 1 and not self.is_transposed, "the rows must lie together in the file"
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, offset=self.offset + start * row_bytes, shape=(max(stop - start, 0), *self.shape[1:]))

    def __array__(self, *_: Any, **__: Any) -> Array:
        if self.is_transposed:
            return np.asarray(self.T).T
        return settled(self.file.read(self.offset, self.nbytes).view(self.dtype).reshape(self.shape))


#: Named arrays, of which some may not have been read yet.
LazyArrays: TypeAlias = dict[str, Array | LazyArray]


class LazyWeights(NamedTuple):
    arrays: LazyArrays
    metadata: dict[str, str]


def json_object(text: bytes, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise FormatError(f"{what} is not a JSON object.")
    return parsed


def as_metadata(given: Any) -> dict[str, str]:
    if not isinstance(given, dict | None):
        raise FormatError("its metadata is not a JSON object.")
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in (given or {}).items()}


def settled(array: Array) -> Array:
    """Read-only, and as generated code expects it: aligned, with booleans that are 0 or 1."""
    if array.dtype == dtypes.bool_:
        array = (array.reshape(-1).view(dtypes.uint8) != 0).reshape(array.shape)
    array = array if array.flags.aligned else array.copy()
    array.flags.writeable = False
    return array
