"""What streaming knows about each value: where time runs in it, how fast, and how late its frames come."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

from plait import ops
from plait.errors import UnsupportedError
from plait.ir.graph import Node
from plait.ir.sizes import Size
from plait.ops import Tensor
from plait.ops.axes import replaced
from plait.ops.origins import current_origin, originating

_operator = ContextVar("operator", default="the operator")


class Frames(NamedTuple):
    """A stretch of a value's frames. `first` counts from the one that is level with the start of the step."""

    first: Size
    count: Size  # type: ignore[assignment]

    def moved(self, by: Size) -> "Frames":
        return Frames(self.first + by, self.count)


class Time(NamedTuple):
    """An axis along which time runs. A reshape may have merged it with `outer` and `inner` other elements."""

    axis: int
    #: How many frames the whole signal has, and how many come for each frame of the input.
    length: Size
    rate: Fraction
    #: How many frames the newest that can be known lags behind the input.
    delay: int
    outer: Size = 1
    inner: Size = 1
    #: Whether all frames are alike, as after a broadcast. Such an axis takes on the form of any that it meets.
    uniform: bool = False

    def extent(self, frames: Frames) -> Size:
        return self.outer * frames.count * self.inner

    def apart(self, x: Tensor, count: Size) -> tuple[Tensor, int]:
        """`x`, which holds `count` frames, with time on an axis of its own, and that axis."""
        before, after = ([] if size == 1 else [size] for size in (self.outer, self.inner))
        shape = (*x.shape[: self.axis], *before, count, *after, *x.shape[self.axis + 1 :])
        return ops.reshape(x, shape), self.axis + len(before)

    def cut(self, x: Tensor, count: Size, start: Size, kept: Size) -> Tensor:
        split, axis = self.apart(x, count)
        part = ops.strided_slice(split, {axis: ops.Span(start, kept)})
        return ops.reshape(part, replaced(x.shape, self.axis, self.outer * kept * self.inner))


@dataclass(frozen=True, eq=False)
class Signal:
    """A value of the offline graph, as one step of the stream sees it."""

    #: None for a value that time does not run through, and two for the scores of attention.
    times: tuple[Time, ...]
    #: Builds the given frames along each of `times`. Those before the start or past the end may hold anything.
    read: Callable[..., Tensor]
    #: How many input frames must have come before its first frames are right.
    ready: Fraction = Fraction(0)
    #: If it is right only once the signal has ended, how many input frames later.
    lag: Fraction | None = None
    has_data: bool = False
    #: Whether it uses the signal's length, of which a step knows only how much has come so far.
    uses_length: bool = False
    #: Whether it has been reduced along the keys of an attention, and so has a meaning only there.
    uses_keys: bool = False
    #: Whether it follows from the weights of an attention that has not yet met its values.
    uses_weights: bool = False

    @property
    def time(self) -> Time:
        if len(self.times) != 1:
            raise refusal("it relates every frame to every other, and is not causal or windowed attention")
        return self.times[0]

    def with_time(self, read: Callable[..., Tensor] | None = None, **changes: object) -> "Signal":
        return replace(self, times=(self.time._replace(**changes),), read=read or self.read)  # type: ignore[arg-type]


def fixed(tensor: Tensor) -> Signal:
    return Signal((), lambda: tensor)


def derived(sources: Sequence[Signal], times: Sequence[Time], read: Callable[..., Tensor]) -> Signal:
    return Signal(
        tuple(times),
        read,
        ready=max((source.ready for source in sources), default=Fraction(0)),
        lag=max((source.lag for source in sources if source.lag is not None), default=None),
        has_data=any(source.has_data for source in sources),
        uses_length=any(source.uses_length for source in sources),
        uses_keys=any(source.uses_keys for source in sources),
        uses_weights=any(source.uses_weights for source in sources),
    )


def plain_time(signal: Signal, axis: int) -> Time:
    """The time of a signal that an operator goes along."""
    if (signal.time.axis, signal.time.outer, signal.time.inner) != (axis, 1, 1):
        raise refusal("it goes along an axis in which time has been merged with another")
    return signal.time


def whole_number(size: Size, what: str) -> int:
    if not isinstance(size, int):
        raise refusal(f"{what} is {size}, not a fixed number")
    return size


@contextmanager
def streaming(node: Node) -> Iterator[None]:
    """Attributes to `node` what is built inside, and what is refused."""
    token = _operator.set(node.op.name)
    try:
        with originating(node.origin):
            yield
    finally:
        _operator.reset(token)


def refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"{_operator.get()} {current_origin()} cannot stream:\n  {reason}.")
