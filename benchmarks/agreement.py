"""Checks that one compilation of each model agrees with onnxruntime at several input sizes."""

import logging
import math
import os
import sys
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from typing import NamedTuple

from benchmarks import BenchmarkError
from benchmarks.accuracy import TOLERANCE, relative_error
from benchmarks.arguments import make_parser
from benchmarks.cases import SWEEPS, Sweep
from benchmarks.engines import load_onnxruntime, load_plait
from benchmarks.report import table


class Check(NamedTuple):
    #: Of the first input.
    shape: tuple[int, ...]
    error: float
    compilations_before: int
    compilations_in_run: int

    @property
    def verdict(self) -> str:
        if self.error > TOLERANCE:
            return "wrong"
        if self.compilations_in_run:
            return "compiled again"
        # If the log had fallen silent, a count of zero would prove nothing.
        return "ok" if self.compilations_before else "no compilation logged"


def run_sweep(sweep: Sweep, threads: int) -> Iterator[Check]:
    path = sweep.source.path()
    logger, log = logging.getLogger("plait.compile"), BufferingHandler(capacity=math.inf)
    log.setLevel(logging.INFO)
    logger.setLevel(logging.INFO)
    logger.addHandler(log)
    try:
        run, reference = load_plait(path, threads), load_onnxruntime(path, 1)
        compilations = len(log.buffer)
        for arguments in sweep.arguments:
            inputs = sweep.make_inputs(*arguments)
            log.buffer.clear()
            error = relative_error(run(inputs), reference(inputs))
            yield Check(next(iter(inputs.values())).shape, error, compilations, len(log.buffer))
    finally:
        logger.removeHandler(log)


def main() -> None:
    options = make_parser("benchmarks.agreement", __doc__, SWEEPS).parse_args()
    os.environ["PLAIT_CACHE_DIR"] = ""  # So that every compilation is counted.
    checks = []
    for name in options.names:
        print(f"Checking {name}", file=sys.stderr)
        checks += [(name, check) for check in run_sweep(SWEEPS[name], options.threads)]

    header = ["model", "input", "result", "error", "compilations in compile()", "in run()"]
    rows = [
        [
            name,
            "x".join(map(str, check.shape)),
            check.verdict,
            f"{check.error:.1e}",
            str(check.compilations_before),
            str(check.compilations_in_run),
        ]
        for name, check in checks
    ]
    print(table(header, rows, text_columns=3))
    if failures := sum(check.verdict != "ok" for _, check in checks):
        raise BenchmarkError(f"{failures} of {len(checks)} checks failed.")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
