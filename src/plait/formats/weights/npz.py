"""NumPy's npz format: a zip archive of arrays. It has no name for bfloat16, which it holds as two raw bytes."""

import json
import os
import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any, BinaryIO

import numpy as np

from plait.errors import FormatError
from plait.formats.weights.contents import RESERVED, LazyArrays, LazyWeights, Weights, as_metadata, json_object, settled
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import quoted

# An archive may unpack to this many bytes, plus this many times its size. Deflate packs zeros 1,000 to 1,
# so the ratio alone would refuse honest masks and fresh states.
FREE_BYTES, GROWTH_FACTOR = 1 << 30, 100
# How many packed bytes are unpacked at a time, by the method. Each gives 100 MB at worst: bzip2 can pack
# a million to one.
_PACKED_BYTES_A_READ = {zipfile.ZIP_STORED: None, zipfile.ZIP_DEFLATED: 1 << 16}
_FEWEST_BYTES_A_READ = 64


class TooLargeError(FormatError):
    """An archive would unpack to more than the limit."""


class _ShortReads:
    """zipfile cuts an entry to its stated size only after unpacking all that it has read, so it is given little."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.most_bytes: int | None = None

    def read(self, count: int = -1) -> bytes:
        return self._stream.read(count if self.most_bytes is None else min(count, self.most_bytes))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def entries(stream: BinaryIO) -> Iterator[tuple[str, IO[bytes]]]:
    """The name and the contents of each in turn. None is unpacked if together they are too large."""
    packed = stream.seek(0, os.SEEK_END)
    with zipfile.ZipFile(source := _ShortReads(stream)) as archive:
        unpacked = sum(entry.file_size for entry in archive.infolist())
        if unpacked > FREE_BYTES + GROWTH_FACTOR * packed:
            raise TooLargeError(
                f"its {packed:,} bytes would unpack to {unpacked:,}, and the limit is {FREE_BYTES / 2**30:g} GiB plus "
                f"{GROWTH_FACTOR} times its size.\n  If the file is sound, save it without compression, by numpy.savez."
            )
        for entry in archive.infolist():
            with archive.open(entry) as contents:
                source.most_bytes = _PACKED_BYTES_A_READ.get(entry.compress_type, _FEWEST_BYTES_A_READ)
                yield entry.filename, contents
                source.most_bytes = None


def array_name(entry: str) -> str:
    return re.sub(r"(?i)\.npy\Z", "", entry)


def read(stream: BinaryIO) -> LazyWeights:
    arrays: LazyArrays = {}
    metadata, place = None, "it"
    try:
        for name, contents in entries(stream):
            place = f"its entry {quoted(name)}"
            if name == RESERVED:
                metadata = json_object(contents.read(), "its text")
            else:
                arrays[array_name(name)] = _typed(np.lib.format.read_array(contents, allow_pickle=False))
            place = "it"
    except TooLargeError:
        raise
    except Exception as error:  # Each decompressor has kinds of its own, and NumPy parses a header as Python.
        raise FormatError(f"{place} is damaged, or holds more than numbers: {str(error).rstrip('.')}.") from None
    return LazyWeights(arrays, as_metadata(metadata))


def _typed(array: Array) -> Array:
    if array.dtype == np.dtype("V2"):
        return settled(array.view(dtypes.bfloat16()))
    return settled(array.astype(dtypes.as_dtype(array.dtype), copy=False))


def write(file: BinaryIO, weights: Weights) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in weights.arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                plain = array.view("V2") if dtypes.is_bfloat16(array.dtype) else array
                np.lib.format.write_array(member, plain, allow_pickle=False)
        if weights.metadata:
            archive.writestr(RESERVED, json.dumps(weights.metadata))
