"""A compiled graph, and the Python side of a run."""

import ctypes
import logging
import struct
import time
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from plait import passes
from plait.backends.cpu import frame, guards, kernels, runtime
from plait.backends.cpu.callbacks import Callbacks, array_at, shape_of
from plait.backends.cpu.driver import CALL_PYTHON, RUN_ARRAYS, Driver
from plait.backends.cpu.kernels.depth import reads_in_place
from plait.backends.cpu.layout import layout_rules
from plait.errors import Error, OutOfMemoryError
from plait.ir.dtypes import Array, DType
from plait.ir.graph import Graph, Node, with_sizes
from plait.ir.sizes import Size, Symbol
from plait.ir.verifier import verify
from plait.kernel import jit
from plait.kernel.function import Module
from plait.kernel.target import Target
from plait.lowering.fusion import Device, fuse
from plait.lowering.pipelines import join_pipelines
from plait.lowering.planning import Plan
from plait.ops.checks import BIND_SIZE, CHECK, bad_size
from plait.ops.gathering import bad_index

_log = logging.getLogger("plait.compile")
_Run = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)
_ALIGNMENT = 64
# A constant this large that already lies in order, such as an embedding table, is used where it is.
_LARGE_CONSTANT = 1 << 20


class Options(NamedTuple):
    target: Target
    threads: int


class Call(NamedTuple):
    """What a run needs to know beyond the addresses of its inputs. It depends only on their shapes."""

    symbols: tuple[int, ...]
    outputs: tuple[tuple[tuple[int, ...], DType], ...]


def lower(graph: Graph, constants: Mapping[int, Array], target: Target) -> Graph:
    """The fused graph from which code is made. The inputs at the positions in `constants` are frozen."""
    simple = passes.simplify(graph, constants, layout_rules(target))
    return join_pipelines(fuse(simple, Device(target.lanes, reads_in_place)))


def _scratch_bytes(node: Node, threads: int) -> Size:
    return threads * kernels.scratch_bytes(node)


class _Frame:
    """The state of one run at a time, arena included. Each thread that calls at once gets its own."""

    def __init__(self, size: int, constants: Mapping[int, Array]) -> None:
        self.words = (ctypes.c_int64 * size)()
        self.address = ctypes.addressof(self.words)
        for word, array in constants.items():
            self.words[word] = array.ctypes.data


def _free_blocks(words: Any, blocks: Sequence[int]) -> None:
    for block in blocks:
        runtime.libc.free(words[block])


