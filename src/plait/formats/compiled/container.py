"""The bytes of a compiled file: a header, blobs, and a manifest in JSON that says what each blob is."""

import hashlib
import json
import mmap
import os
import struct
import zlib
from collections.abc import Sequence
from io import BufferedReader
from typing import Any, BinaryIO

import numpy as np

from plait.errors import FormatError, UnsupportedError
from plait.ir.buffers import ALIGNMENT, aligned_bytes, padded
from plait.ir.dtypes import Array

MAGIC, VERSION = b"\x89PLAIT\r\n", 1
# The magic number, the version, and the manifest's CRC-32, start and length. The manifest ends the file.
_HEADER = struct.Struct("<8sIIQQ")
# A piece this small is still in the processor's cache when its checksum is taken.
_CHUNK = 1 << 18


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._blobs: list[tuple[int, int, int]] = []
        self._numbers: dict[bytes, int] = {}
        file.write(bytes(ALIGNMENT))

    def add(self, content: Array | bytes) -> int:
        """The number of a blob with these bytes. Equal ones are written once."""
        data = content if isinstance(content, bytes) else content.reshape(-1).view(np.uint8).data
        if (digest := hashlib.sha256(data).digest()) not in self._numbers:
            self._numbers[digest] = len(self._blobs)
            self._blobs.append((self._file.tell(), len(data), zlib.crc32(data)))
            self._file.writelines([data, bytes(-len(data) % ALIGNMENT)])
        return self._numbers[digest]

    def finish(self, manifest: dict[str, Any]) -> None:
        start, text = self._file.tell(), json.dumps({**manifest, "blobs": self._blobs}, separators=(",", ":")).encode()
        self._file.write(text)
        self._file.seek(0)
        self._file.write(_HEADER.pack(MAGIC, VERSION, zlib.crc32(text), start, len(text)))


class Reader:
    """Nothing that it returns has failed its checksum. `name` is the file's, ready for a message."""

    def __init__(self, file: BufferedReader, name: str) -> None:
        self._file, self._name = file, name
        head, size = file.read(_HEADER.size), os.fstat(file.fileno()).st_size
        if not MAGIC.startswith(head[: len(MAGIC)]):
            raise _not_compiled(file, name)
        if len(head) < _HEADER.size:
            raise FormatError(f"{name} is cut off: it has only {size} bytes.")
        _, version, checksum, start, length = _HEADER.unpack(head)
        if version != VERSION:
            raise UnsupportedError(
                f"{name} has version {version} of the format, but this plait reads version {VERSION}. Upgrade plait."
            )
        if size != start + length:
            fault = "cut off" if size < start + length else "damaged"
            raise FormatError(f"{name} is {fault}: it has {size:,} bytes, but should have {start + length:,}.")
        file.seek(start)
        self._require(zlib.crc32(text := file.read(length)) == checksum)
        self.manifest: dict[str, Any] = json.loads(text)

    def blobs(self, numbers: Sequence[int], *, mapped: bool = False) -> dict[int, Array]:
        """They lie in the order given, so that fetching ahead runs on into the next. `mapped` ones stay in the file."""
        places = {number: self.manifest["blobs"][number] for number in numbers}
        if mapped:
            memory = np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        else:
            memory = aligned_bytes(sum(padded(size) for _, size, _ in places.values()))
        found, end = {}, 0
        for number, (start, size, expected) in places.items():
            blob = memory[start if mapped else end :][: padded(size)]
            self._file.seek(start)
            checksum = 0
            for at in range(0, len(blob), _CHUNK):
                if not mapped:
                    self._file.readinto(blob[at : at + _CHUNK].data)
                checksum = zlib.crc32(blob[at : min(at + _CHUNK, size)].data, checksum)
            self._require(checksum == expected)
            found[number], end = blob[:size], end + len(blob)
        return found

    def _require(self, is_intact: bool) -> None:
        if not is_intact:
            raise FormatError(f"{self._name} is damaged: its checksum is wrong. Copy or compile it again.")


def _not_compiled(file: BinaryIO, name: str) -> FormatError:
    from plait.formats.file_types import mistaken_for

    other = "is not a compiled file. If it is a model, open it with plait.load, or give it to `plait compile`."
    return FormatError(f"{name} {mistaken_for(file, 'a compiled file') or other}")
