"""Runs the engines in turn on one model, and keeps the best of each."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.cases import Race
from benchmarks.engines import ENGINES, load_reference
from benchmarks.worker import EXPECTED_FILE, INPUTS_FILE, MEASUREMENT_FILE, Measurement

#: By engine; None for one whose process failed.
Results = dict[str, Measurement | None]


def run_race(race: Race, threads: int, rounds: int, precision: str) -> Results:
    model = race.source.path()
    inputs = race.make_inputs(*race.arguments)
    history: dict[str, list[Measurement | None]] = {engine: [] for engine in ENGINES}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        np.savez(folder / INPUTS_FILE, **inputs)
        np.savez(folder / EXPECTED_FILE, *load_reference(race.reference, model)(inputs))
        # The engines alternate, so that a drift in the machine's speed falls on all of them.
        for _ in range(rounds):
            for engine, measurements in history.items():
                if all(map(was_timed, measurements)):
                    measurements.append(_measure(engine, model, threads, folder, race.quantized, precision))
    return {engine: _best(measurements) for engine, measurements in history.items()}


def was_timed(measurement: Measurement | None) -> bool:
    return measurement is not None and measurement.median_seconds is not None


def _measure(
    engine: str, model: Path, threads: int, folder: Path, quantized: bool, precision: str
) -> Measurement | None:
    arguments = map(str, [engine, model, threads, folder, time.monotonic(), quantized, precision])
    command = [sys.executable, "-m", "benchmarks.worker", *arguments]
    environment = os.environ | {"PLAIT_CACHE_DIR": str(folder / "cache")}
    if status := subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, stdout=sys.stderr).returncode:
        print(f"{engine} failed on {model.name}, with status {status}.", file=sys.stderr)
        return None
    return Measurement(*json.loads((folder / MEASUREMENT_FILE).read_text()))


def _best(measurements: list[Measurement | None]) -> Measurement | None:
    """The least times and memory, but the worst error. One bad round, always the last, spoils them all."""
    if not was_timed(measurements[-1]):
        return measurements[-1]
    errors, *costs = zip(*measurements, strict=True)
    return Measurement(max(errors), *map(min, costs))._replace(cold_seconds=measurements[0].cold_seconds)
