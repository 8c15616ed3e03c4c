"""What the commands print. All of it passes through `printable`."""

import json
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from plait.diagnostics import ASSEMBLY, LLVM_IR
from plait.text import printable, table

#: What each further -v adds: the times of passes, each rewrite, LLVM IR, and assembly.
LEVELS = (logging.INFO, logging.DEBUG, LLVM_IR, ASSEMBLY)


def say(line: str) -> None:
    _write(line, sys.stdout)


def say_lines(text: str) -> None:
    for line in text.split("\n"):
        say(line)


def say_json(data: object) -> None:
    """JSON escapes every character but printable ASCII."""
    print(json.dumps(data, indent=2, allow_nan=False), flush=True)


def complain(message: str) -> None:
    for line in message.split("\n"):
        _write(line, sys.stderr)


def say_table(rows: Sequence[Sequence[str]]) -> None:
    for line in table(rows):
        say(line)


@contextmanager
def logging_at(verbosity: int) -> Iterator[None]:
    logger, handler = logging.getLogger("plait"), _Complaining()
    before = logger.level
    logger.setLevel(LEVELS[min(verbosity, len(LEVELS)) - 1])
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)


class _Complaining(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(f"{record.name}: {record.getMessage()}".expandtabs())


def labelled(label: str, text: str) -> str:
    return f"{label:<10} {text}"


def type_text(value: Any) -> str:
    """The type of an array, as in `float32[1, 3]`."""
    return f"{value.dtype.name}[{', '.join(map(str, value.shape))}]"


def _write(line: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
