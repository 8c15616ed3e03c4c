"""A whole training step against PyTorch's and JAX's: time and peak memory, once their losses agree."""

import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

from benchmarks.arguments import make_parser, positive
from benchmarks.timing import times
from benchmarks.training_steps import ENGINES, RATES, batches
from benchmarks.worker import TIMED_SECONDS, WARM_UP_SECONDS, peak_bytes

CHECKED_STEPS, TOLERANCE = 4, 1e-3
LONG_RUN, MOST_GROWTH_MEGABYTES = 10_000, 2


class Round(NamedTuple):
    losses: list[float]
    median_seconds: float
    first_step_seconds: float
    peak_bytes: int


def measure(row: str, engine: str, threads: int, expected: list[float] | None) -> Round:
    data, started = itertools.cycle(batches(row)), time.perf_counter()
    step = ENGINES[engine](row, threads)
    losses = [step(*next(data))]
    first_step = time.perf_counter() - started
    losses += [step(*next(data)) for _ in range(CHECKED_STEPS - 1)]
    if not np.allclose(losses, expected or losses, rtol=TOLERANCE):
        raise SystemExit(f"The losses of {engine} on {row} are {losses}, but should be {expected}.")
    times(lambda: step(*next(data)), WARM_UP_SECONDS, 1)
    median = statistics.median(times(lambda: step(*next(data)), TIMED_SECONDS))
    return Round(losses, median, first_step, peak_bytes())


def race(row: str, engines: list[str], threads: int, rounds: int) -> dict[str, list[Round]]:
    """The engines alternate, each time in a new process. The first one's losses are the standard."""
    results: dict[str, list[Round]] = {engine: [] for engine in engines}
    expected = None
    for engine in engines * rounds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[engine].append(process.submit(measure, row, engine, threads, expected).result())
        expected = results[engines[0]][0].losses
    return results


def report(row: str, results: dict[str, list[Round]]) -> None:
    best = {engine: min(one.median_seconds for one in rounds) for engine, rounds in results.items()}
    for engine, rounds in results.items():
        rival = min((seconds for other, seconds in best.items() if other != engine), default=None)
        cells = [
            f"{best[engine] * 1e3:.3g}",
            f"{rival / best[engine]:.2f}" if rival else "",
            f"{max(one.peak_bytes for one in rounds) / 1e6:.0f}",
            f"{rounds[0].first_step_seconds:.1f}",
            f"{rounds[0].losses[-1]:.5f}",
        ]
        print(f"| {row} | {engine} | {' | '.join(cells)} |", flush=True)


def check_flat(row: str, threads: int) -> None:
    from benchmarks.footprint import resident_megabytes

    step, readings = ENGINES["plait"](row, threads), {}
    for number, batch in enumerate(itertools.islice(itertools.cycle(batches(row)), LONG_RUN), 1):
        step(*batch)
        if number in (100, LONG_RUN // 2, LONG_RUN):
            readings[number] = resident_megabytes()
    print(f"{row}, resident:", ", ".join(f"{size:.1f} MB after {number} steps" for number, size in readings.items()))
    if readings[LONG_RUN] > readings[100] + MOST_GROWTH_MEGABYTES:
        raise SystemExit("Memory has grown.")


def main() -> None:
    parser = make_parser("benchmarks.training", __doc__, RATES)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=["torch", "jax", "plait"])
    parser.add_argument("--rounds", type=positive, default=3, metavar="N", help="default: %(default)s")
    parser.add_argument("--flat", action="store_true", help=f"instead, watch plait's memory over {LONG_RUN} steps")
    options = parser.parse_args()
    if options.flat:
        for row in options.names:
            check_flat(row, options.threads)
        return
    print(f"| network | engine | ms a step | speed / best other | peak MB | first step s | loss {CHECKED_STEPS} |")
    print("|---|---|---:|---:|---:|---:|---:|")
    # The first round compiles, so the peak includes the compiler's.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PLAIT_CACHE_DIR"] = cache
        for row in options.names:
            # There is no MiniLM for JAX.
            engines = [engine for engine in options.engines if (row, engine) != ("minilm", "jax")]
            report(row, race(row, engines, options.threads, options.rounds))


if __name__ == "__main__":
    main()
