"""From a module to machine code, and from machine code to something that Python can call."""

import ctypes
import logging
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from plait.diagnostics import ASSEMBLY, LLVM_IR
from plait.kernel.function import Module
from plait.kernel.target import Target, host

_log = logging.getLogger("plait.llvm")
# About a tenth of a second of LLVM's time. Each thread also takes memory, so there are few.
_LEAST_TEXT_A_THREAD, _MOST_THREADS = 100_000, 8
# A child forked while another thread is inside LLVM would wait for ever on LLVM's own lock.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@cache
def _machine(target: Target, number: int = 0) -> Any:
    """Threads that make code at once each need a machine of their own, by `number`."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The name of a processor implies features that a virtual machine may have switched off.
    absent = llvm.get_host_cpu_features().keys() - target.features if target == host() else set()
    features = ",".join([*(f"-{name}" for name in sorted(absent)), *(f"+{name}" for name in sorted(target.features))])
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, features, opt=2, reloc="pic", codemodel="small"
    )


class _Passes(llvm.ModulePassManager):  # type: ignore[misc]
    def _dispose(self) -> None:
        """llvmlite's own class inherits an empty method, and so keeps the passes and their tables for ever."""
        llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(self)


@contextmanager
def _optimised(text: str, machine: Any) -> Iterator[Any]:
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as parsed:
        parsed.data_layout = str(machine.target_data)
        # Broken code would otherwise compile in silence.
        parsed.verify()
        with (
            llvm.create_pipeline_tuning_options(speed_level=1) as options,
            llvm.create_pass_builder(machine, options) as builder,
            _Passes() as passes,
        ):
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(parsed, builder)
        yield parsed


def _object(text: str, machine: Any) -> bytes:
    """LLVM lets threads work in separate contexts, but llvmlite locks each call. The long one goes round that."""
    library = llvm.ffi.lib
    emit = getattr(library.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)
    with _optimised(text, machine) as parsed, llvm.ffi.OutputString() as error:
        if emit is None:
            return bytes(machine.emit_object(parsed))
        if not (buffer := emit(machine, parsed, 1, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


def object_files(module: Module, threads: int) -> list[bytes]:
    """The module as objects that link together. A large one is shared among threads, and must have no state."""
    _log.log(LLVM_IR, "LLVM IR:\n%s", module)
    if _log.isEnabledFor(ASSEMBLY):
        _log.log(ASSEMBLY, "assembly:\n%s", assembly(module))
    count = min(threads, module.size // _LEAST_TEXT_A_THREAD, _MOST_THREADS)
    with lock:
        if count > 1:
            # No pool can be had once the main thread has ended, or when the system gives no more threads.
            with suppress(RuntimeError):
                from concurrent.futures import ThreadPoolExecutor  # A start from the cache does without it.

                machines = [_machine(module.target, i) for i in range(count)]
                with ThreadPoolExecutor(count) as pool:
                    return list(pool.map(_object, module.split(count), machines))
        return [_object(str(module), _machine(module.target))]


def machine_code(module: Module) -> bytes:
    """The module as one object file."""
    (code,) = object_files(module, 1)
    return code


def assembly(module: Module) -> str:
    with lock, _optimised(str(module), machine := _machine(module.target)) as parsed:
        return str(machine.emit_assembly(parsed))


def ptx(module: Module) -> str:
    """A module for a GPU, as the text that NVIDIA's driver compiles."""
    _log.log(LLVM_IR, "LLVM IR:\n%s", module)
    _log.log(ASSEMBLY, "PTX:\n%s", text := assembly(module))
    return text


class Library:
    """Linked machine code. Whatever holds one of its addresses must hold the library too."""

    def __init__(self, code: bytes | Sequence[bytes], exports: Sequence[str], imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for part in [code] if isinstance(code, bytes) else code:
            builder.add_object_img(part)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        with lock:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            # The linker frees nothing until it is closed, so each library has its own.
            linker = llvm.create_lljit_compiler()
            tracker = builder.link(linker, "plait")
        self.addresses: dict[str, int] = {name: tracker[name] for name in exports}
        # At exit the code stays where it is, since other threads may still be running it.
        weakref.finalize(self, _unload, tracker, linker).atexit = False


def _unload(tracker: Any, linker: Any) -> None:
    with lock:
        tracker.close()
        linker.close()
