"""Figures and names, in few characters."""

from collections.abc import Sequence

from plait.ir.sizes import Size

_PREFIXES = ("", "k", "M", "G", "T", "P", "E")


def shortened(text: str, length: int) -> str:
    """The end of a name tells more than its start."""
    return text if len(text) <= length else "..." + text[3 - length :]


def quantity(amount: Size | float, unit: str = "") -> str:
    """A number to three digits, as in "8.18 GFLOP", or a formula as it is."""
    if not isinstance(amount, int | float):
        return f"{amount} {unit}".rstrip()
    power = next((power for power in range(len(_PREFIXES)) if amount < 999.5 * 1000**power), len(_PREFIXES) - 1)
    return f"{amount / 1000**power:.3g} {_PREFIXES[power]}{unit}".rstrip()


def duration(seconds: float) -> str:
    milliseconds = seconds * 1e3
    return f"{milliseconds:.0f} ms" if milliseconds >= 99.95 else f"{milliseconds:#.3g} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def first_of(names: Sequence[str]) -> str:
    return "".join(names[:1]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def plain(size: Size) -> int | str:
    """A size as JSON holds it."""
    return size if isinstance(size, int) else str(size)
