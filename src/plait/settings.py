"""Checks of the numbers that a user gives as settings. Each returns the number as Python's own type."""

import math
from numbers import Integral, Real
from typing import Any

from plait.errors import ArgumentError


def amount(name: str, given: Any, *, below: float = math.inf) -> float:
    if not (isinstance(given, Real) and 0 <= float(given) < below):
        bound = "" if below == math.inf else f" and below {below}"
        raise ArgumentError(f"{name} must be a number of at least 0{bound}, but got {given!r}.")
    return float(given)


def count(name: str, given: Any, *, least: int = 1) -> int:
    if not (isinstance(given, Integral) and int(given) >= least):
        raise ArgumentError(f"{name} must be a whole number of at least {least}, but got {given!r}.")
    return int(given)
