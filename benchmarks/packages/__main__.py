"""Runs packages' own examples on onnxruntime and on the stand-in, and compares their results.

The exit status is 1 if any fails or differs. One whose model cannot be had is skipped, and says why.
"""

import argparse
import math
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import BenchmarkError
from benchmarks.packages.examples import EXAMPLES
from benchmarks.packages.materials import UnavailableError

_NO_TELEMETRY = {"ANONYMIZED_TELEMETRY": "False", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
_MOST_SECONDS = 900


def distance(got: Any, want: Any) -> float:
    """The largest error of a float, as a share of the largest in its array. Infinite if anything else differs."""
    if isinstance(want, dict) and isinstance(got, dict) and got.keys() == want.keys():
        got, want = [got[key] for key in want], list(want.values())
    if isinstance(want, list | tuple) and isinstance(got, list | tuple) and len(got) == len(want):
        return max(map(distance, got, want), default=0.0)
    if type(got) is not type(want):
        return math.inf
    if not isinstance(want, np.ndarray | np.floating | float):
        return 0.0 if got == want else math.inf
    got, want = np.asarray(got), np.asarray(want)
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return math.inf
    if np.array_equal(got, want):
        return 0.0
    error = float(np.abs(got - want).max() / np.abs(want).max()) if want.dtype.kind == "f" else math.inf
    return math.inf if math.isnan(error) else error


def _run(name: str, engine: str) -> tuple[Any, float]:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "benchmarks.packages.worker", name, engine, target := Path(scratch, "result")]
        start = time.perf_counter()
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=_MOST_SECONDS)
        except subprocess.TimeoutExpired:
            raise BenchmarkError(f"on {engine}, no answer in {_MOST_SECONDS} s") from None
        if done.returncode:
            print(done.stderr, file=sys.stderr)
            raise BenchmarkError(f"on {engine}, with status {done.returncode}; the reason is above")
        return pickle.loads(target.read_bytes()), time.perf_counter() - start


def _outcome(name: str, show: bool) -> tuple[str, str]:
    example = EXAMPLES[name]
    try:
        for source in example.sources:
            source.path()
        (want, their_seconds), (got, our_seconds) = _run(name, "onnxruntime"), _run(name, "plait")
    except BenchmarkError as error:
        return "skipped" if isinstance(error, UnavailableError) else "failed", str(error)
    agrees = (error := distance(got, want)) <= example.tolerance
    if show or not agrees:
        print(f"onnxruntime: {want!r:.2000}\nplait: {got!r:.2000}", file=sys.stderr)
    details = f"error {error:.1e}; process {our_seconds:.0f} s against {their_seconds:.0f} s"
    return "agrees" if agrees else "differs", details + f" ({example.note})" * bool(example.note)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(EXAMPLES)}; by default all")
    parser.add_argument("--show", action="store_true", help="print both results")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - EXAMPLES.keys():
        parser.error(f"there is no example {unknown.pop()}")
    os.environ.update(_NO_TELEMETRY)
    verdicts: Counter[str] = Counter()
    for name in arguments.names or EXAMPLES:
        verdict, details = _outcome(name, arguments.show)
        verdicts[verdict] += 1
        print(f"{name:22} {verdict}: {details}", flush=True)
    print(", ".join(f"{verdict}: {count}" for verdict, count in verdicts.items()))
    return int(bool(verdicts["failed"] or verdicts["differs"]))


if __name__ == "__main__":
    sys.exit(main())
