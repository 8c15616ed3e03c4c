"""Puts bytes into an object file. Passing weights through LLVM as text would take minutes."""

import struct
from collections.abc import Sequence
from typing import TypeAlias

#: A file as the pieces that are written one after another, so that weights are not copied to join them.
Pieces: TypeAlias = Sequence[bytes | memoryview]
_SECTION_TABLE, _SECTION_COUNTS, _ENTRY_BYTES, _ENTRY_EXTENT = 0x28, 0x3C, 64, 24
_ALIGNMENT = 64


def with_section(code: bytes, name: str, content: memoryview) -> Pieces:
    """A little-endian ELF64 object in which a section, with no relocations, holds `content`."""
    (table,) = struct.unpack_from("<Q", code, _SECTION_TABLE)
    count, of_names = struct.unpack_from("<HH", code, _SECTION_COUNTS)
    (names,) = struct.unpack_from("<Q", code, table + of_names * _ENTRY_BYTES + _ENTRY_EXTENT)
    (entry,) = (
        entry
        for entry in range(table, table + count * _ENTRY_BYTES, _ENTRY_BYTES)
        if code.startswith(name.encode() + b"\0", names + struct.unpack_from("<I", code, entry)[0])
    )
    head = bytearray(code + bytes(-len(code) % _ALIGNMENT))
    struct.pack_into("<QQ", head, entry + _ENTRY_EXTENT, len(head), content.nbytes)
    return [bytes(head), content]
