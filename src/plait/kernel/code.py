"""Linked machine code, and how it is mapped into a process. This needs neither LLVM nor the system's linker."""

import ctypes
import mmap
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from plait.errors import OutOfMemoryError, UnsupportedError

#: The largest page of any system. Writable data starts at a multiple of it.
PAGE = 64 << 10
_ADDRESS_BYTES = 8

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
libc.mmap.restype = ctypes.c_void_p
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.mprotect.argtypes = libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
libc.free.argtypes, libc.free.restype = [ctypes.c_void_p], None


class Code(NamedTuple):
    """A block that runs at any address which is a multiple of a page."""

    #: It starts with one empty word for the address of each import.
    text: bytes
    imports: Sequence[str]
    #: By name, the offset of each function.
    exports: Mapping[str, int]
    #: So many writable zeros follow the text, from the next multiple of `PAGE`.
    zeros: int


def data_start(text_bytes: int) -> int:
    return text_bytes + -text_bytes % PAGE


class Mapped:
    """Code in memory. Whatever holds one of its addresses must hold this too.

    An import that is not among those given is looked for in the process.
    """

    def __init__(self, code: Code, imports: Mapping[str, int]) -> None:
        addresses = [imports[name] if name in imports else _in_process(name) for name in code.imports]
        table = b"".join(address.to_bytes(_ADDRESS_BYTES, "little") for address in addresses)
        size = data_start(len(code.text)) + code.zeros
        start = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        if start == ctypes.c_void_p(-1).value:
            raise OutOfMemoryError(f"the system does not give {size:,} bytes for machine code.")
        # At exit the code stays where it is, since other threads may still be running it.
        weakref.finalize(self, libc.munmap, start, size).atexit = False
        ctypes.memmove(start, table + code.text[len(table) :], len(code.text))
        # On Arm, this also brings the instruction cache up to date.
        if libc.mprotect(start, len(code.text), mmap.PROT_READ | mmap.PROT_EXEC):
            raise UnsupportedError("the system does not let this process make memory executable, which plait needs.")
        self.addresses: dict[str, int] = {name: start + offset for name, offset in code.exports.items()}


def _in_process(name: str) -> int:
    try:
        return ctypes.cast(libc[name], ctypes.c_void_p).value or 0
    except AttributeError:
        raise UnsupportedError(f"the code calls the function {name!r}, which this process does not have.") from None
