"""The whole compiler for CPUs, from a graph to an image."""

import logging
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from plait import passes
from plait.backends.cpu import frame, kernels
from plait.backends.cpu.driver import Driver
from plait.backends.cpu.fusion.joining import join_kernels
from plait.backends.cpu.image import Image, Options
from plait.backends.cpu.kernels.blocking import reads_in_place
from plait.backends.cpu.layout import layout_rules
from plait.backends.cpu.repacking import repacked
from plait.cache.entries import aligned_bytes, padded
from plait.diagnostics import timed_pass
from plait.ir import sizes
from plait.ir.dtypes import Array
from plait.ir.garbage import collecting_rarely
from plait.ir.graph import Graph
from plait.ir.verifier import verify
from plait.kernel import amx, jit
from plait.kernel.function import Module
from plait.kernel.target import Target
from plait.lowering.fusion import Device, fuse
from plait.lowering.hoisting import hoisted
from plait.lowering.planning import Plan
from plait.lowering.updating import in_place
from plait.passes.integers import keep_integers

_log = logging.getLogger("plait.compile")
# A frozen input this large that needs no change, such as an embedding table, is used where it lies.
_LARGE_CONSTANT = 4 << 10
_SECONDS_BEFORE_PROGRESS = 1.0


def lower(
    graph: Graph,
    constants: Mapping[int, Array],
    target: Target,
    *,
    threads: int = 1,
    winograd: bool = True,
    repacks: bool = False,
    precision: str = "float32",
) -> Graph:
    """The fused graph from which code is made. The inputs at the positions in `constants` are frozen."""
    with timed_pass("simplifying"):
        graph, constants = keep_integers(graph, constants)
        simple = passes.simplify(graph, constants, layout_rules(target, use_winograd=winograd, precision=precision))
    with timed_pass("fusing"):
        fused = fuse(hoisted(simple), Device(target.lanes, reads_in_place))
        return join_kernels(repacked(fused) if repacks else fused, target.level2, threads)


def plan_of(graph: Graph, constants: Mapping[int, Array], options: Options, *, checked: bool = False) -> Plan:
    """With `checked`, graphs are verified and no two values share memory."""
    lowered = lower(
        graph,
        constants,
        options.target,
        threads=options.threads,
        winograd=options.winograd,
        repacks=options.repacks,
        precision=options.precision,
    )
    if options.updates:
        lowered = in_place(lowered, options.updates)
    if checked:
        verify(graph)
        verify(lowered)
    with timed_pass("planning"):
        return Plan(lowered, frame.RESERVED, lambda n: kernels.scratch_bytes(n, options.threads), share=not checked)


@collecting_rarely()
def build(
    graph: Graph, constants: Mapping[int, Array], options: Options, *, checked: bool = False, timed: bool = False
) -> Image:
    started = time.perf_counter()
    with _progress() as stage:
        stage[0] = "simplifying the graph"
        lowered = (plan := plan_of(graph, constants, options, checked=checked)).graph
        stage[0] = "writing kernels"
        module = Module(options.target)
        with timed_pass("writing kernels and making machine code"), jit.compiling(module, options.threads) as code:
            modes = {"separate": checked, "timed": timed, "updates_in_place": bool(options.updates)}
            driver = Driver(module, plan, options.threads, heeds_signals=True, **modes)
            driver.write_run_arrays()
            stage[0] = f"making machine code for {driver.kernel_count} kernels"
    sizes.forget()
    _log.info("compiled %d kernels in %.2f s", driver.kernel_count, time.perf_counter() - started)

    usable = {
        _bytes_of(x): i
        for i, x in constants.items()
        if x.nbytes >= _LARGE_CONSTANT and x.flags.c_contiguous and x.flags.aligned
    }
    borrowed = {
        word: usable[_bytes_of(x)]
        for word, x in plan.constants.items()
        if x.flags.c_contiguous and _bytes_of(x) in usable
    }
    storage, stored = gathered({word: array for word, array in plan.constants.items() if word not in borrowed})
    outputs = list(zip(plan.outputs, lowered.output_types, strict=True))
    return Image(
        code, plan.words, plan.given, plan.symbols, outputs, plan.provided, storage, stored, borrowed,
        driver.blocks, driver.failures, driver.python_steps, driver.timers or {}, lowered if timed else None,
        amx.are_used_in(module),
    )  # fmt: skip


def _bytes_of(array: Array) -> tuple[int, int]:
    return array.ctypes.data, array.nbytes


def gathered(constants: Mapping[int, Array]) -> tuple[Array, dict[int, tuple[int, int]]]:
    """The constants in one allocation, in order of use, so that fetching ahead runs on into the next."""
    storage = aligned_bytes(sum(padded(array.nbytes) for array in constants.values()))
    places, start = {}, 0
    for word, array in constants.items():
        places[word] = start, start + array.nbytes
        storage[slice(*places[word])].view(array.dtype).reshape(array.shape)[...] = array
        start += padded(array.nbytes)
        storage[places[word][1] : start] = 0
    return storage, places


@contextmanager
def _progress() -> Iterator[list[str]]:
    """Shows the first item of the list that it yields on a terminal, once compiling has taken a while."""
    stage, done = [""], threading.Event()

    def show() -> None:
        seconds = 0
        while not done.wait(_SECONDS_BEFORE_PROGRESS):
            seconds += 1
            print(f"\r\x1b[Kplait: {stage[0]} ({seconds} s)", end="", file=sys.stderr, flush=True)
        print("\r\x1b[K" if seconds else "", end="", file=sys.stderr, flush=True)

    watcher = threading.Thread(target=show, daemon=True)
    if sys.stderr is not None and sys.stderr.isatty():
        watcher.start()
    try:
        yield stage
    finally:
        done.set()
        if watcher.is_alive():
            watcher.join()
