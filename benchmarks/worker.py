"""Measures one engine on one model, in a process of its own: a spinning pool would slow the next engine.

It imports little, since its start and its memory are part of the measurement.
"""

import json
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.accuracy import COSINE_TOLERANCE, TOLERANCES, cosine_error, relative_error
from benchmarks.engines import ENGINES, load_file
from benchmarks.timing import times

WARM_UP_SECONDS = 0.3
TIMED_SECONDS = 1.5

INPUTS_FILE, EXPECTED_FILE, MEASUREMENT_FILE = "inputs.npz", "expected.npz", "measurement.json"
#: It stands for an engine too: plait, when it loads that file.
COMPILED_FILE = "model.plait"


class Measurement(NamedTuple):
    error: float
    #: None if the outputs were wrong: those are not timed.
    median_seconds: float | None
    first_result_seconds: float
    #: The same in the first round, when plait's cache is empty.
    cold_seconds: float
    peak_bytes: int


def measure(
    engine: str, model: Path, threads: int, folder: Path, started: float, quantized: bool, precision: str, timed: bool
) -> Measurement:
    """`started` is the time, on the system's monotonic clock, just before this process was made."""
    inputs = dict(np.load(folder / INPUTS_FILE))
    run = load_file(folder / engine, threads) if engine == COMPILED_FILE else ENGINES[engine](model, threads, precision)
    outputs = run(inputs)
    first_result = time.monotonic() - started
    compare, tolerance = (cosine_error, COSINE_TOLERANCE) if quantized else (relative_error, TOLERANCES[precision])
    error = compare(outputs, list(np.load(folder / EXPECTED_FILE).values()))
    median = None
    if error <= tolerance and timed:
        times(lambda: run(inputs), WARM_UP_SECONDS, 1)
        median = statistics.median(times(lambda: run(inputs), TIMED_SECONDS))
    return Measurement(error, median, first_result, first_result, peak_bytes())


def peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would count the parent's peak too, since it survives exec.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


if __name__ == "__main__":
    engine, model, threads, folder, started, quantized, precision, timed = sys.argv[1:]
    measurement = measure(
        engine, Path(model), int(threads), Path(folder), float(started), quantized == "True", precision, timed == "True"
    )
    Path(folder, MEASUREMENT_FILE).write_text(json.dumps(measurement))
