"""What it costs a native loop to heed signals, and how soon it does so."""

import signal
import time
import timeit
from collections.abc import Callable
from contextlib import suppress
from unittest import mock

import numpy as np

import plait
from benchmarks.report import table
from plait.backends.cpu import building
from plait.backends.cpu.driver import Driver

ROUNDS, SIGNAL_AFTER = 15, 0.02


def counter(*, heeds_signals: bool) -> Callable[[np.ndarray], object]:
    """The cheapest loop that there is, so the one in which the cost shows most."""
    count = plait.jit(lambda end: plait.while_loop(lambda i: i < end, lambda i: i + 1, plait.zeros_like(end)))

    def driver(*args: object, **options: bool) -> Driver:
        return Driver(*args, **options | {"heeds_signals": heeds_signals})

    with mock.patch.object(building, "Driver", driver), mock.patch.dict("os.environ", PLAIT_CACHE_DIR=""):
        count(np.array(1))
    return count


def nanoseconds(counters: list[Callable[[np.ndarray], object]], turns: int, calls: int) -> list[float]:
    end = np.array(turns)
    rounds = [
        [timeit.timeit(lambda count=count: count(end), number=calls) for count in counters] for _ in range(ROUNDS)
    ]
    return list(np.min(rounds, axis=0) / calls * 1e9)


def delay(count: Callable[[np.ndarray], object], after: float) -> float:
    started = time.perf_counter()
    with suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, after)
        count(np.array(2**62))
    return time.perf_counter() - started - after


def main() -> None:
    counters = [counter(heeds_signals=heeds) for heeds in (False, True)]
    rows = [
        ["a call of 10 turns", *(f"{time:.0f}" for time in nanoseconds(counters, 10, 5000))],
        ["one of 30 million turns", *(f"{time / 3e7:.2f}" for time in nanoseconds(counters, 30_000_000, 1))],
    ]
    print(table(["nanoseconds", "deaf", "heeding signals"], rows))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    longest = max(delay(counters[1], SIGNAL_AFTER + 0.007 * i) for i in range(ROUNDS))
    print(f"\nThe longest of {ROUNDS} waits for KeyboardInterrupt was {longest * 1e3:.0f} ms.")


if __name__ == "__main__":
    main()
