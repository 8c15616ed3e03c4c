"""One step of a stream while it is traced: its clock, its state, and the history that it keeps of each signal."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

from plait import ops
from plait.errors import UnsupportedError
from plait.ir import dtypes, sizes
from plait.ir.graph import Origin, TensorType
from plait.ir.sizes import Atom, Maximum, Quotient, Size, Symbol
from plait.ops import Complaint, Tensor
from plait.ops.axes import replaced
from plait.ops.checks import GREATEST_SIZE
from plait.ops.origins import current_origin, originating
from plait.ops.shapes import inverse
from plait.ops.tracing import Trace
from plait.transforms.streaming.signals import Frames, Signal, Time, plain_time, refusal

#: So many chunks in that no length is still held up by a minimum or a maximum.
FAR = 1 << 24


def far_in(size: Size, total: Symbol) -> Size:
    """A size as it is for long signals, with each minimum and maximum decided."""

    def decided(atom: Atom) -> Size | None:
        if not isinstance(atom, Maximum) or atom.symbols != {total}:
            return None
        return far_in(max(atom.choices, key=lambda choice: sizes.substitute(choice, {total: FAR})), total)

    return sizes.with_atoms(size, decided)


class History(NamedTuple):
    frames: int = 0
    #: Whether the frames of the earlier chunks are kept too, up to `Needs.most_kept`.
    grows: bool = False


@dataclass
class Needs:
    """What one attempt at tracing a step has found out for the next, which is made until nothing is new."""

    chunk: int
    #: By the order in which signals are stored.
    histories: dict[int, History] = field(default_factory=dict)
    #: How many chunks a growing history holds at most. None is all.
    most_kept: int | None = 0


class FinerRateError(Exception):
    """The chunk has had to grow, so that it holds a whole number of frames of every signal."""


class Step:
    """`total` stands for the length of the whole input, of which the step takes `chunks` chunks."""

    def __init__(self, trace: Trace, total: Symbol, chunks: Size, needs: Needs) -> None:
        self.input, self.total, self._chunks, self.needs = trace.input, total, chunks, needs
        self._numbers = itertools.count()
        self.is_settled = True
        #: The tensor that comes into the step and the one that leaves it, for all that is carried over.
        self.state: list[tuple[Tensor, Tensor]] = []
        #: The signals whose last frames some result waits for.
        self.awaited: list[Time] = []
        #: The keys that the attention being traced looks at.
        self.keys: Frames | None = None
        #: The state that serves only for checks. It comes after the rest.
        self.watched: list[tuple[Tensor, Tensor]] = []
        self._demands: list[tuple[Size | Tensor, Complaint, Origin]] = []
        self._horizon = GREATEST_SIZE
        self._elapsed, self._grows = Symbol("elapsed"), False
        #: In chunks: the longest window of a growing cache, or None for no end, and the most fixed history beside one.
        self._window: int | None = 0
        self._slack = 0

        counter, frames = TensorType(dtypes.int64, ()), chunks * needs.chunk
        #: How many of the step's input frames lie past the end of the signal.
        self.padding = trace.input(counter)
        self.now = ops.as_size(self.carry(counter, lambda old: old + frames)[0], "now")
        self.length = ops.as_size(self.carry(counter, lambda old: old + frames - self.padding)[1], "length")

    def carry(self, type: TensorType, update: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """The old and the new value of a piece of state, which starts as zeros."""
        old = self.input(type)
        self.state.append((old, update(old)))
        return self.state[-1]

    def is_timed(self, size: Size) -> bool:
        return self.total in sizes.symbols_in([size])

    def so_far(self, size: Size) -> Size:
        """A size as it would be if the signal ended here."""
        return sizes.substitute(size, {self.total: self.length})

    def per_chunk(self, rate: Fraction) -> int:
        if (frames := rate * self.needs.chunk).denominator != 1:
            self.needs.chunk *= frames.denominator
            raise FinerRateError
        return int(frames)

    def count(self, rate: Fraction) -> Size:
        return self._chunks * self.per_chunk(rate)

    def kept_before(self, rate: Fraction, window: int | None = 0) -> Size:
        """How many frames a growing history holds: all those of the earlier steps, or at least `window`."""
        per_chunk = self.per_chunk(rate)
        if window is None or self._window is None:
            self._window = None
        else:
            self._window = max(self._window, math.ceil(window / per_chunk))
        if not self._grows:
            self._grows = True
            self.carry(TensorType(dtypes.bool_, (self._elapsed, 0)), self._later)
        return self._elapsed * per_chunk

    def _later(self, ruler: Tensor) -> Tensor:
        return self._trimmed(ops.pad(ruler, {0: ops.Padding(high=self._chunks)}), 0, 1)

    def _trimmed(self, grown: Tensor, axis: int, per_chunk: int) -> Tensor:
        if self.needs.most_kept is None:
            return grown
        kept = sizes.minimum(self._elapsed + self._chunks, self.needs.most_kept) * per_chunk
        return ops.strided_slice(grown, {axis: ops.Span(grown.shape[axis] - kept, kept)})

    def running_maximum(self, x: Tensor) -> Tensor:
        """The greatest element that `x` has had in any step so far, or zero if that is greater, in float64."""
        old = self.input(TensorType(dtypes.float64, ()))
        self.watched.append((old, new := ops.maximum(old, ops.max(x).astype(dtypes.float64))))
        return new

    def require(self, margin: Size, complaint: Complaint) -> None:
        """The step fails unless `margin` is at least zero."""
        self._demands.append((margin, complaint, current_origin()))

    def forbid(self, faults: Tensor, complaint: Complaint) -> None:
        """The step fails if any element of `faults` is true."""
        self._demands.append((ops.max(faults.astype(dtypes.int32)), complaint, current_origin()))

    def limit(self, horizon: int, reason: str) -> None:
        """The step fails once the input is longer than something has been proved for."""
        if horizon < self._horizon:
            self._horizon = horizon
            need = f"a signal of at most {horizon:,} frames, for which {reason}"
            got = ("one of", self.length, "or more. Reset the stream sooner, or run the model offline")
            self.require(horizon - self.length, Complaint("the stream", need, (got,), UnsupportedError))

    def finish(self, *, for_export: bool) -> None:
        """Makes the checks. They come last, because a plan cannot fuse across one that reads data."""
        most_kept = None if self._window is None else self._window + self._slack
        if self._grows and most_kept != self.needs.most_kept:
            self.needs.most_kept, self.is_settled = most_kept, False
        self.state += self.watched
        failures = []
        for demand, complaint, origin in self._demands:
            with originating(origin):
                margin = -ops.as_size(demand, "faults") if isinstance(demand, Tensor) else demand
                ops.require_at_most(0, margin, complaint)
            if not sizes.never_negative(margin):
                failures.append(ops.asarray(margin) < 0)
        if failures and for_export:
            # ONNX has no assertions, but its runtimes refuse an index that is out of range.
            zero = ops.checked(reduce(ops.bitwise_or, failures).astype(dtypes.int64), 1)
            old_count, new_count = self.state[0]
            self.state[0] = old_count, new_count + zero

    def position(self, time: Time, frames: Frames) -> Size:
        return self.now // self.needs.chunk * self.per_chunk(time.rate) + frames.first

    def positions(self, time: Time, frames: Frames, ndim: int = 1, axis: int = 0) -> Tensor:
        """Where each frame lies in the whole signal, shaped to broadcast."""
        places = ops.iota(frames.count) + self.position(time, frames)
        return ops.reshape(places, replaced((1,) * ndim, axis, frames.count))

    def masked(self, x: Tensor, time: Time, frames: Frames, fill: object, *, ends: str = "both") -> Tensor:
        """`x` with `fill` in the frames that lie outside the signal, at the "start", the "end" or "both"."""
        split, axis = time.apart(x, frames.count)
        places = self.positions(time, frames, split.ndim, axis)
        started, unfinished = places >= 0, places < self.so_far(time.length)
        inside = {"start": started, "end": unfinished, "both": started & unfinished}[ends]
        return ops.reshape(ops.where(inside, split, ops.asarray(fill, x.dtype)), x.shape)

    def time(self, axis: int, length: Size, delay: int | None = None) -> Time:
        """An axis of a given length. No frame is known before it is certain to exist."""
        if sizes.symbols_in([length]) != {self.total} or (rate := self._rate(length)) <= 0:
            raise refusal(f"a length of {length} does not grow steadily with {self.total} alone")
        overrun = FAR * self.per_chunk(rate) - int(sizes.substitute(length, {self.total: FAR * self.needs.chunk}))
        return Time(axis, length, rate, overrun if delay is None else max(delay, overrun))

    def _rate(self, size: Size) -> Fraction:
        rate = Fraction(0)
        for monomial, coefficient in sizes.terms_of(size).items():
            match monomial:
                case ():
                    continue
                case (Symbol(),):
                    part = Fraction(1)
                case (Quotient(divisor=int(divisor)) as quotient,):
                    self.per_chunk(part := self._rate(quotient.numerator) / divisor)
                case (Maximum() as greater,):
                    part = max(map(self._rate, greater.choices))
                case _:
                    raise refusal(f"a length of {size} does not grow steadily with {self.total}")
            rate += coefficient * part
        return rate

    def least_delay(self, signal: Signal, time: Time) -> int:
        """The delay at which its first frame comes in a step, and comes no sooner than it is right."""
        return max(math.ceil(signal.ready * time.rate) - 1, 0)

    def newest(self, signal: Signal, time: Time) -> Frames:
        return Frames(-max(time.delay, self.least_delay(signal, time)), self.count(time.rate))

    def advance(self, signal: Signal) -> tuple[Time, Frames, Tensor]:
        """The frames that are new in this step. Over all steps, each frame comes once."""
        if signal.lag is not None:
            raise refusal("each frame would need something that is known only at the end of the signal")
        frames = self.newest(signal, signal.time)
        time = signal.time._replace(delay=-int(frames.first))
        return time, frames, signal.read(frames)

    def advance_along(self, signal: Signal, axis: int) -> tuple[Time, Frames, Tensor]:
        plain_time(signal, axis)
        return self.advance(signal)

    def stored(self, signal: Signal) -> Signal:
        """The signal computed once a frame, with as much history as its readers turn out to need."""
        (time, frames, new), number = self.advance(signal), next(self._numbers)
        history = self.needs.histories.get(number, History())
        joined, kept = self._with_history(time, new, frames.count, history)

        def read(wanted: Frames) -> Tensor:
            back = frames.first - wanted.first
            steady = int(sizes.substitute(back, {self._elapsed: 0}))
            known = self.needs.histories.get(number, History())
            self.needs.histories[number] = History(max(known.frames, steady), known.grows or back != steady)
            if self.needs.histories[number] != history:
                self.is_settled = False
                return ops.full(replaced(new.shape, time.axis, time.extent(wanted)), 0, new.dtype)
            if wanted == frames:
                return new
            return time.cut(joined, kept + frames.count, kept - back, wanted.count)

        return replace(signal, times=(time,), read=read)

    def _with_history(self, time: Time, new: Tensor, count: Size, history: History) -> tuple[Tensor, Size]:
        """The new frames after the old ones, and how many old ones those are."""
        if history == History():
            return new, 0
        split, axis = time.apart(new, count)
        # Convolutions are NHWC. History that lies so too needs no transposing.
        order = [0, *range(2, split.ndim), 1] if axis >= 2 else list(range(split.ndim))
        turned, axis = ops.permute_dims(split, order), order.index(axis)
        held = self.kept_before(time.rate) if history.grows else history.frames
        old = self.input(TensorType(new.dtype, replaced(turned.shape, axis, held)))
        joined = ops.concat([old, turned], axis)
        if history.grows:
            per_chunk = self.per_chunk(time.rate)
            self.state.append((old, self._trimmed(joined, axis, per_chunk)))
            # The zeros that go before it must lie outside every window.
            self._slack = max(self._slack, math.ceil(history.frames / per_chunk))
            joined, held = ops.pad(joined, {axis: ops.Padding(history.frames)}), held + history.frames
        else:
            self.state.append((old, ops.strided_slice(joined, {axis: ops.Span(count, held)})))
        shape = replaced(new.shape, time.axis, time.extent(Frames(0, held + count)))
        return ops.reshape(ops.permute_dims(joined, inverse(order)), shape), held
