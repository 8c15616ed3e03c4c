"""Plain text for the user. Names come from files, so nothing printed may control the terminal."""

import sys
from collections.abc import Sequence
from typing import Any, TextIO


def say(line: str) -> None:
    _write(line, sys.stdout)


def complain(message: str) -> None:
    for line in message.split("\n"):
        _write(line, sys.stderr)


def say_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quoted(name: object) -> str:
    return '"' + printable(str(name)).replace('"', '\\"') + '"'


def type_text(value: Any) -> str:
    """The type of an array, as in `float32[1, 3]`."""
    return f"{value.dtype.name}[{', '.join(map(str, value.shape))}]"


def _write(line: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
