"""Gathers along time, whose indices follow from positions: resizing, and padding by reflection or repetition."""

import math
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from plait import ops
from plait.errors import UnsupportedError
from plait.ir.graph import Node, Value
from plait.ops import Complaint, Tensor
from plait.ops.axes import touched
from plait.ops.checks import GREATEST_SIZE
from plait.transforms.streaming.elements import Elements
from plait.transforms.streaming.polyhedra import Affine, Case, TooManyCasesError, cases
from plait.transforms.streaming.probing import Probe
from plait.transforms.streaming.signals import Frames, Signal, Time, derived, plain_time, refusal
from plait.transforms.streaming.step import Step

# Most of a year of audio samples. A proof that goes so far spares the steps their check.
_ENDLESS = 1 << 40


def gather(step: Step, probe: Probe, node: Node, x: Signal, indices: Signal) -> Signal:
    """Frames picked by position, as in resizing and in padding by reflection."""
    (axis,) = touched(node.attrs["axes"])
    if indices.has_data or not indices.times:
        raise refusal("it may pick any frame")
    source, time = plain_time(x, axis), plain_time(indices, axis)
    ratio = source.rate / time.rate
    picks = probe.unrepeated(node.operands[1])
    ahead, back, opening = reach = probe.once(_reach, picks, axis, ratio, probe.long_enough([time], step.needs.chunk))

    def read(frames: Frames) -> Tensor:
        first = frames.first * ratio.numerator // ratio.denominator - back
        inner = Frames(first, step.count(source.rate) - source.delay - first)
        # Frames outside the signal may name any index.
        places = ops.clip(indices.read(frames) - step.position(source, inner), 0, inner.count - 1)
        return ops.gather(x.read(inner), places, axis)

    # The newest frame of a step lies one before a position at which the two sides are level.
    delay = max(math.floor((source.delay + ahead) / ratio), time.delay)
    y = derived([x, indices], [step.time(axis, time.length, delay)], read)
    if (horizon := probe.once(_horizon, picks, axis, ratio, reach)) >= min(probe.most or _ENDLESS, _ENDLESS):
        step.limit(horizon, "it is known to pick only the frames that the stream keeps")
    else:
        _check_reach(step, indices, y.time, ratio, reach)
    return replace(y, ready=max(y.ready, (source.delay + opening) / source.rate))


class _Reach(NamedTuple):
    """How far a gather looks ahead once it is under way, how far back, and how many frames its start needs."""

    ahead: Fraction
    back: int
    opening: int


def _reach(probe: Probe, indices: Value, axis: int, ratio: Fraction, length: int) -> _Reach:
    found = np.moveaxis(probe(indices, length), axis, 0)
    found = found.reshape(len(found), -1)
    level = np.arange(len(found)) * ratio.numerator
    leads, lags = found.max(1) * ratio.denominator - level, level - found.min(1) * ratio.denominator
    quarter = len(found) // 4
    steady = leads[quarter:-quarter].max()
    opening = int(found[leads > steady].max(initial=-1)) + 1
    if max(abs(steady), lags.max(), opening * ratio.denominator) >= quarter * ratio.numerator:
        raise refusal("the frames that it picks do not stay near their own")
    back = math.ceil(lags.max() / ratio.denominator) + opening + 1
    return _Reach(Fraction(int(steady), ratio.denominator), back, opening)


def _horizon(probe: Probe, indices: Value, axis: int, ratio: Fraction, reach: _Reach) -> int:
    """The longest input for which the indices can be proved to stay within reach."""

    def execute(case: Case) -> Affine | None:
        elements = Elements.of_any_signal(probe.facts, case)
        index = elements.any_index(indices.type.shape)
        picked, level = elements.at(indices, index), index[axis] * ratio
        has_come = case.decide(level + reach.ahead - picked) or not case.decide(picked - reach.opening)
        is_kept = case.decide(picked + reach.back - case.floor(level))
        return None if has_come and is_kept else elements.length

    try:
        failures = [region.bounds(length)[0] for region, length in cases(execute) if length]
    except TooManyCasesError:
        return 0
    return math.ceil(min([GREATEST_SIZE + 1, *failures])) - 1


def _check_reach(step: Step, indices: Signal, time: Time, ratio: Fraction, reach: _Reach) -> None:
    """Has each step check the indices of the newest frames."""
    frames = Frames(-time.delay, step.count(time.rate))
    picked = indices.read(frames)
    level = step.positions(time, frames, picked.ndim, time.axis) * ratio.numerator
    lead = picked * ratio.denominator - level
    is_late = (lead > int(reach.ahead * ratio.denominator)) & (picked >= reach.opening)
    is_gone = picked < level // ratio.denominator - reach.back
    is_ready = ops.asarray(step.length) >= math.ceil(indices.ready)
    need = f"indices that stay as near to their own frames as at the start: {reach.back} back and {reach.ahead} ahead"
    got = ("one that strays within the first", step.length, "frames. Run the model offline")
    complaint = Complaint("to stream, a gather", need, (got,), UnsupportedError)
    step.forbid(step.masked(is_late | is_gone, time, frames, False) & is_ready, complaint)
