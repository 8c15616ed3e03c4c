"""Writes docs/operators.md from the table of ONNX converters: python tools/list_operators.py"""

import inspect
from collections.abc import Iterable
from pathlib import Path

from plait.formats.onnx.converters import Converter, table

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
INTRODUCTION = """\
# ONNX operators

`python tools/list_operators.py` writes this page from the table of converters.

Each of these {count} operators is converted to plait's primitives, which run, differentiate and are saved by
their own rules. So are `Constant`, a model's own functions, and any other operator that the standard defines
by one function body made of these. [onnx.md](onnx.md) gives the limits.

An operator is accepted from the first opset listed. At each later one listed, another converter takes over. An
attribute that is not listed, or that the model's opset lacks, is refused and never ignored.
"""


def attributes(converters: Iterable[Converter]) -> list[str]:
    parameters = (p for converter in converters for p in inspect.signature(converter).parameters.values())
    return sorted({p.name for p in parameters if p.kind is p.KEYWORD_ONLY} - {"opset", "outputs"})


def page() -> str:
    lines = [INTRODUCTION.format(count=len(table()))]
    for domain in sorted({domain for domain, _ in table()}):
        lines += [f"## {domain or 'ai.onnx'}", "", "| operator | opsets | attributes |", "|---|---|---|"]
        for name in sorted(name for own, name in table() if own == domain):
            versions = table()[domain, name]
            cells = (name, ", ".join(map(str, sorted(versions))), ", ".join(attributes(versions.values())))
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
