"""Reports on standard error: a line for each epoch, and in a terminal a bar while one runs."""

import io
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any, TextIO

from plait.text import printable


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
