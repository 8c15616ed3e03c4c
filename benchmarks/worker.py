"""Measures one engine on one model, in a process of its own: a spinning pool would slow the next engine.

It imports little, since its start and its memory are part of the measurement.
"""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.accuracy import TOLERANCE, relative_error
from benchmarks.engines import ENGINES

WARM_UP_SECONDS = 0.3
TIMED_SECONDS = 1.5
LEAST_RUNS = 5

INPUTS_FILE, EXPECTED_FILE, MEASUREMENT_FILE = "inputs.npz", "expected.npz", "measurement.json"


class Measurement(NamedTuple):
    error: float
    #: None if the outputs were wrong: those are not timed.
    median_seconds: float | None
    first_result_seconds: float
    peak_bytes: int


def measure(engine: str, model: Path, threads: int, folder: Path, started: float) -> Measurement:
    """`started` is the time, on the system's monotonic clock, just before this process was made."""
    inputs = dict(np.load(folder / INPUTS_FILE))
    run = ENGINES[engine](model, threads)
    outputs = run(inputs)
    first_result = time.monotonic() - started
    error = relative_error(outputs, list(np.load(folder / EXPECTED_FILE).values()))
    median = None
    if error <= TOLERANCE:
        _times(lambda: run(inputs), WARM_UP_SECONDS, 1)
        median = statistics.median(_times(lambda: run(inputs), TIMED_SECONDS, LEAST_RUNS))
    return Measurement(error, median, first_result, _peak_bytes())


def _times(action: Callable[[], object], seconds: float, least_runs: int) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < least_runs:
        action()
        times.append(time.perf_counter() - start)
    return times


def _peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would count the parent's peak too, since it survives exec.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


if __name__ == "__main__":
    engine, model, threads, folder, started = sys.argv[1:]
    measurement = measure(engine, Path(model), int(threads), Path(folder), float(started))
    Path(folder, MEASUREMENT_FILE).write_text(json.dumps(measurement))
