"""Timing calls side by side in one process."""

import statistics
import time
from collections.abc import Callable

ROUNDS, LEAST_RUNS = 5, 5


def times(action: Callable[[], object], seconds: float, least_runs: int = LEAST_RUNS) -> list[float]:
    found: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(found) < least_runs:
        action()
        found.append(time.perf_counter() - start)
    return found


def best_medians(*actions: Callable[[], object], seconds: float) -> list[float]:
    """Each action's best median time. They alternate, so that a drift in the machine's speed falls on all."""
    rounds = [[statistics.median(times(action, seconds)) for action in actions] for _ in range(ROUNDS)]
    return [min(column) for column in zip(*rounds, strict=True)]
