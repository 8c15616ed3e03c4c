"""Comparing saved arrays with the variables that they are meant for."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Kind(NamedTuple):
    dtype: Any
    shape: tuple[Any, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def kind_of(value: Any) -> Kind:
    return Kind(value.dtype, tuple(value.shape))


def misfits(expected: Mapping[str, Kind], given: Mapping[str, Any], prefix: str = "") -> list[str]:
    """A line for each entry that is missing, extra or of another type."""
    faults = [f"missing: {prefix + name!r}" for name in expected if name not in given]
    faults += [f"extra: {prefix + name!r}" for name in given if name not in expected]
    return faults + [
        f"misshapen: {prefix + name!r} is {kind_of(given[name])}, but should be {kind}"
        for name, kind in expected.items()
        if name in given and kind_of(given[name]) != kind
    ]
