"""Follows time through a graph, node by node, and decides which signals are stored."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial

from plait import ops
from plait.errors import UnsupportedError
from plait.ir.graph import Node, Operator, TensorType, Value, with_sizes
from plait.ops import Tensor
from plait.ops.axes import replaced
from plait.ops.checks import CHECK
from plait.ops.control import COND
from plait.ops.convolution import CONV
from plait.ops.elementwise import Elementwise
from plait.ops.gathering import TAKE
from plait.ops.linear import MATMUL
from plait.ops.loops import SCAN
from plait.ops.ordered import CUMULATIVE_SUM
from plait.ops.primitive import Primitive
from plait.ops.reductions import Reduce
from plait.ops.slicing import CONCAT, PAD, SLICE
from plait.ops.sources import IOTA
from plait.ops.tracing import apply_all
from plait.ops.windows import FOLD, UNFOLD
from plait.transforms.streaming import attention, gathers, recurrences, windows
from plait.transforms.streaming.framewise import framewise, is_framewise, mentions, timed_axes
from plait.transforms.streaming.probing import Probe
from plait.transforms.streaming.settling import settled
from plait.transforms.streaming.signals import Frames, Signal, Time, derived, fixed, refusal, streaming
from plait.transforms.streaming.step import Step

_RULES: dict[Operator, Callable[..., Signal]] = {
    PAD: windows.pad,
    CONV: windows.conv,
    UNFOLD: windows.unfold,
    FOLD: windows.overlap_add,
    CONCAT: windows.concat,
    CUMULATIVE_SUM: recurrences.cumulative_sum,
}


def _remembers(node: Node, step: Step) -> bool:
    """Whether it keeps what it reads, or picks frames by it, so that a later length could not put that right."""
    if node.op is SLICE:
        return len(timed_axes(node.result.type, step.total)) < len(timed_axes(node.operands[0].type, step.total))
    return node.op in (SCAN, CUMULATIVE_SUM, TAKE) and not is_framewise(node, step.total)


class Follower:
    def __init__(self, step: Step, probe: Probe) -> None:
        self._step, self._probe = step, probe
        self._signals: dict[Value, Signal] = {}

    def enter(self, value: Value) -> tuple[Tensor, Time | None]:
        """The step's input for one of the graph's."""
        step, axes = self._step, timed_axes(value.type, self._step.total)
        if not axes:
            self._signals[value] = fixed(x := step.input(value.type))
            return x, None
        if len(axes) > 1:
            raise UnsupportedError(f"an input of {value.type} cannot stream: time runs along several of its axes.")
        time = step.time(axes[0], value.type.shape[axes[0]], 0)
        x = step.input(TensorType(value.type.dtype, replaced(value.type.shape, time.axis, step.count(time.rate))))
        self._signals[value] = step.stored(Signal((time,), lambda frames: x, has_data=True))
        return x, time

    def leave(self, value: Value) -> tuple[Tensor, Time | None]:
        """The step's output for one of the graph's."""
        with streaming(value.node):
            if not (signal := self._settled(value)).times:
                return signal.read(), None
            if signal.time.outer != 1:
                raise refusal("its output holds several signals one after another")
            time, _, new = self._step.advance(signal)
        self._step.awaited.append(time)
        return new, time

    def follow(self, node: Node) -> None:
        step, operands = self._step, [self._signals[value] for value in node.operands]
        if node.op is CHECK and mentions(node, step.total):
            return
        if any(x.has_data for x in operands):
            operands = [self._settled(value) for value in node.operands]
        elif _remembers(node, step):
            pairs = zip(node.operands, operands, strict=True)
            operands = [self._settled(value) if x.times else x for value, x in pairs]
        if not any(x.times for x in operands) and not any(timed_axes(type, step.total) for type in node.types):
            results = self._timeless(node, operands)
        elif is_framewise(node, step.total):
            results = framewise(step, node, operands)
        else:
            results = self._along_time(node, operands)
        self._signals.update(zip(node.results, (self._kept(node, y) for y in results), strict=True))
        self._probe.length_users.update(value for value in node.results if self._signals[value].uses_length)

    def _timeless(self, node: Node, operands: Sequence[Signal]) -> list[Signal]:
        step = self._step
        uses_length = mentions(node, step.total)
        if node.op.binds_sizes and node.op is not COND and any(x.has_data or x.uses_length for x in operands):
            raise refusal("it computes a size from the signal, or from its length by more than whole-number arithmetic")
        attrs = {name: with_sizes(attr, {step.total: step.length}) for name, attr in node.attrs.items()}
        tensors = apply_all(node.op, [x.read() for x in operands], attrs if uses_length else node.attrs)
        sources = [*operands, Signal((), lambda: tensors[0], uses_length=uses_length)]
        return [derived(sources, [], partial(tensors.__getitem__, i)) for i in range(len(tensors))]

    def _along_time(self, node: Node, operands: Sequence[Signal]) -> list[Signal]:
        step, op = self._step, node.op
        if op is SCAN:
            return recurrences.scan(step, node, *operands)
        if op is IOTA:
            time = step.time(0, node.attrs["length"])
            return [Signal((time,), partial(step.positions, time))]
        if op is SLICE and not any(node.attrs["axes"][time.axis] for time in operands[0].times):
            return [windows.table(step, node, *operands)]
        if op is SLICE:
            grows = step.is_timed(node.result.type.shape[operands[0].time.axis])
            return [(windows.thinned if grows else recurrences.held)(step, node, *operands)]
        if op is TAKE:
            return [gathers.gather(step, self._probe, node, *operands)]
        if op is MATMUL:
            return [attention.attend(step, self._probe, self._signals, node, *operands)]
        if op in (attention.SOFTMAX, ops.max):
            return [attention.over_keys(step, node, *operands)]
        if op in _RULES:
            return [_RULES[op](step, node, *operands)]
        raise refusal("it reduces over all of time" if isinstance(op, Reduce) else "it needs the whole signal")

    def _kept(self, node: Node, signal: Signal) -> Signal:
        """What costs arithmetic is stored. Views, and what follows from positions, are made again for each reader."""
        step, op = self._step, node.op
        if len(signal.times) == 1 and not signal.uses_keys and not signal.time.uniform:
            is_view = isinstance(op, Primitive) and op.moves_only
            # Storing would hold back frames that run ahead of the input, as they do between a padding and its window.
            is_early = isinstance(op, Elementwise) and signal.time.delay < step.least_delay(signal, signal.time)
            if op in (SCAN, CUMULATIVE_SUM) or (signal.has_data and not is_view and not is_early):
                return step.stored(signal)

        @cache
        def read(keys: Frames | None, *frames: Frames) -> Tensor:
            with streaming(node):
                return signal.read(*frames)

        return replace(signal, read=lambda *frames: read(step.keys, *frames))

    def _settled(self, value: Value) -> Signal:
        """A signal that uses the length, such as the indices of a resize, waits until more input cannot change it."""
        signal = self._signals[value]
        if signal.uses_length and not signal.times:
            return replace(signal, lag=signal.lag or Fraction(0))
        if signal.has_data or not signal.uses_length:
            return signal
        return settled(self._step, self._probe, value, signal)
