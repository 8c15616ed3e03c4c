"""Results as Markdown."""

import platform
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks.engines import ENGINES
from benchmarks.race import Results, was_timed
from benchmarks.worker import Measurement

PEERS = [engine for engine in ENGINES if engine != "plait"]


def table(header: Sequence[str], rows: Sequence[Sequence[str]], *, text_columns: int = 1) -> str:
    """The columns after the first `text_columns` hold numbers, and are aligned to the right."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width if i < text_columns else "-" * (width - 1) + ":" for i, width in enumerate(widths)]

    def line(cells: Sequence[str]) -> str:
        padded = (cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(cells))
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *rows]))


def race_report(races: Mapping[str, Results], threads: int, rounds: int) -> str:
    speed = table(
        [
            "model",
            *(f"{engine} ms" for engine in ENGINES),
            *(f"plait / {peer}" for peer in PEERS),
            "plait error",
            "openvino error",
        ],
        [
            [
                name,
                *(_median(results[engine]) for engine in ENGINES),
                *(_ratio(results["plait"], results[peer]) for peer in PEERS),
                *(_cell(results[engine], lambda m: f"{m.error:.1e}") for engine in ("plait", "openvino")),
            ]
            for name, results in races.items()
        ],
    )
    start = table(
        ["model", "plait cold s", *(f"{engine} {unit}" for unit in ("s", "MB") for engine in ENGINES)],
        [
            [
                name,
                _cell(results["plait"], lambda m: f"{m.cold_seconds:.2f}"),
                *(_cell(results[engine], lambda m: f"{m.first_result_seconds:.2f}") for engine in ENGINES),
                *(_cell(results[engine], lambda m: f"{m.peak_bytes / 1e6:.0f}") for engine in ENGINES),
            ]
            for name, results in races.items()
        ],
    )
    versions = ", ".join(map(_with_version, ENGINES))
    return (
        f"{_processor()}; threads: {threads}; rounds: {rounds}; {versions}.\n\n"
        "Each engine's best median time. A ratio below 1 means that plait is faster. The error is the\n"
        "greatest difference from onnxruntime, as a share of the output's largest value.\n\n"
        f"{speed}\n\nTime from a new process to the first result, and peak memory:\n\n{start}"
    )


def _cell(measurement: Measurement | None, show: Callable[[Measurement], str]) -> str:
    return "-" if measurement is None else show(measurement)


def _median(measurement: Measurement | None) -> str:
    if not was_timed(measurement):
        return "failed" if measurement is None else "wrong"
    milliseconds = measurement.median_seconds * 1e3
    return f"{milliseconds:.0f}" if milliseconds >= 99.95 else f"{milliseconds:#.3g}"


def _ratio(ours: Measurement | None, theirs: Measurement | None) -> str:
    return f"{ours.median_seconds / theirs.median_seconds:.2f}" if was_timed(ours) and was_timed(theirs) else "-"


def _with_version(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"{package} not installed"


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.machine()
