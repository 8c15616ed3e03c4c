"""Checks of what a user gives as settings. A number comes back as Python's own type."""

import math
from numbers import Integral, Real
from typing import Any

from plait.errors import ArgumentError, DTypeError


def amount(name: str, given: Any, *, below: float = math.inf) -> float:
    if not (isinstance(given, Real) and 0 <= float(given) < below):
        bound = "" if below == math.inf else f" and below {below}"
        raise ArgumentError(f"{name} must be a number of at least 0{bound}, but got {given!r}.")
    return float(given)


def count(name: str, given: Any, *, least: int = 1) -> int:
    if not (isinstance(given, Integral) and int(given) >= least):
        raise ArgumentError(f"{name} must be a whole number of at least {least}, but got {given!r}.")
    return int(given)


def require_functions(operation: str, *given: Any) -> None:
    for function in given:
        if not callable(function):
            raise DTypeError(f"{operation} needs a function, but got a {type(function).__name__}.")
