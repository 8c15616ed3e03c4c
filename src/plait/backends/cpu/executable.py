"""A compiled graph, and the Python side of a run."""

import ctypes
import logging
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from plait.backends.cpu import frame, guards, reentry, runtime
from plait.backends.cpu.image import CANCELLED, DO_STEP, PYTHON_RAISED, RUN_ARRAYS, RUN_HANDLERS, Image, Options
from plait.backends.cpu.reentry import array_at, do_step, run_handlers, shape_of
from plait.backends.interface import cancel_flag
from plait.cache import store
from plait.cache.keys import graph_digest, key_of
from plait.diagnostics import is_watched
from plait.errors import CancelledError, Error, OutOfMemoryError
from plait.ir.dtypes import Array, DType
from plait.ir.graph import Graph, calls_python, with_sizes
from plait.ir.sizes import Symbol
from plait.kernel import linking
from plait.kernel.target import may_use_amx
from plait.ops.checks import BIND_SIZE, CHECK, bad_size
from plait.ops.gathering import bad_index

_log = logging.getLogger("plait.compile")
_Run = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.py_object)


@dataclass(frozen=True, slots=True)
class Prepared:
    """What a run needs to know beyond the addresses of its inputs. It depends only on their shapes."""

    symbols: Array
    outputs: tuple[tuple[tuple[int, ...], DType], ...]


class _Frame:
    """The state of one run at a time, arena included. Each thread that calls at once gets its own."""

    def __init__(self, size: int, constants: Mapping[int, Array]) -> None:
        self.words = np.zeros(size, np.int64)
        for word, array in constants.items():
            self.words[word] = array.ctypes.data
        self.watch(cancel_flag.get())

    def watch(self, flag: Array) -> None:
        self.flag, self.words[frame.CANCEL] = flag, flag.ctypes.data


def _free_blocks(words: Array, blocks: Sequence[int]) -> None:
    for block in blocks:
        runtime.libc.free(int(words[block]))


def _no_room(error: Exception) -> OutOfMemoryError:
    return OutOfMemoryError(f"the outputs do not fit in memory: {error}")


