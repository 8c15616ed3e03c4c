"""What all the streams of one model share: its step, and the arithmetic of lengths around it."""

import math
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from fractions import Fraction
from numbers import Integral
from typing import TypeAlias

from plait import settings
from plait.errors import ArgumentError, ShapeError, UnsupportedError
from plait.ir import sizes
from plait.ir.dtypes import Array
from plait.ir.graph import TensorType, bare_symbols, quoted, type_of, with_sizes
from plait.ir.sizes import Size, Symbol
from plait.model.boundary import Boundary
from plait.model.inputs import describe
from plait.model.model import Model, definition_of
from plait.model.variants import Variant
from plait.ops import Tensor
from plait.ops.axes import replaced
from plait.streaming.identity import Identity
from plait.transforms.streaming.offline import Offline, Streamed
from plait.transforms.streaming.signals import Time

Axis: TypeAlias = str | Mapping[str, int]


class Plan:
    """Making one finds out whether the model streams. It compiles nothing."""

    weights: list[Tensor]
    identity: Identity
    offline: Offline
    #: The step for any number of `chunks`, each of `chunk` frames.
    step: Streamed
    chunks: Symbol
    chunk: int
    delay: int
    #: The type of every input, and the time of those that stream. The frames of `clock` are the ones that count.
    ports: dict[str, TensorType]
    inputs: dict[str, Time]
    clock: str
    outputs: dict[str, Time | None]
    state_types: tuple[TensorType, ...]

    def __init__(self, model: Model, axis: Axis, chunk: int = 1) -> None:
        if not isinstance(model, Model):
            raise ArgumentError(f"only a Model streams, from plait.load or plait.trace, but got {model!r}.")
        chunk = settings.count("chunk", chunk)
        variant, streamed = _along(model, axis)
        self.weights = [weight.value for weight in variant.weights]
        self.identity = Identity(model, variant, streamed)
        self.offline = Offline(variant.graph, streamed, [weight.compute() for weight in self.weights], chunk)
        self.chunks = Symbol("chunks")
        self.step = step = self.offline.step(self.chunks)
        self.chunk = step.chunk
        self.ports = dict(zip(model.inputs, self.offline.input_types, strict=True))
        self.inputs = {name: time for name, time in zip(model.inputs, step.inputs, strict=True) if time}
        self.outputs = dict(zip(model.outputs, step.outputs, strict=True))
        if not any(step.outputs) and not step.awaited:
            raise UnsupportedError("no output of the model depends on the axis that is to stream.")
        self.clock = next(name for name, time in self.inputs.items() if time.length == step.total)
        self.delay = max([0, *(math.ceil(time.delay / time.rate) for time in step.outputs if time)])
        count = len(step.graph.outputs) - len(self.outputs)
        self.state_types = step.graph.input_types[len(self.ports) + 2 :][:count]

    def frames(self, time: Time, now: Size) -> Size:
        """How many frames of a signal the steps have made once they have taken `now` of the input."""
        return now // self.chunk * int(time.rate * self.chunk) - time.delay

    def length(self, time: Time, total: Size) -> Size:
        return sizes.substitute(time.length, {self.step.total: total})

    def chunks_to_finish(self, now: int, total: int) -> int:
        times = (Fraction(int(self.length(time, total)) + time.delay) / time.rate for time in self.step.awaited)
        return max(math.ceil((max([Fraction(total), *times]) - now) / self.chunk), 1)

    def free_sizes(self, arrays: Mapping[str, Array]) -> dict[Symbol, Size]:
        """The values of the other free sizes. Each input must have its type, with any number of frames."""
        types = dict(self.ports)
        for name, array in arrays.items():
            if array.ndim != types[name].ndim:
                raise ShapeError(f"input {quoted(name)} needs {self.ports[name]}, but got {type_of(array)}.")
            if time := self.inputs.get(name):
                types[name] = TensorType(array.dtype, replaced(types[name].shape, time.axis, array.shape[time.axis]))
        given = [arrays[name] for name in types]
        bound: dict[Symbol, Size] = {s: given[i].shape[axis] for s, (i, axis) in bare_symbols(types.values()).items()}
        if with_sizes(tuple(types.values()), bound) != tuple(map(type_of, given)):
            got = describe({name: type_of(array) for name, array in arrays.items()})
            raise ShapeError(f"the stream takes {describe(self.ports)}, but got {got}.")
        return bound

    def require_length(self, total: int, free: Mapping[Symbol, Size], *, ended: bool) -> None:
        """Raises what the offline model would. Until the end, only a signal that is too long is known to be wrong."""
        if not ended and (self.step.most is None or total <= self.step.most):
            return
        values = {**free, self.step.total: total}
        for check in self.step.checks:
            margin = sizes.substitute(check.attrs["margin"], values)
            if isinstance(margin, int) and (margin < 0 or (ended and margin and check.attrs["zero"])):
                raise with_sizes(check.attrs["complaint"], values).error(check.origin)


def _along(model: Model, axis: Axis) -> tuple[Variant, Sequence[Symbol]]:
    """The model's graph, and the free sizes in it that stream."""
    variants = definition_of(model).variants
    if isinstance(variants, Boundary):
        raise UnsupportedError(f"only a model of plain tensors streams, but got {model}.")
    if isinstance(axis, str):
        variant = variants.for_all_inputs()
        free = list(bare_symbols(variant.graph.input_types))
        if not (found := [symbol for symbol in free if symbol.name == axis]):
            close = "".join(f" Is it {quoted(name)}?" for name in get_close_matches(axis, map(str, free), 1))
            raise ArgumentError(
                f"no input has a free size {quoted(axis)}.{close}\n  The model takes {describe(model.inputs)}."
            )
        return variant, found
    places = _places(model, axis)
    types = [port for port in model.inputs.values() if isinstance(port, TensorType)]
    if len(types) < len(model.inputs):
        raise UnsupportedError(f"to stream, each input needs a rank, but got {describe(model.inputs)}. See plait.load.")
    if fixed := [(i, axis) for i, axis in places if isinstance(types[i].shape[axis], int)]:
        # A file that was exported at one length may well serve any.
        for i, at in fixed:
            types[i] = TensorType(types[i].dtype, replaced(types[i].shape, at, Symbol("time")))
        variant = variants._build(types, {})
    else:
        variant = variants.for_all_inputs()
    lengths = [variant.graph.input_types[i].shape[at] for i, at in places]
    if any(isinstance(length, int) for length in lengths):
        raise UnsupportedError(f"the model needs fixed lengths, {lengths}, along the axes that are to stream.")
    return variant, sizes.in_order(sizes.symbols_in(lengths))


def _places(model: Model, axes: Mapping[str, int]) -> list[tuple[int, int]]:
    if not isinstance(axes, Mapping) or not axes:
        raise ArgumentError(f"axis must be the name of a free size, or a dict from input to axis, but got {axes!r}.")
    places: list[tuple[int, int]] = []
    for name, axis in axes.items():
        ndim = len(model.inputs[name].shape or ()) if name in model.inputs else 0
        if not isinstance(axis, Integral) or not -ndim <= axis < ndim:
            raise ArgumentError(
                f"input {quoted(str(name))} has no axis {axis!r}. The model takes {describe(model.inputs)}."
            )
        places.append((list(model.inputs).index(name), int(axis) % ndim))
    return places
