"""A module as text."""

from __future__ import annotations

from textwrap import indent, shorten
from typing import TYPE_CHECKING

from plait import text

if TYPE_CHECKING:
    from plait.state.module import Module

_WIDEST = 100


def heading(module: Module) -> str:
    """The module's class, and its attributes that are plain settings."""
    settings = (f"{name}={value!r}" for name, value in vars(module).items() if name[0] != "_" and _is_plain(value))
    return f"{type(module).__name__}({', '.join(settings)})"


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)


def table(module: Module) -> str:
    modules, trainable = module.modules(), set(module.trainable_parameters().values())
    rows = [("module", "parameters", "trainable")]
    depths: dict[str, int] = {}
    for name, inner in modules.items():
        outer = max((other for other in depths if name.startswith(f"{other}.")), key=len, default="")
        depths[name] = depths[outer] + 1 if name else 0
        label = f"{name.removeprefix(f'{outer}.')}: " * bool(name) + shorten(repr(inner), _WIDEST, placeholder=" ...)")
        parameters = inner.parameters().values()
        counts = (sum(int(x.size) for x in chosen) for chosen in (parameters, trainable.intersection(parameters)))
        total, learnt = (f"{count:,}" for count in counts)
        rows.append((indent(label, "  " * depths[name]), total, learnt))
    return "\n".join(text.table(rows, right=(1, 2)))
