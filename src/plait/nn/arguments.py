"""Checks of the numbers that layers take as settings. Each returns a number of Python's own type."""

from numbers import Real
from typing import Any

from plait import ops
from plait.errors import ArgumentError
from plait.settings import count


def number(name: str, given: Any) -> float:
    if not isinstance(given, Real):
        raise ArgumentError(f"{name} must be a number, but got {given!r}.")
    return float(given)


def probability(name: str, given: Any) -> float:
    if not (isinstance(given, Real) and 0 <= float(given) <= 1):
        raise ArgumentError(f"{name} must be a probability from 0 to 1, but got {given!r}.")
    return float(given)


def divisor(operation: str, name: str, given: Any, **totals: Any) -> int:
    """A number of groups or heads, among which each of `totals` is shared evenly."""
    parts = count(name, given)
    for total_name, total in totals.items():
        if count(total_name, total, least=0) % parts:
            raise ops.complain(operation, f"{name} to divide {total_name}", parts, total, kind=ArgumentError)
    return parts
