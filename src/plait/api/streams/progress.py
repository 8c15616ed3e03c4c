"""How far one stream has come, in memory and in a file."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from plait.api.streams.plan import Plan
from plait.cache.entries import aligned_array
from plait.errors import Error, FormatError
from plait.formats import weights
from plait.ir.dtypes import Array
from plait.ir.graph import TensorType, bare_symbols, quoted, type_of, with_sizes
from plait.ir.sizes import Size, Symbol
from plait.ops.axes import replaced

_FORMAT, _VERSION = "plait stream", 1


@dataclass(slots=True)
class Progress:
    #: The inputs that do not stream, and of the others, the frames that wait for their chunk to fill.
    inputs: dict[str, Array]
    free: dict[Symbol, Size]
    state: list[Array]
    #: How many frames of the input the steps have taken.
    now: int = 0

    def copy(self) -> "Progress":
        return replace(self, inputs=dict(self.inputs), state=[_own(array) for array in self.state])


def _own(array: Array) -> Array:
    copy = aligned_array(type_of(array))
    copy[...] = array
    return copy


def _state_types(plan: Plan, free: Mapping[Symbol, Size], now: int) -> tuple[TensorType, ...]:
    """The one free size that no input has counts the chunks in a growing cache."""
    values = {**dict.fromkeys(bare_symbols(plan.state_types), now // plan.chunk), **free}
    return tuple(with_sizes(type, values) for type in plan.state_types)


def beginning(plan: Plan, arrays: Mapping[str, Array]) -> Progress:
    """For a signal whose inputs are like `arrays`. One that lags behind the others starts with frames to skip."""
    free = plan.free_sizes(arrays)
    waiting = {
        name: np.zeros(replaced(arrays[name].shape, time.axis, time.delay), arrays[name].dtype)
        for name, time in plan.inputs.items()
    }
    return Progress(waiting, free, [_own(np.zeros(t.static_shape or (), t.dtype)) for t in _state_types(plan, free, 0)])


def save(plan: Plan, progress: Progress | None, path: str | os.PathLike[str]) -> None:
    arrays = {}
    if progress:
        arrays = {f"input.{name}": array for name, array in progress.inputs.items()}
        arrays |= {f"state.{i}": array for i, array in enumerate(progress.state)}
    about = {"format": _FORMAT, "version": str(_VERSION), "chunk": str(plan.chunk), "delays": _delays(plan)}
    weights.write(path, arrays, about)


def _delays(plan: Plan) -> str:
    return json.dumps({name: time and time.delay for name, time in plan.outputs.items()})


def load(plan: Plan, path: str | os.PathLike[str]) -> Progress | None:
    (arrays, about), name = weights.read(path), quoted(os.fsdecode(path))
    if about.get("format") != _FORMAT:
        raise FormatError(f"{name} does not hold the state of a stream.")
    if (version := about.get("version")) != str(_VERSION):
        raise FormatError(f"{name} has format version {version!r}, but this plait reads {_VERSION}. Upgrade plait.")
    mismatch = f"{name} was saved by a stream of another model or chunk"
    if (about.get("chunk"), about.get("delays")) != (str(plan.chunk), _delays(plan)):
        raise FormatError(f"{mismatch}.")
    if not arrays:
        return None
    if arrays.keys() != {*(f"input.{n}" for n in plan.ports), *(f"state.{i}" for i in range(len(plan.state_types)))}:
        raise FormatError(f"{mismatch}: it holds other tensors.")
    inputs = {name: np.array(arrays[f"input.{name}"], port.dtype) for name, port in plan.ports.items()}
    state = [_own(arrays[f"state.{i}"]) for i in range(len(plan.state_types))]
    try:
        free = plan.free_sizes(inputs)
    except Error as error:
        raise FormatError(f"{mismatch}: {error}") from None
    now = int(state[0]) if type_of(state[0]) == plan.state_types[0] else 0
    if tuple(map(type_of, state)) != _state_types(plan, free, now) or now < 0 or now % plan.chunk or state[1] != now:
        raise FormatError(f"{mismatch}: its state has other sizes.")
    return Progress(inputs, free, state, now)