class Executable:
    """Native code for one graph. It may be run from several threads at once."""

    _separate = _timed = False

    def __init__(self, graph: Graph, constants: Mapping[int, Array], options: Options) -> None:
        started = time.perf_counter()
        lowered = self._lower(graph, constants, options)
        scratch = partial(_scratch_bytes, threads=options.threads)
        self._plan = plan = Plan(lowered, frame.RESERVED, scratch, share=not self._separate)
        module = Module(options.target)
        driver = Driver(module, plan, options.threads, separate=self._separate, timed=self._timed)
        self._callbacks = Callbacks(driver.python_steps, plan.symbols)
        self._library = jit.Library(jit.machine_code(module), [RUN_ARRAYS], self._imports())
        self._run = _Run(self._library.addresses[RUN_ARRAYS])
        self._failures, self._blocks, self._timers = driver.failures, driver.blocks, driver.timers
        self._constants = _laid_out(plan.constants)
        self._input_count, self._output_types = len(plan.graph.inputs), plan.graph.output_types
        self._all_provided = len(plan.provided) == len(plan.outputs)
        self._fill = struct.Struct(
            f"{frame.RESERVED + self._input_count + len(plan.provided) + len(plan.given)}q"
        ).pack_into
        self._idle: list[_Frame] = []
        plan.forget_graph()
        _log.info("compiled %d kernels in %.2f s", driver.kernel_count, time.perf_counter() - started)

    def _lower(self, graph: Graph, constants: Mapping[int, Array], options: Options) -> Graph:
        return lower(graph, constants, options.target)

    def _imports(self) -> dict[str, int]:
        return {**runtime.symbols(), CALL_PYTHON: self._callbacks.address}

    def prepare(self, shapes: Sequence[Sequence[int]]) -> Call:
        """The shapes must fit the graph's input types."""
        values = {symbol: shapes[position][axis] for symbol, (position, axis) in self._plan.given.items()}
        provided = (self._output_types[position] for position in self._plan.provided)
        return Call(tuple(values.values()), tuple((shape_of(type, values), type.dtype) for type in provided))

    def run(self, call: Call, inputs: Sequence[Array]) -> list[Array]:
        """The inputs must be contiguous and aligned, and have the types for which `call` was prepared."""
        try:
            outputs = [np.empty(shape, dtype) for shape, dtype in call.outputs]
        except (MemoryError, ValueError) as error:
            raise OutOfMemoryError(f"the outputs do not fit in memory: {error}") from None
        try:
            state = self._idle.pop()
        except IndexError:
            state = _Frame(self._plan.words, self._constants)
            weakref.finalize(state, _free_blocks, state.words, self._blocks).atexit = False
        try:
            return self._run_in(state, call, inputs, outputs)
        finally:
            self._idle.append(state)

    def _run_in(
        self, state: _Frame, call: Call, inputs: Sequence[Array], outputs: list[Array]
    ) -> list[Array]:
        self._fill(state.words, 0, 0, 0, *map(id, inputs), *map(id, outputs), *call.symbols)
        if status := self._run(state.address):
            raise self._error(state, status)
        if self._all_provided:
            return outputs
        provided, values = dict(zip(self._plan.provided, outputs, strict=True)), self._symbol_values(state)
        return [
            provided[position] if position in provided else array_at(state.words[word], type, values).copy()
            for position, (word, type) in enumerate(zip(self._plan.outputs, self._output_types, strict=True))
        ]

    def _symbol_values(self, state: _Frame) -> dict[Symbol, int]:
        return {symbol: state.words[word] for symbol, word in self._plan.symbols.items()}

    def _error(self, state: _Frame, status: int) -> BaseException:
        node, culprit = self._failures[status - 1], state.words[frame.CULPRIT]
        if node is None:
            return OutOfMemoryError(
                f"the run needs at least {culprit:,} bytes, which the system does not give."
            )
        if node.op.calls_python:
            return self._callbacks.raised.pop(state.address)
        if node.op is CHECK:
            complaint = node.attrs["complaint"]
        else:
            complaint = (
                bad_size(culprit) if node.op is BIND_SIZE else bad_index(culprit, node.attrs["length"])
            )
        error: Error = with_sizes(complaint, self._symbol_values(state)).error(node.origin)
        return error


class CheckedExecutable(Executable):
    """The same kernels, run so that a fault shows: it is a segmentation fault, or NaN in a result.

    The graph is verified, no two values share memory, and each call runs twice, with every buffer against a
    guard page at its start and then at its end.
    """

    _separate = True

    def _lower(self, graph: Graph, constants: Mapping[int, Array], options: Options) -> Graph:
        verify(graph)
        verify(lowered := super()._lower(graph, constants, options))
        return lowered

    def _imports(self) -> dict[str, int]:
        return {**super()._imports(), runtime.RESERVE: guards.RESERVE_ADDRESS}

    def run(self, call: Call, inputs: Sequence[Array]) -> list[Array]:
        for side in guards.SIDES:
            with guards.guarded_blocks(side):
                constants = {
                    word: guards.guarded_copy(array, side) for word, array in self._constants.items()
                }
                copies = [guards.guarded_copy(array, side) for array in inputs]
                outputs = [guards.guarded_like(np.empty(shape, dtype), side) for shape, dtype in call.outputs]
                results = self._run_in(_Frame(self._plan.words, constants), call, copies, outputs)
        return [result.copy() for result in results]


def _laid_out(constants: Mapping[int, Array]) -> dict[int, Array]:
    """The constants in order of use in one allocation, which NumPy backs with huge pages where it can."""
    placed = {
        word: array
        for word, array in constants.items()
        if array.nbytes >= _LARGE_CONSTANT and array.flags.c_contiguous and array.flags.aligned
    }
    moved = {word: array for word, array in constants.items() if word not in placed}
    storage = np.empty(sum(array.nbytes + _ALIGNMENT for array in moved.values()), np.uint8)
    start = 0
    for word, array in moved.items():
        start += -(storage.ctypes.data + start) % _ALIGNMENT
        placed[word] = storage[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        placed[word][...] = array
        start += array.nbytes
    return placed