class Executable:
    """Native code for one graph, with the inputs at the positions in `constants` frozen.

    It may be run from several threads at once.
    """

    def __init__(self, graph: Graph, constants: Mapping[int, Array], options: Options) -> None:
        image = self._find_image(graph, constants, options)
        if image.uses_amx and not may_use_amx():
            _log.warning("the system refuses this process AMX's registers, so its integer products are slower.")
            image = self._find_image(graph, constants, options._replace(target=options.target.without_amx()))
        self._image = image
        self._do_step = partial(do_step, image.python_steps, image.symbols)
        self._library = linking.Library(image.code, [RUN_ARRAYS], self._imports())
        self._run = _Run(self._library.addresses[RUN_ARRAYS])
        self._constants = {word: image.storage[start:end] for word, (start, end) in image.stored.items()}
        self._constants |= {word: constants[position] for word, position in image.borrowed.items()}
        # A step with much state has many outputs, and their shapes are seldom the ones that vary.
        provided = (image.outputs[position][1] for position in image.provided)
        self._provided = [(type, type.static_shape) for type in provided]
        self._all_provided = len(image.provided) == len(image.outputs)
        self._idle = [self._new_frame()]

    def _new_frame(self) -> _Frame:
        state = _Frame(self._image.words, self._constants)
        weakref.finalize(state, _free_blocks, state.words, self._image.blocks).atexit = False
        return state

    def _find_image(self, graph: Graph, constants: Mapping[int, Array], options: Options) -> Image:
        if calls_python(graph) or is_watched() or store.folder() is None:
            return build(graph, constants, options)
        # Whether a constant can be borrowed depends on how it lies.
        layouts = [
            (position, array, array.flags.c_contiguous and array.flags.aligned) for position, array in constants.items()
        ]
        key = key_of("plan", graph_digest(graph), layouts, options.target.description, *options[1:])
        return store.remembered(key, lambda: build(graph, constants, options))

    def _imports(self) -> dict[str, int]:
        return {**runtime.symbols(), DO_STEP: id(self._do_step), RUN_HANDLERS: id(run_handlers)}

    def prepare(self, shapes: Sequence[Sequence[int]]) -> Prepared:
        """The shapes must fit the graph's input types."""
        values = {symbol: shapes[position][axis] for symbol, (position, axis) in self._image.given.items()}
        outputs = tuple((fixed or shape_of(type, values), type.dtype) for type, fixed in self._provided)
        return Prepared(np.array(list(values.values()), np.int64), outputs)

    def run(self, prepared: Prepared, inputs: Sequence[Array], into: Mapping[int, Array] | None = None) -> list[Array]:
        """The inputs must be contiguous and aligned, and have the types that were prepared for.

        `into` gives the memory for some outputs. It may be an input's only as the options' `updates` allow.
        """
        outputs = []
        try:
            if into:
                for position, (shape, dtype) in zip(self._image.provided, prepared.outputs, strict=True):
                    outputs.append(into[position] if position in into else np.empty(shape, dtype))
            else:
                for shape, dtype in prepared.outputs:
                    outputs.append(np.empty(shape, dtype))
        except (MemoryError, ValueError) as error:
            raise _no_room(error) from None
        try:
            state = self._idle.pop()
        except IndexError:
            state = self._new_frame()
        try:
            if state.flag is not (flag := cancel_flag.get()):
                state.watch(flag)
            status = self._run((state.words, prepared.symbols, *inputs, *outputs))
            return outputs if not status and self._all_provided else self._results(state, status, outputs)
        finally:
            self._idle.append(state)

    def _results(self, state: _Frame, status: int, outputs: Sequence[Array]) -> list[Array]:
        """Raises what failed, or adds to the provided outputs copies of those that lie in the arena."""
        if status == PYTHON_RAISED:
            reentry.raise_again(state.words)
        if status:
            raise CancelledError if status == CANCELLED else self._error(state, status)
        provided, values = dict(zip(self._image.provided, outputs, strict=True)), self._symbol_values(state)
        try:
            return [
                provided[position] if position in provided else array_at(int(state.words[word]), type, values).copy()
                for position, (word, type) in enumerate(self._image.outputs)
            ]
        except (MemoryError, ValueError) as error:
            raise _no_room(error) from None

    def _symbol_values(self, state: _Frame) -> dict[Symbol, int]:
        return {symbol: int(state.words[word]) for symbol, word in self._image.symbols.items()}

    def _error(self, state: _Frame, status: int) -> Error:
        node, culprit = self._image.failures[status - 1], int(state.words[frame.CULPRIT])
        if node is None:
            return OutOfMemoryError(f"the run needs at least {culprit:,} bytes, which the system does not give.")
        if node.op is CHECK:
            complaint = node.attrs["complaint"]
        else:
            complaint = bad_size(culprit) if node.op is BIND_SIZE else bad_index(culprit, **node.attrs)
        error: Error = with_sizes(complaint, self._symbol_values(state)).error(node.origin)
        return error


class CheckedExecutable(Executable):
    """The same kernels, run so that a fault shows: it is a segmentation fault, or NaN in a result.

    The graph is verified, no two values share memory, and each call runs twice, with every buffer against a
    guard page at its start and then at its end.
    """

    def _find_image(self, graph: Graph, constants: Mapping[int, Array], options: Options) -> Image:
        return build(graph, constants, options, checked=True)

    def _imports(self) -> dict[str, int]:
        return {**super()._imports(), runtime.RESERVE: guards.RESERVE_ADDRESS}

    def run(self, prepared: Prepared, inputs: Sequence[Array], into: Mapping[int, Array] | None = None) -> list[Array]:
        assert not into, "a call that runs twice cannot update in place"
        for side in guards.SIDES:
            with guards.guarded_blocks(side):
                constants = {word: guards.guarded_copy(array, side) for word, array in self._constants.items()}
                copies = [guards.guarded_copy(array, side) for array in inputs]
                try:
                    outputs = [guards.guarded_like(np.empty(shape, dtype), side) for shape, dtype in prepared.outputs]
                except (MemoryError, OSError, ValueError) as error:
                    raise _no_room(error) from None
                state = _Frame(self._image.words, constants)
                results = self._results(state, self._run((state.words, prepared.symbols, *copies, *outputs)), outputs)
        return [result.copy() for result in results]


def build(graph: Graph, constants: Mapping[int, Array], options: Options, **modes: bool) -> Image:
    """A start that finds its code in the cache does not even import the compiler."""
    from plait.backends.cpu import building

    return building.build(graph, constants, options, **modes)
