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
    history: dict[str, list[Measurement | None]] = {engine: [] for engine in ENGINES}
    with tempfile.TemporaryDirectory() as scratch:
        prepare(race, folder := Path(scratch))
        # The engines alternate, so that a drift in the machine's speed falls on all of them.
        for _ in range(rounds):
            for engine, measurements in history.items():
                if all(map(was_timed, measurements)):
                    measurements.append(measured(engine, race, threads, folder, precision))
    return {engine: _best(measurements) for engine, measurements in history.items()}


def was_timed(measurement: Measurement | None) -> bool:
    return measurement is not None and measurement.median_seconds is not None


def prepare(race: Race, folder: Path) -> None:
    np.savez(folder / INPUTS_FILE, **(inputs := race.make_inputs(*race.arguments)))
    np.savez(folder / EXPECTED_FILE, *load_reference(race.reference, race.source.path())(inputs))


def measured(
    engine: str, race: Race, threads: int, folder: Path, precision: str = "float32", *, timed: bool = True
) -> Measurement | None:
    """In a new process. Without `timed`, it runs the model only once."""
    model = race.source.path()
    arguments = map(str, [engine, model, threads, folder, time.monotonic(), race.quantized, precision, timed])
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
