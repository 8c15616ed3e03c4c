"""The form of one entry: a pickle, followed by its large arrays where they can be mapped, all checksummed."""

import io
import mmap
import pickle
import struct
import zlib
from types import FunctionType
from typing import IO, Any

import numpy as np

from plait.cache.keys import LARGE_ARRAY, array_digest, remember_digest
from plait.ir.buffers import ALIGNMENT, aligned_bytes, padded
from plait.ir.dtypes import Array, DType
from plait.ir.sizes import Atom

# The checksum of all that follows the header, and the length of the pickle.
_HEADER = struct.Struct("<IQ")
_CHUNK = 1 << 18


class DamagedError(Exception):
    """An entry is not what was written."""


def atoms_in(item: object) -> list[Atom]:
    """Oldest first. Normal forms depend on the ages of atoms, so a pickle must make these before all else."""
    atoms: set[Atom] = set()

    class Survey(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if isinstance(part, Atom):
                atoms.add(part)
            is_plain_array = isinstance(part, np.ndarray) and not part.dtype.hasobject
            return True if is_plain_array or isinstance(part, FunctionType) else None

    Survey(io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(item)
    return sorted(atoms, key=lambda atom: atom.age)


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], with_digests: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._with_digests, self._end = with_digests, 0
        self.arrays: dict[int, tuple[int, Array]] = {}

    def persistent_id(self, item: Any) -> Any:
        if type(item) is not np.ndarray or item.nbytes < LARGE_ARRAY or item.dtype.hasobject:
            return None
        if id(item) not in self.arrays:
            self.arrays[id(item)] = self._end, item
            self._end += padded(item.nbytes)
        return (self.arrays[id(item)][0], item.dtype, item.shape, array_digest(item) if self._with_digests else None)


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: Array, data: Array) -> None:
        super().__init__(io.BytesIO(pickled.data))
        self._data = data
        self._arrays: dict[int, Array] = {}

    def persistent_load(self, place: tuple[int, DType, tuple[int, ...], str | None]) -> Array:
        start, dtype, shape, digest = place
        if start not in self._arrays:
            self._arrays[start] = np.ndarray(shape, dtype, self._data.data, start)
            if digest:
                remember_digest(self._arrays[start], digest)
        return self._arrays[start]


def write(file: IO[bytes], item: object, *, mapped: bool) -> None:
    """An entry that will be `mapped` keeps its arrays' digests, so that no one has to touch them for a key."""
    (pickler := _Pickler(pickled := io.BytesIO(), mapped)).dump((atoms_in(item), item))
    file.seek(ALIGNMENT)
    checksum = 0
    for part in (np.frombuffer(pickled.getvalue(), np.uint8), *(array for _, array in pickler.arrays.values())):
        for piece in (np.ascontiguousarray(part).reshape(-1).view(np.uint8).data, bytes(-part.nbytes % ALIGNMENT)):
            checksum = zlib.crc32(piece, checksum)
            file.write(piece)
    file.seek(0)
    file.write(_HEADER.pack(zlib.crc32(struct.pack("<Q", pickled.tell()), checksum), pickled.tell()))


def read(file: io.BufferedReader, size: int, *, mapped: bool) -> Any:
    """With `mapped`, large arrays take no memory until they are used."""
    if size <= ALIGNMENT:
        raise DamagedError
    expected, length = _HEADER.unpack_from(file.read(ALIGNMENT))
    checksum = 0
    if mapped:
        while chunk := file.read(_CHUNK):
            checksum = zlib.crc32(chunk, checksum)
        body = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8, offset=ALIGNMENT)
    else:
        body = aligned_bytes(size - ALIGNMENT)
        for start in range(0, len(body), _CHUNK):
            file.readinto(piece := body[start : start + _CHUNK].data)
            checksum = zlib.crc32(piece, checksum)
    if zlib.crc32(struct.pack("<Q", length), checksum) != expected:
        raise DamagedError
    return _Unpickler(body[:length], body[padded(length) :]).load()[1]
