"""A graph as native code: found in the cache, or else compiled."""

import ctypes
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from plait.backends.cpu import frame, guards, runtime
from plait.backends.cpu.arenas import Frame
from plait.backends.cpu.image import DO_STEP, RESERVE, Image, Options, PythonStep
from plait.backends.cpu.running import Prepared, Runner, Words, array_at, imports_from, no_room
from plait.cache import store
from plait.cache.keys import graph_digest, key_of
from plait.diagnostics import is_watched
from plait.errors import Error
from plait.ir.dtypes import Array
from plait.ir.graph import Graph, Node, calls_python, with_sizes
from plait.ir.sizes import Size, Symbol
from plait.kernel.target import may_use_amx
from plait.ops.checks import BIND_SIZE, CHECK, bad_size
from plait.ops.gathering import bad_index
from plait.ops.interpreter import evaluate, resolved
from plait.ops.origins import originating

_log = logging.getLogger("plait.compile")


def image_for(graph: Graph, constants: Mapping[int, Array], options: Options) -> Image:
    if calls_python(graph) or is_watched() or store.folder() is None:
        return build(graph, constants, options)
    # Whether a constant can be borrowed depends on how it lies.
    layouts = [
        (position, array, array.flags.c_contiguous and array.flags.aligned) for position, array in constants.items()
    ]
    # An image runs on any number of threads.
    key = key_of("plan", graph_digest(graph), layouts, options.target.description, *options[2:])
    return store.remembered(key, lambda: build(graph, constants, options))


def constants_of(image: Image, frozen: Mapping[int, Array]) -> dict[int, Array]:
    """By the word that points to each."""
    stored = {word: image.storage[start:end] for word, (start, end) in image.stored.items()}
    return stored | {word: frozen[position] for word, position in image.borrowed.items()}


def error_of(node: Node, culprit: Size, values: Mapping[Symbol, Size]) -> Error:
    if node.op is CHECK:
        complaint = node.attrs["complaint"]
    else:
        complaint = bad_size(culprit) if node.op is BIND_SIZE else bad_index(culprit, **node.attrs)
    error: Error = with_sizes(complaint, values).error(node.origin)
    return error


class Executable(Runner):
    """Native code for one graph, with the inputs at the positions in `constants` frozen."""

    def __init__(self, graph: Graph, constants: Mapping[int, Array], options: Options) -> None:
        image = self._find_image(graph, constants, options)
        if image.uses_amx and not may_use_amx():
            _log.warning("the system refuses this process AMX's registers, so its integer products are slower.")
            image = self._find_image(graph, constants, options._replace(target=options.target.without_amx()))
        self._do_step = partial(_do_step, image.python_steps, image.symbols)
        super().__init__(image, constants_of(image, constants), self._imports(), options.threads)

    def _find_image(self, graph: Graph, constants: Mapping[int, Array], options: Options) -> Image:
        return image_for(graph, constants, options)

    def _imports(self) -> dict[str, int]:
        return {**imports_from(runtime.for_this_machine()), DO_STEP: id(self._do_step)}

    def _error(self, failure: Any, culprit: int, values: Mapping[Symbol, int]) -> Error:
        return super()._error(failure, culprit, values) if failure is None else error_of(failure, culprit, values)


def _do_step(steps: Sequence[PythonStep], symbols: Mapping[Symbol, int], address: int) -> None:
    """Does one of the steps of a plan that run as Python, for the frame at `address`."""
    words = ctypes.cast(address, Words)
    step, values = steps[words[frame.CULPRIT]], {symbol: words[word] for symbol, word in symbols.items()}
    with originating(step.node.origin):
        operands = [array_at(words[word], type, values) for word, type in step.operands]
        results = evaluate(step.node.op, operands, resolved(step.node.attrs, values))
    for (word, type), result in zip(step.results, results, strict=True):
        array_at(words[word], type, values)[...] = result


class CheckedExecutable(Executable):
    """The same kernels, run so that a fault shows: it is a segmentation fault, or NaN in a result.

    The graph is verified, no two values share memory, and each call runs twice, with every buffer against a
    guard page at its start and then at its end.
    """

    def _find_image(self, graph: Graph, constants: Mapping[int, Array], options: Options) -> Image:
        return build(graph, constants, options, checked=True)

    def _imports(self) -> dict[str, int]:
        return {**super()._imports(), RESERVE: guards.RESERVE_ADDRESS}

    def run(
        self,
        prepared: Prepared,
        inputs: Sequence[Array],
        into: Mapping[int, Array] | None = None,
        offered: Mapping[int, Array] | None = None,
    ) -> list[Array]:
        assert not into, "a call that runs twice cannot update in place"
        for side in guards.SIDES:
            with guards.guarded_blocks(side):
                constants = {word: guards.guarded_copy(array, side) for word, array in self._constants.items()}
                copies = [guards.guarded_copy(array, side) for array in inputs]
                try:
                    outputs = [guards.guarded_like(np.empty(shape, dtype), side) for shape, dtype in prepared.outputs]
                except (MemoryError, OSError, ValueError) as error:
                    raise no_room(error) from None
                state = Frame(self._image.words, constants, (), self._threads)
                results = self._results(state, self._run((state.words, prepared.symbols, *copies, *outputs)), outputs)
        return [result.copy() for result in results]


def build(graph: Graph, constants: Mapping[int, Array], options: Options, **modes: bool) -> Image:
    """A start that finds its code in the cache does not even import the compiler."""
    from plait.backends.cpu import building

    return building.build(graph, constants, options, **modes)
