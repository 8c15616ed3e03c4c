"""What has been measured during a run, and its report on standard error: a line an epoch, and in a terminal a bar."""

import io
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TextIO, TypeAlias

from plait.text import printable

Table: TypeAlias = dict[str, list[float]]


@dataclass
class History:
    """Two tables, each a dict of equally long lists, as `matplotlib` and `pandas` take them.

    `steps` has "loss", each metric, and the "size" of the batch. `epochs` has their means, the same with "val_" in
    front for the validation data, and the "step" at which the epoch ended.

    An epoch's mean weights each batch by the divisor of its own mean, which is read from the traced loss or metric: the
    labels that `cross_entropy` does not ignore, the `b` of `sum(a) / sum(b)`, or the terms of a `mean`. That may be
    scaled, or have a regulariser added. Any other formula is weighted by "size", the length of the batch's first array.
    """

    steps: Table = field(default_factory=dict, repr=False)
    epochs: Table = field(default_factory=dict)


class Measures(NamedTuple):
    """The loss and the metrics of some examples."""

    means: dict[str, float]
    #: How many terms each of them is the mean of.
    weights: dict[str, float]
    size: int


def copied(history: History) -> History:
    return History(*({name: list(column) for name, column in table.items()} for table in vars(history).values()))


def length(table: Table) -> int:
    return max(map(len, table.values()), default=0)


def append(table: Table, row: Mapping[str, float]) -> None:
    """A run may be resumed with other metrics. What was not measured is NaN."""
    for name in row:
        if name not in table:
            table[name] = [math.nan] * length(table)
    for name, column in table.items():
        column.append(row.get(name, math.nan))


def last_rows(steps: Table, weights: Table) -> Iterable[Measures]:
    """The measures of the last steps, as many as have `weights`."""
    for i in range(-length(weights), 0):
        means = {name: steps[name][i] for name in weights}
        yield Measures(means, {name: column[i] for name, column in weights.items()}, int(steps["size"][i]))


def joined(parts: Iterable[Measures]) -> Measures:
    """The measures of several batches as those of one."""
    size, totals, weights = 0, dict[str, float](), dict[str, float]()
    for part in parts:
        size += part.size
        for name, weight in part.weights.items():
            # The mean of no terms is NaN, but adds nothing.
            totals[name] = totals.get(name, 0) + (part.means[name] * weight if weight else 0)
            weights[name] = weights.get(name, 0) + weight
    return Measures({name: totals[name] / n if n else math.nan for name, n in weights.items()}, weights, size)


class _Plain(io.TextIOBase):
    """Passes text on to a stream, but says that it is no terminal."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(text)


class Progress:
    def __init__(self, epochs: int, data: Any, *, shown: bool) -> None:
        self._epochs, self._shown, self._started = epochs, shown, time.monotonic()
        try:
            self.batches: int | None = len(data)
        except TypeError:
            self.batches = None

    @contextmanager
    def epoch(self, number: int, done: int) -> Iterator[Callable[[float], None]]:
        """Gives a function to call with the loss of each step."""
        self._started = time.monotonic()
        if not (self._shown and sys.stderr.isatty()):
            yield lambda loss: None
            return
        from rich import console, progress

        columns = (
            *("{task.description}", progress.BarColumn(), progress.MofNCompleteColumn()),
            *("loss {task.fields[loss]:.4g}", progress.TimeRemainingColumn()),
        )
        # What the user prints must stay on standard output, if that is piped.
        bar = progress.Progress(
            *columns,
            console=console.Console(stderr=True),
            transient=True,
            refresh_per_second=4,
            redirect_stdout=sys.stdout.isatty(),
        )
        task = bar.add_task(self._title(number), total=self.batches, completed=done)
        with ExitStack() as shown:

            def advance(loss: float) -> None:
                bar.update(task, advance=1, loss=loss)
                # The compiler's own progress has the line until the first step is done, and then the bar has.
                if not bar.live.is_started:
                    shown.enter_context(bar)
                    shown.enter_context(redirect_stderr(_Plain(sys.stderr)))

            yield advance

    def summarize(self, number: int, measures: Mapping[str, float]) -> None:
        figures = "  ".join(f"{name} {value:.4g}" for name, value in measures.items())
        self.say(f"{self._title(number)}  {figures}  {time.monotonic() - self._started:.1f} s")

    def say(self, line: str) -> None:
        if self._shown:
            print(printable(line), file=sys.stderr, flush=True)

    def _title(self, number: int) -> str:
        return f"epoch {number + 1}/{self._epochs}"
