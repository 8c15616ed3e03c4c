"""`plait bench`: how long a model takes to load, to compile and to run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Annotated, Any

import numpy as np
import typer

import plait
from plait.cli.given_inputs import read_inputs
from plait.cli.options import InputsOption, ModelArgument
from plait.cli.random_inputs import chosen_sizes, free_labels, random_inputs
from plait.cli.terminal import quoted, say, type_text

# Long enough to outlast a change of clock speed, and enough runs for a median of a slow model.
LEAST_SECONDS = 1.0
LEAST_RUNS = 10

SettingsOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="LABEL=SIZE", help="A free size of the inputs; 1 if unset. Repeatable."),
]
ThreadsOption = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="How many threads to use; by default one for each core.")
]


def bench(
    source: ModelArgument, inputs: InputsOption = None, settings: SettingsOption = None, threads: ThreadsOption = None
) -> None:
    """Time a model. Inputs that are not given are random."""
    start = perf_counter()
    model = plait.load(source)
    load_seconds = perf_counter() - start

    feeds = _all_inputs(model, read_inputs(inputs or (), model.inputs), settings or [])
    _report("load", _duration(load_seconds))
    with _timed("compile"):
        compiled = model.compile(threads=threads)
    with _timed("first run"):
        compiled.run(feeds)

    # The first run has accepted the values, so converting them now keeps that out of the times.
    feeds = {name: np.asarray(feeds[name], port.dtype, "C") for name, port in model.inputs.items()}
    times = _times(lambda: compiled.run(feeds))
    median, least, p90 = map(_duration, np.percentile(times, [50, 0, 90]))
    _report("run", f"median {median}, min {least}, p90 {p90} ({len(times)} runs)")


def _all_inputs(model: plait.Model, given: Mapping[str, Any], settings: list[str]) -> dict[str, Any]:
    missing = [name for name in model.inputs if name not in given]
    sizes = chosen_sizes(model, settings, given)
    unset = [label for label in free_labels(model, missing) if label not in sizes]
    made = random_inputs(model, missing, sizes | dict.fromkeys(unset, 1))
    for name, array in made.items():
        _report("random", f"{quoted(name)} {type_text(array)}")
    if unset:
        _report("unset", f"{', '.join(map(quoted, unset))} taken as 1; choose with --set LABEL=SIZE")
    return {**given, **made}


def _times(action: Callable[[], object]) -> list[float]:
    times: list[float] = []
    deadline = perf_counter() + LEAST_SECONDS
    while (start := perf_counter()) < deadline or len(times) < LEAST_RUNS:
        action()
        times.append(perf_counter() - start)
    return times


@contextmanager
def _timed(label: str) -> Iterator[None]:
    start = perf_counter()
    yield
    _report(label, _duration(perf_counter() - start))


def _report(label: str, text: str) -> None:
    say(f"{label:<10} {text}")


def _duration(seconds: float) -> str:
    milliseconds = seconds * 1e3
    return f"{milliseconds:.0f} ms" if milliseconds >= 99.95 else f"{milliseconds:#.3g} ms"
