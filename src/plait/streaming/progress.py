"""How far one stream has come, in memory and in a file."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from plait.errors import Error, FormatError
from plait.formats import weights
from plait.ir import sizes
from plait.ir.buffers import aligned_array
from plait.ir.dtypes import Array
from plait.ir.graph import TensorType, bare_symbols, quoted, type_of, with_sizes
from plait.ir.sizes import Size, Symbol
from plait.ops.axes import replaced
from plait.streaming.identity import Digests
from plait.streaming.plan import Plan

_FORMAT, _VERSION = "plait stream", 2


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
    chunks, most = now // plan.chunk, plan.step.most_kept
    values = {**dict.fromkeys(bare_symbols(plan.state_types), chunks if most is None else min(chunks, most)), **free}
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
    weights.write(path, arrays, about | plan.identity.digests._asdict())


def _delays(plan: Plan) -> str:
    return json.dumps({name: time and time.delay for name, time in plan.outputs.items()})


def load(plan: Plan, path: str | os.PathLike[str]) -> Progress | None:
    (arrays, about), name = weights.read(path), quoted(os.fsdecode(path))
    if about.get("format") != _FORMAT:
        raise FormatError(f"{name} does not hold the state of a stream.")
    if (version := about.get("version")) not in ("1", str(_VERSION)):
        raise FormatError(
            f"{name} has format version {version!r}, but this plait reads up to {_VERSION}. Upgrade plait."
        )
    mismatch = f"{name} was saved by a stream of another model or chunk"
    if (about.get("chunk"), about.get("delays")) != (str(plan.chunk), _delays(plan)):
        raise FormatError(f"{mismatch}.")
    if version != "1":
        _require_same_model(plan, about, name)
    if not arrays:
        return None
    ports, pieces = [f"input.{n}" for n in plan.ports], [f"state.{i}" for i in range(len(arrays) - len(plan.ports))]
    if arrays.keys() != {*ports, *pieces} or len(pieces) < 2:
        raise FormatError(f"{mismatch}: it holds other tensors.")
    inputs = {name: np.array(arrays[f"input.{name}"], port.dtype) for name, port in plan.ports.items()}
    try:
        free = plan.free_sizes(inputs)
    except Error as error:
        raise FormatError(f"{mismatch}: {error}") from None
    state = [arrays[piece] for piece in pieces]
    now = int(state[0]) if type_of(state[0]) == plan.state_types[0] else 0
    types = _state_types(plan, free, now)
    state = _upgraded(plan, state, types) if version == "1" else state
    if tuple(map(type_of, state)) != types or now < 0 or now % plan.chunk or state[1] != now:
        raise FormatError(f"{mismatch}: its state has other sizes.")
    return Progress(inputs, free, [_own(array) for array in state], now)


def _require_same_model(plan: Plan, about: Mapping[str, str], name: str) -> None:
    if not about.keys() >= set(Digests._fields):
        raise FormatError(f"{name} is damaged: it does not say which model it belongs to.")
    if difference := plan.identity.digests.difference(Digests(*map(about.__getitem__, Digests._fields))):
        raise FormatError(
            f"{name} was saved by a stream of a model with {difference}, so it means nothing to this one.\n"
            "  Stream the model that saved it, or push the signal again from its start."
        )


def _upgraded(plan: Plan, state: Sequence[Array], types: Sequence[TensorType]) -> list[Array]:
    """Version 1 kept all the keys of a long window, and had no state for checks."""
    upgraded = list(state)
    growing = bare_symbols(plan.state_types).keys() - bare_symbols(plan.ports.values()).keys()
    for i, (array, general, type) in enumerate(zip(state, plan.state_types, types, strict=False)):
        for axis, size in enumerate(general.shape[: array.ndim]):
            if not growing.isdisjoint(sizes.symbols_in([size])):
                surplus = max(array.shape[axis] - int(type.shape[axis]), 0)
                upgraded[i] = array[(*[slice(None)] * axis, slice(surplus, None))]
    return [*upgraded, *(np.zeros((), type.dtype) for type in types[len(types) - plan.step.watched :])]
