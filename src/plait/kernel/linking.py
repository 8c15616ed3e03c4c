"""From object files to something that Python can call: by plait's own linker for ELF, and by LLVM's for Mach-O."""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeAlias

from plait.kernel.code import Code, Mapped

#: What can be stored, and loaded later. Object files stay as they are if only LLVM can link them.
Linked: TypeAlias = Code | tuple[Sequence[bytes], Sequence[str]]


class Library(Protocol):
    """Whatever holds one of its addresses must hold the library too."""

    addresses: dict[str, int]


def linked(objects: Sequence[bytes], exports: Sequence[str]) -> Linked:
    if not objects[0].startswith(b"\x7fELF"):
        return objects, exports
    from plait.kernel import elf

    return elf.link(objects, exports)


def loaded(code: Linked, imports: Mapping[str, int]) -> Library:
    if isinstance(code, Code):
        return Mapped(code, imports)
    from plait.kernel import jitlink

    return jitlink.Library(*code, imports)


def library(code: bytes, exports: Sequence[str]) -> Library:
    """For one object file that needs only what the process has."""
    return loaded(linked([code], exports), {})
