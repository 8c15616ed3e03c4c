"""Silero as a shared library: its size beyond its weights, and its time against the JIT's native call.

python -m benchmarks.library
"""

import ctypes
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import plait
from benchmarks.cases import RACES, SILERO
from benchmarks.inputs import Inputs
from plait.ir.graph import bare_symbols

# Where its pages happen to lie changes either one's time by a few percent, so both are loaded several times.
LOADS, ROUNDS, CALLS = 7, 30, 100


def pointers(*addresses: int | None) -> Any:
    return (ctypes.c_void_p * len(addresses))(*addresses)


def timer(folder: Path) -> Callable[..., float]:
    source, library = Path(__file__).with_suffix(".c"), folder / "timer.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    function = ctypes.CDLL(str(library)).seconds_a_call
    function.restype = ctypes.c_double
    return function


def race(model: plait.Model, library: Any, clock: Callable[..., float], feeds: Inputs) -> list[float]:
    """The median seconds a call of the library and of the JIT, which take turns on the same tensors."""
    compiled, inputs = model.compile(threads=1), [feeds[name] for name in model.inputs]
    wanted = list(compiled.run(feeds).values())
    outputs = [np.zeros_like(x) for x in wanted]
    sizes = np.array([inputs[i].shape[axis] for i, axis in bare_symbols(model.inputs.values()).values()], np.int64)

    context, tables = ctypes.c_void_p(), [pointers(*(x.ctypes.data for x in side)) for side in (inputs, outputs)]
    assert library.silero_create(ctypes.byref(context), None) == 0
    (dispatcher,) = compiled._dispatchers.values()
    (executable,) = dispatcher.executables.values()
    arrays = (executable._idle[0].words, sizes, *inputs, *outputs)
    calls = [
        (library.silero_run, pointers(context.value, sizes.ctypes.data, *map(ctypes.addressof, tables))),
        (executable._run, pointers(id(arrays), None, None, None)),
    ]
    assert clock(*calls[0], 1) > 0
    for got, want in zip(outputs, wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)
    rounds = [[clock(*call, CALLS) for call in calls] for _ in range(ROUNDS)]
    library.silero_destroy(context)
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def main() -> None:
    model = plait.load(SILERO.path())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        code, _, weights = plait.export(model, folder / "libapart.so", embed_weights=False)
        path, _ = plait.export(model, folder / "libsilero.so")
        whole, apart, alone = (file.stat().st_size for file in (path, weights, code))
        print(f"{whole:,} bytes, of which {whole - apart:,} are not weights; {alone:,} with the weights in a file\n")
        copies = [ctypes.CDLL(shutil.copy(path, f"{path}.{number}")) for number in range(LOADS)]
        clock = timer(folder)
        print("| case | library µs | JIT µs | median ratio | range |\n|---|---:|---:|---:|---:|")
        for name, case in RACES.items():
            if case.source is SILERO:
                feeds = case.make_inputs(*case.arguments)
                own, jit = 1e6 * np.array([race(model, library, clock, feeds) for library in copies]).T
                least, middle, most = np.quantile(own / jit, [0, 0.5, 1])
                times = f"{np.median(own):.1f} | {np.median(jit):.1f}"
                print(f"| {name} | {times} | {middle:.2f} | {least:.2f} to {most:.2f} |")


if __name__ == "__main__":
    main()
