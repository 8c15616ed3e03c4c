"""The Stream, which gathers frames into chunks, runs the step, and trims what it gives."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from plait.backends.interface import Entry
from plait.errors import Error, ShapeError, UnsupportedError
from plait.ir import sizes
from plait.ir.dtypes import Array
from plait.ir.graph import quoted, with_sizes
from plait.model.inputs import as_input, in_order
from plait.model.model import Model
from plait.ops.axes import replaced
from plait.options import CompileOptions
from plait.runtime.dispatch import FastPath
from plait.runtime.program import Dispatcher, Program
from plait.streaming import progress
from plait.streaming.explicit import explicit_model
from plait.streaming.plan import Axis, Plan
from plait.streaming.progress import Progress


def stream(
    model: Model, axis: Axis, *, chunk: int = 1, threads: int | None = 1, precision: str = "float32"
) -> "Stream":
    """Compiles `model` to take a signal piece by piece, along a free size or the given axes of its inputs.

    Output comes each time that `chunk` more frames have arrived. The weights are frozen as they are now.
    """
    options = CompileOptions(threads, precision)
    return Stream(Plan(model, axis, chunk), options)


class _Repeat(NamedTuple):
    """A push that needed no buffering and no trimming, so that one of the same shapes can go straight to the code."""

    entry: Entry
    arguments: list[Array]
    frames: int


class Stream:
    """One signal's way through a model. It serves one thread at a time; `copy` makes others."""

    #: How many input frames a step takes, and how many past its own an output frame waits for.
    chunk: int
    delay: int
    #: Set while the state changes. It stays so if that is cut short.
    _is_busy: bool

    def __init__(self, plan: Plan, options: CompileOptions) -> None:
        graph, first = plan.step.graph, len(plan.ports) + 2
        carried = zip(plan.state_types, graph.output_types[len(plan.outputs) :], strict=True)
        self._plan, self._updates = plan, [i for i, (old, new) in enumerate(carried) if old == new]
        weights = {i: weight.compute() for i, weight in enumerate(plan.weights, first + len(plan.state_types))}
        updates = tuple((len(plan.outputs) + i, first + i) for i in self._updates)
        self._dispatcher = Dispatcher(Program(graph, weights, updates), options)
        self._dispatcher.compile_ahead()
        self._streamed = [(name, i) for i, (name, time) in enumerate(plan.outputs.items()) if time]
        #: Where each input that streams stands among the step's arguments.
        self._positions = {name: i for i, name in enumerate(plan.ports, 1) if name in plan.inputs}
        self.chunk, self.delay = plan.chunk, plan.delay
        self._start_from(None)

    def __repr__(self) -> str:
        return f"Stream(along {self._plan.step.total}, chunk={self.chunk}, delay={self.delay})"

    @property
    def model(self) -> Model:
        """One step as an ordinary model, with the state among its inputs and outputs."""
        return explicit_model(self._plan)

    def push(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Takes any number of frames, and returns those of each streamed output that are ready.

        An input that does not stream is needed with the first push, and kept. If it raises, either the stream is as
        it was, or it refuses to go on until it is reset or restored.
        """
        if self._is_busy:
            raise _interrupted()
        self._is_busy = True
        at = self._progress
        waiting, now = (at.inputs, at.now) if at else (None, 0)
        try:
            results = self._push_again(inputs)
            if results is None:
                results = self._push(inputs)
        except BaseException:
            self._is_busy = self._has_moved(at, waiting, now)
            raise
        self._is_busy = False
        return results

    def _push_again(self, inputs: Mapping[str, Any]) -> dict[str, Array] | None:
        """None unless the inputs are like those of a push that it remembers."""
        positions = self._positions
        if type(inputs) is not dict or len(inputs) != len(positions):
            return None
        repeat, arrays = self._fast_path.find(map(inputs.get, positions))
        if arrays is None and all(type(inputs.get(name)) is np.ndarray for name in positions):
            # A slice along time is seldom contiguous.
            repeat, arrays = self._fast_path.find([np.array(inputs[name], order="C") for name in positions])
        if repeat is None or arrays is None:
            return None
        arguments = repeat.arguments
        for position, array in zip(positions.values(), arrays):  # noqa: B905 (`strict` is slow)
            arguments[position] = array
        assert self._progress is not None
        results = repeat.entry(arguments, self._into)
        self._progress.now += repeat.frames
        return {name: results[position] for name, position in self._streamed}

    def _has_moved(self, at: Progress | None, waiting: object, now: int) -> bool:
        """Whether a call that failed has changed anything. The native code updates all of its state or none."""
        return self._progress is not at or (at is not None and (at.inputs is not waiting or int(at.state[0]) != now))

    def flush(self) -> dict[str, Array]:
        """Ends the signal. Returns the remaining frames, and the outputs that do not stream. The stream is reset."""
        if (at := self._current()) is None:
            return self._nothing({})
        self._is_busy = True
        waiting, now = at.inputs, at.now
        try:
            results = self._flush(at)
        except BaseException:
            self._is_busy = self._has_moved(at, waiting, now)
            raise
        self._is_busy = False
        return results

    def _flush(self, at: Progress) -> dict[str, Array]:
        plan = self._plan
        have = {name: plan.frames(t, at.now) + at.inputs[name].shape[t.axis] for name, t in plan.inputs.items()}
        total = int(have[plan.clock])
        for name, time in plan.inputs.items():
            if have[name] != (wanted := sizes.maximum(plan.length(time, total), 0)):
                raise ShapeError(
                    f"{total} frames of {quoted(plan.clock)} need {wanted} of {quoted(name)}, but got {have[name]}."
                )
        if total:
            plan.require_length(total, at.free, ended=True)
        results, _ = self._step(at, at.inputs, plan.chunks_to_finish(at.now, total), total)
        self._adopt(None)
        return results

    def reset(self) -> None:
        """Forgets the signal so far, and the inputs that do not stream."""
        self._start_from(None)

    def copy(self) -> "Stream":
        """A stream that goes on from here by itself, with the same code and weights."""
        other = object.__new__(Stream)
        vars(other).update(vars(self))
        other._start_from((at := self._current()) and at.copy())
        return other

    def __copy__(self) -> "Stream":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "Stream":
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a Stream holds native code, so it does not pickle. Its save writes its state.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the state to a ".safetensors" or ".npz" file."""
        progress.save(self._plan, self._current(), path)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Goes on from a state that a stream of the same model, weights and chunk has saved."""
        self._start_from(progress.load(self._plan, path))

    def _current(self) -> Progress | None:
        if self._is_busy:
            raise _interrupted()
        return self._progress

    def _start_from(self, at: Progress | None) -> None:
        self._is_busy = True
        self._adopt(at)
        self._is_busy = False

    def _adopt(self, at: Progress | None) -> None:
        self._progress = at
        self._fast_path: FastPath[_Repeat] = FastPath()
        self._into = self._in_place(at) if at else {}

    def _in_place(self, at: Progress) -> dict[int, Array]:
        return {len(self._plan.outputs) + i: at.state[i] for i in self._updates}

    def _push(self, given: Mapping[str, Any]) -> dict[str, Array]:
        """Nothing changes until all that can fail has been done."""
        plan, at = self._plan, self._progress
        kept = {name: x for name, x in at.inputs.items() if name not in plan.inputs} if at else {}
        values = in_order(plan.ports, {**kept, **given} if isinstance(given, Mapping) else given)
        arrays = {name: as_input(name, port, x) for (name, port), x in zip(plan.ports.items(), values, strict=True)}
        at = at or progress.beginning(plan, arrays)
        if (free := plan.free_sizes(arrays)) != at.free:
            raise ShapeError(f"the signal began with the sizes {at.free}, but got {free}. To change them, reset.")
        inputs = {
            name: np.concatenate([at.inputs[name], x], plan.inputs[name].axis) if name in plan.inputs else x.copy()
            for name, x in arrays.items()
        }
        counts = {name: inputs[name].shape[time.axis] for name, time in plan.inputs.items()}
        plan.require_length(at.now + counts[plan.clock], free, ended=False)
        chunks = min(counts[name] // int(time.rate * plan.chunk) for name, time in plan.inputs.items())
        results, repeat = self._step(at, inputs, chunks, None) if chunks else (self._nothing(free), None)
        for name, time in plan.inputs.items():
            taken = chunks * int(time.rate * plan.chunk)
            inputs[name] = inputs[name].take(np.arange(taken, counts[name]), time.axis)
            if not taken == counts[name] == arrays[name].shape[time.axis]:
                repeat = None
        at.inputs = inputs
        self._adopt(at)
        if repeat and len(given) == len(plan.inputs):
            self._fast_path.remember([arrays[name] for name in self._positions], repeat)
        return results

    def _step(
        self, at: Progress, inputs: Mapping[str, Array], chunks: int, total: int | None
    ) -> tuple[dict[str, Array], _Repeat | None]:
        """Runs so many chunks, which with `total` are the last."""
        plan, before, after = self._plan, at.now, at.now + chunks * self.chunk
        arguments = [np.empty((chunks, 0), bool)]
        for name in plan.ports:
            time = plan.inputs.get(name)
            arguments.append(
                _fitted(inputs[name], time.axis, int(time.rate * (after - before))) if time else inputs[name]
            )
        arguments += [np.array(0 if total is None else after - total, np.int64), *at.state]
        entry = self._dispatcher.entry([x.shape for x in arguments])
        arrays = entry(arguments, self._in_place(at))
        at.now, at.state = after, arrays[len(plan.outputs) :]

        results, is_steady = {}, len(self._updates) == len(at.state) and plan.step.most is None
        for (name, time), array in zip(plan.outputs.items(), arrays, strict=False):
            if time:
                first, inner = int(plan.frames(time, before)), int(sizes.substitute(time.inner, at.free))
                stop = None if total is None else max(int(plan.length(time, total)) - first, 0) * inner
                results[name] = array[(*[slice(None)] * time.axis, slice(max(-first, 0) * inner, stop))]
                is_steady = is_steady and plan.frames(time, after) >= 0
            elif total is not None:
                results[name] = array
        return results, _Repeat(entry, arguments, after - before) if is_steady else None

    def _nothing(self, free: Mapping[sizes.Symbol, sizes.Size]) -> dict[str, Array]:
        """No frames of each streamed output."""
        types = with_sizes(self._plan.step.graph.output_types, {**free, self._plan.chunks: 0})
        return {
            name: np.empty([size if isinstance(size, int) else 0 for size in types[i].shape], types[i].dtype)
            for name, i in self._streamed
        }


def _interrupted() -> Error:
    return Error(
        "the stream's last call was interrupted after it had taken frames, or is still running in another thread.\n"
        "  Reset or restore the stream. Give each thread a copy of its own."
    )


def _fitted(x: Array, axis: int, count: int) -> Array:
    """The first `count` frames, with zeros for any that are missing."""
    if x.shape[axis] == count:
        return x
    result = np.zeros(replaced(x.shape, axis, count), x.dtype)
    shared = (*[slice(None)] * axis, slice(min(count, x.shape[axis])))
    result[shared] = x[shared]
    return result
