"""Runs the Python snippets of a page in turn, in the current folder: python tests/support/snippets.py docs/models.md

What a page takes for granted comes from `stand_ins`. A snippet that is followed by the message of an error, in a block
or in a last comment, must raise that. One that follows `<!-- needs a GPU -->` or `<!-- needs the network -->` is only
compiled.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pytest
import stand_ins

import plait

_SNIPPET = re.compile(
    r"(?P<mark><!-- needs (a GPU|the network) -->\s+)?"
    r"^```python\n(?P<code>.*?)^```\n"
    r"(?=(?:```\n(?P<shown>\w+Error):)?)",
    re.MULTILINE | re.DOTALL,
)
_COMMENTED_ERROR = re.compile(r"^# (\w+Error): .*\n\Z", re.MULTILINE)


class Snippet(NamedTuple):
    #: After as many empty lines as make its line numbers the page's.
    code: str
    runs: bool
    error: str | None


def snippets(page: Path) -> Iterator[Snippet]:
    text = page.read_text(encoding="utf-8")
    for found in _SNIPPET.finditer(text):
        code, commented = found["code"], _COMMENTED_ERROR.search(found["code"])
        before = "\n" * text.count("\n", 0, found.start("code"))
        yield Snippet(before + code, not found["mark"], commented[1] if commented else found["shown"])


def run(page: Path) -> None:
    names = stand_ins.for_page(page.stem)
    for snippet in snippets(page):
        code = compile(snippet.code, page, "exec")
        if snippet.error:
            with pytest.raises(plait.Error) as caught:
                exec(code, names)
            assert caught.typename == snippet.error, caught.value
        elif snippet.runs:
            exec(code, names)


if __name__ == "__main__":
    run(Path(sys.argv[1]))
