"""`plait.export`: a model as a C library."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from plait.api.boundary import Boundary
from plait.api.compiled import thread_count
from plait.api.model import Model
from plait.api.streams.stream import Stream
from plait.backends.cpu.image import Options
from plait.backends.cpu.library import library
from plait.backends.cpu.library.interface import Interface
from plait.errors import ArgumentError, UnsupportedError
from plait.formats.files import destination, replacing
from plait.ir.graph import quoted
from plait.kernel.target import STANDARD, Target, host, standard_on_host

_KINDS = (".o", ".a", ".so")


def export(
    model: Model | Stream,
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    name: str | None = None,
    threads: int = 1,
    embed_weights: bool = True,
    winograd: bool = True,
) -> list[Path]:
    """Writes an object file (".o"), a static library (".a") or a shared one (".so"), and a header beside it.

    Every C name starts with `name`, by default the file's without "lib". `target` is by default the best that
    this machine runs. `threads` is the most that a context may use. Returns the paths of all that was written.
    """
    is_stream, model = isinstance(model, Stream), model.model if isinstance(model, Stream) else model
    if not isinstance(model, Model):
        raise ArgumentError(
            f"only a Model or a Stream is exported, but got {model!r}. For a function, use plait.trace."
        )
    variant = model._variants.for_all_inputs() if not isinstance(model._variants, Boundary) else None
    if variant is None:
        raise UnsupportedError(f"a C library takes and gives only plain tensors, but got {model}.")
    options = Options(_target(target), thread_count(threads), bool(winograd), _carried(model) if is_stream else ())
    with destination(path, "library") as path:
        if path.suffix not in _KINDS:
            raise ArgumentError(f"a library's path ends in {', '.join(_KINDS)}, but got {quoted(path.name)}.")
        interface = Interface(_name(path, name), list(model.inputs), list(model.outputs))
        command = _linker(path, options)
        constants = {i: weight.value.compute() for i, weight in enumerate(variant.weights, len(model.inputs))}
        made = library(variant.graph, constants, options, interface, embed=embed_weights)
        files = {path: made.object, path.with_name(f"{interface.name}.h"): [made.header.encode()]}
        if made.weights:
            files[path.with_name(f"{interface.name}.weights")] = made.weights
        if command:
            files[path] = [_linked(command, made.object, interface.name)]
        # No file takes its place until all have been written.
        with ExitStack() as stack:
            for place, pieces in files.items():
                stack.enter_context(replacing(place)).writelines(pieces)
    return list(files)


def _carried(model: Model) -> tuple[tuple[int, int], ...]:
    """The states of a stream that keep their size, and so can be updated in place."""
    inputs = {name.replace("stream_", "stream_next_"): (i, type) for i, (name, type) in enumerate(model.inputs.items())}
    return tuple(
        (position, inputs[name][0])
        for position, (name, type) in enumerate(model.outputs.items())
        if name.startswith("stream_next_state_") and inputs[name][1] == type
    )


def _target(name: str | None) -> Target:
    own = standard_on_host() if host().is_linux else {}
    if name is None and own:
        return list(own.values())[-1]
    if name not in STANDARD:
        raise ArgumentError(f"target must be one of {', '.join(STANDARD)}, but got {name!r}.")
    return STANDARD[name]


def _name(path: Path, given: str | None) -> str:
    name = re.sub(r"\W", "_", path.stem.removeprefix("lib"), flags=re.ASCII) if given is None else given
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) or name.lower() == "plait":
        raise ArgumentError(f"a library needs a name that is a C identifier, other than plait, but got {name!r}.")
    return name


def _linker(path: Path, options: Options) -> list[str]:
    """The command that makes the file "out" from the object that is added to it. An object itself needs none."""
    if path.suffix == ".o":
        return []
    family, is_shared = options.target.triple.split("-")[0], path.suffix == ".so"
    is_native = host().is_linux and host().is_x86 == options.target.is_x86
    variable, tool = ("CC", "cc" if is_native else "gcc") if is_shared else ("AR", "ar")
    program = shlex.split(os.environ.get(variable, "")) or [tool if is_native else f"{family}-linux-gnu-{tool}"]
    if not shutil.which(program[0]):
        package = "gcc" if is_native else f"gcc-{family.replace('_', '-')}-linux-gnu"
        raise UnsupportedError(
            f"making a {path.suffix} file needs the program {quoted(program[0])}. Install it (on Debian, the package\n"
            f"  {package}), name another in {variable}, or export a .o file, which needs no tools."
        )
    if not is_shared:
        return [*program, "rcsD", "out"]
    libraries = ["-Wl,--no-as-needed", "-lm", *["-pthread"] * (options.threads > 1)]
    return [*program, "-shared", "-s", "-Wl,-z,defs", "-Xlinker", f"-soname={path.name}", "-o", "out", *libraries]


def _linked(command: Sequence[str], pieces: Sequence[bytes | memoryview], name: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, f"{name}.o").open("wb") as file:
            file.writelines(pieces)
        done = subprocess.run([*command, f"{name}.o"], cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise UnsupportedError(f"{quoted(command[0])} could not link the library:\n{done.stderr.strip()}")
        return Path(folder, "out").read_bytes()
