"""What a process costs over time: memory across a thousand input sizes, and the processor when idle (Linux)."""

import mmap
import time
from pathlib import Path

import numpy as np

import plait
from benchmarks.cases import SILERO
from benchmarks.inputs import voice

SIZES, IDLE_SECONDS = 1000, 3


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def main() -> None:
    model = plait.load(SILERO.path()).compile(threads=2)
    largest = voice(10, 576 + SIZES // 10, 16000)
    model.run(largest)
    readings = []
    for number in np.random.default_rng(0).permutation(SIZES):
        batch, length = number % 10 + 1, 577 + number // 10
        model.run(largest | {"input": largest["input"][:batch, :length], "state": largest["state"][:, :batch]})
        readings.append(resident_megabytes())
    print(
        f"Resident after 1, {SIZES // 2} and {SIZES} different sizes:",
        *(f"{readings[i]:.1f} MB" for i in (0, SIZES // 2, -1)),
    )
    model.run(largest)
    started = time.process_time()
    time.sleep(IDLE_SECONDS)
    busy = (time.process_time() - started) / IDLE_SECONDS
    print(f"Idle for {IDLE_SECONDS} s straight after a run: {busy:.2%} of a core")


if __name__ == "__main__":
    main()
