"""When a signal that uses the length may be read. A step knows only how much input has come so far."""

from bisect import bisect_left
from dataclasses import replace
from fractions import Fraction

from plait.ir.graph import Value
from plait.transforms.streaming.probing import Probe
from plait.transforms.streaming.signals import Signal, refusal
from plait.transforms.streaming.step import Step

_DEPENDS = "it depends on the length of the whole signal"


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
    return replace(signal, times=times, ready=ready, uses_length=False)
