"""Reading a file that another program may overwrite, now or later.

What is read is copied into the process's own memory, and all of it comes from one version of the file.
A mapping gives neither promise, so it is made only on request.
"""

import io
import mmap
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from plait.errors import FormatError, OutOfMemoryError
from plait.ir.buffers import aligned_bytes
from plait.ir.dtypes import Array
from plait.ir.graph import quoted


class _Version(NamedTuple):
    """Without the time of the inode's last change, which a harmless rename or deletion also sets."""

    inode: int
    size: int
    modified: int


def _version(status: os.stat_result) -> _Version | None:
    """None for a pipe or a device, which changes by being read."""
    return _Version(status.st_ino, status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


class InputFile:
    """One version of a file: the one that was there when it was first opened. `name` is for errors."""

    def __init__(self, path: Path, name: str, *, mmap: bool = False) -> None:
        self.path, self.name, self._maps = path, name, mmap
        self._stream: BinaryIO | None = None
        self._version: _Version | None = None

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """A seekable stream. Nested uses share it, and so do not mind if another file is renamed over this one."""
        if self._stream is not None:
            yield self._stream
            return
        with self.path.open("rb") as file:
            self._version = self._version or _version(os.fstat(file.fileno()))
            self._stream = file if file.seekable() else io.BytesIO(file.read())
            try:
                yield self._stream
            finally:
                self._stream = None
                # This takes the place of any complaint about what was read, since it is the cause.
                if _version(os.fstat(file.fileno())) != self._version:
                    raise self._changed() from None

    def require_current(self) -> None:
        """Files that belong together must not even have been replaced, or they may come from different saves."""
        if not self.path.exists() or _version(self.path.stat()) != self._version:
            raise self._changed()

    @cached_property
    def size(self) -> int:
        with self.opened() as stream:
            return stream.seek(0, os.SEEK_END)

    @cached_property
    def mapping(self) -> Array | None:
        """All of its bytes where they lie, if that was asked for and it is a plain file that has some."""
        if not self._maps:
            return None
        with self.opened() as stream:
            if self._version is None or not self._version.size:
                return None
            return np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def read(self, offset: int, length: int) -> Array:
        """Read-only bytes, which must lie within `size`."""
        if self.mapping is not None:
            return self.mapping[offset : offset + length]
        with self.opened() as stream:
            stream.seek(offset)
            try:
                return read_owned(stream, length)
            except EOFError:
                raise self._changed() from None

    def _changed(self) -> FormatError:
        return FormatError(f"{quoted(self.name)} changed while it was being read. Try again once it has been written.")


def read_owned(stream: BinaryIO, length: int) -> Array:
    """The next bytes, in read-only memory of their own that starts on a cache line. Raises EOFError if too few."""
    try:
        contents = aligned_bytes(length)
    except MemoryError:
        raise OutOfMemoryError(f"there is no memory for a tensor of {length:,} bytes. Load with mmap=True.") from None
    if stream.readinto(contents) != length:  # type: ignore[attr-defined]
        raise EOFError
    # A Tensor shares an array only if whatever owns the memory is read-only too.
    contents.flags.writeable = contents.base.flags.writeable = False  # type: ignore[union-attr]
    return contents
