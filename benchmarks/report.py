"""Results as Markdown."""

import platform
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import geometric_mean

from benchmarks.cases import GROUPS, RACES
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


def speedups(races: Mapping[str, Results]) -> dict[str, float]:
    """By model, how many times as fast plait is as the faster peer."""
    return {
        name: min(results[peer].median_seconds for peer in PEERS if was_timed(results[peer]))
        / results["plait"].median_seconds
        for name, results in races.items()
        if was_timed(results["plait"]) and any(was_timed(results[peer]) for peer in PEERS)
    }


def race_report(races: Mapping[str, Results], threads: int, rounds: int, precision: str) -> str:
    gains = speedups(races)
    speed = table(
        ["model", *(f"{engine} ms" for engine in ENGINES), "speed-up", "plait error", "openvino error"],
        [
            [
                name,
                *(_median(results[engine]) for engine in ENGINES),
                f"{gains[name]:.2f}" if name in gains else "-",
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
    for title, group in GROUPS.items():
        names = [name for name in group if precision == "float32" or RACES[name].suits_bfloat16]
        if gains.keys() >= set(names):
            mean = geometric_mean(gains[name] for name in names)
            speed += f"\n\nThe geometric mean of the speed-up over {title} is {mean:.2f}."
    versions = ", ".join(map(_with_version, ENGINES))
    return (
        f"{_processor()}; {precision}; threads: {threads}; rounds: {rounds}; {versions}.\n\n"
        "Each engine's best median time. The speed-up is plait's over the faster peer. The error is the\n"
        "greatest difference from the reference engine, as a share of the output's largest value.\n\n"
        f"{speed}\n\nTime from a new process to the first result, and peak memory:\n\n{start}"
    )


def _cell(measurement: Measurement | None, show: Callable[[Measurement], str]) -> str:
    return "-" if measurement is None else show(measurement)


def _median(measurement: Measurement | None) -> str:
    if not was_timed(measurement):
        return "failed" if measurement is None else "wrong"
    milliseconds = measurement.median_seconds * 1e3
    return f"{milliseconds:.0f}" if milliseconds >= 99.95 else f"{milliseconds:#.3g}"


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
