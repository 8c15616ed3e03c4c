"""From a module to machine code, and from machine code to something that Python can call."""

import logging
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from plait.diagnostics import ASSEMBLY, LLVM_IR
from plait.kernel.function import Module
from plait.kernel.target import Target, host

_log = logging.getLogger("plait.llvm")
# A child forked while another thread is inside LLVM would wait for ever on LLVM's own lock.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The name of a processor implies features that a virtual machine may have switched off.
    absent = llvm.get_host_cpu_features().keys() - target.features if target == host() else set()
    features = ",".join([*(f"-{name}" for name in sorted(absent)), *(f"+{name}" for name in sorted(target.features))])
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, features, opt=2, reloc="pic", codemodel="small"
    )


@contextmanager
def _optimised(module: Module) -> Iterator[tuple[Any, Any]]:
    with lock, llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
        machine = _machine(module.target)
        parsed.data_layout = str(machine.target_data)
        # Broken code would otherwise compile in silence.
        parsed.verify()
        with (
            llvm.create_pipeline_tuning_options(speed_level=1) as options,
            llvm.create_pass_builder(machine, options) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(parsed, builder)
        yield machine, parsed


def machine_code(module: Module) -> bytes:
    """The module as an object file."""
    _log.log(LLVM_IR, "LLVM IR:\n%s", module)
    if _log.isEnabledFor(ASSEMBLY):
        _log.log(ASSEMBLY, "assembly:\n%s", assembly(module))
    with _optimised(module) as (machine, parsed):
        return bytes(machine.emit_object(parsed))


def assembly(module: Module) -> str:
    with _optimised(module) as (machine, parsed):
        return str(machine.emit_assembly(parsed))


def ptx(module: Module) -> str:
    """A module for a GPU, as the text that NVIDIA's driver compiles."""
    _log.log(LLVM_IR, "LLVM IR:\n%s", module)
    _log.log(ASSEMBLY, "PTX:\n%s", text := assembly(module))
    return text


class Library:
    """Linked machine code. Whatever holds one of its addresses must hold the library too."""

    def __init__(self, code: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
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
