"""When a signal that uses the length may be read. A step knows only how much input has come so far."""

import math
from bisect import bisect_left
from dataclasses import replace
from fractions import Fraction

from plait.ir.graph import Value
from plait.ops.checks import GREATEST_SIZE
from plait.transforms.streaming.elements import Elements
from plait.transforms.streaming.polyhedra import Affine, Case, TooManyCasesError, cases
from plait.transforms.streaming.probing import Probe
from plait.transforms.streaming.signals import Signal, Time, refusal
from plait.transforms.streaming.step import Step

_DEPENDS = "it depends on the length of the whole signal"
_MAY_DEPEND = "it uses the length of the whole signal, and its frames cannot be shown to stay the same as that grows"


def settled(step: Step, probe: Probe, value: Value, signal: Signal) -> Signal:
    """`signal`, with a delay and a wait at the start after which its frames are those of any longer input."""
    if all(time.uniform for time in signal.times):
        raise refusal(_DEPENDS)
    chunk = step.needs.chunk
    longest = probe.long_enough(signal.times, chunk)

    def lags(length: int) -> list[int]:
        """For each axis, the delay that would do if the input had this length."""
        final = probe.final_frames(value, length, longest, tuple(time.axis for time in signal.times))
        return [
            time.delay if count is None else max(length // chunk * step.per_chunk(time.rate) - count, time.delay)
            for time, count in zip(signal.times, final, strict=True)
        ]

    # Two lengths that are neighbours cannot both share a remainder with the longest.
    steady = longest // chunk * 3 // 4
    delays = list(map(max, lags(steady * chunk), lags(steady * chunk + 1)))
    if any(delay > steady * step.per_chunk(time.rate) // 2 for time, delay in zip(signal.times, delays, strict=True)):
        raise refusal(_DEPENDS)

    def is_long_enough(chunks: int) -> bool:
        return all(lag <= delay for lag, delay in zip(lags(chunks * chunk), delays, strict=True))

    ready = signal.ready
    if short := max((1 << i for i in range(steady.bit_length()) if not is_long_enough(1 << i)), default=0):
        enough = bisect_left(range(min(2 * short, steady)), True, short, key=is_long_enough)
        ready = max(ready, Fraction((enough - 1) * chunk + 1))
    times = tuple(time._replace(delay=delay) for time, delay in zip(signal.times, delays, strict=True))
    least_chunks = max(math.ceil(ready / chunk), 1)
    early, horizon = probe.once(_exceptions, probe.unrepeated(value), times, chunk, least_chunks, longest)
    step.limit(horizon, "the frames that it has given are known not to depend on the length")
    ready = max(ready, Fraction(early + 1)) if early else ready
    return replace(signal, times=times, ready=ready, uses_length=False)


def _exceptions(
    probe: Probe, value: Value, times: tuple[Time, ...], chunk: int, least_chunks: int, probed: int
) -> tuple[int, int]:
    """Proves that a frame, once read, is the same for any longer input, but for two kinds of exception.

    Returns the most input after which a frame is still read too early, and the longest input that the proof covers.
    """

    def execute(case: Case) -> tuple[bool, Affine, Affine]:
        whole = Elements.of_any_signal(probe.facts, case)
        chunks = case.unknown(least_chunks, GREATEST_SIZE)
        so_far = Elements(probe.facts, case, chunks * chunk, like=whole)
        case.assume(whole.length - so_far.length - 1)
        index = whole.any_index(value.type.shape)
        for time in times:
            if not time.uniform:
                case.assume(so_far.length * time.rate - time.delay - 1 - whole.frame(time, index))
        return so_far.agree(whole, value, index), so_far.length, whole.length

    early, horizon = 0, GREATEST_SIZE
    try:
        for region, (agree, so_far, whole) in cases(execute):
            if agree:
                continue
            if (shortest := math.ceil(region.bounds(whole)[0])) > probed:
                horizon = min(horizon, shortest - 1)
            elif (latest := math.floor(region.bounds(so_far)[1])) < probed:
                early = max(early, latest)
            else:
                raise refusal(_MAY_DEPEND)
    except TooManyCasesError:
        raise refusal(_MAY_DEPEND) from None
    return early, horizon
