"""LLVM's own linker, for the object formats that plait cannot link."""

import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from plait.ir.locks import llvm_lock

# Code that is no longer needed, and waits to be unloaded.
_dropped: deque[Any] = deque()


class Library:
    """Linked machine code. Whatever holds one of its addresses must hold the library too."""

    def __init__(self, objects: Sequence[bytes], exports: Sequence[str], imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for part in objects:
            builder.add_object_img(part)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        _unload()
        with llvm_lock:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            # The linker frees nothing until it is closed, so each library has its own.
            # JITLink lays it out as one block. The older linker maps each section wherever there is room, and
            # aborts the process if that puts two of them over 2 GB apart.
            linker = llvm.create_lljit_compiler(use_jit_link=True)
            tracker = builder.link(linker, "plait")
        self.addresses: dict[str, int] = {name: tracker[name] for name in exports}
        # At exit the code stays where it is, since other threads may still be running it.
        weakref.finalize(self, _unload, tracker, linker).atexit = False


def _unload(*handles: Any) -> None:
    """The collector may call this on a thread for which the lock's holder is waiting, so it must not wait itself."""
    _dropped.extend(handles)
    if llvm_lock.acquire(blocking=False):
        try:
            while _dropped:
                _dropped.popleft().close()
        finally:
            llvm_lock.release()
