"""Checks of the arguments of layers and functions. A number comes back as Python's own type."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, ParamSpec, TypeVar

from plait import ops
from plait.errors import ArgumentError
from plait.settings import count

_P = ParamSpec("_P")
_R = TypeVar("_R")


def bind(
    name: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> inspect.BoundArguments:
    """The arguments of a call by name, or an error that lists those which `name` takes."""
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        parameters = [p for p in signature.parameters.values() if p.name != "self"]
        names = [f"{p.name}=" if p.kind is p.KEYWORD_ONLY else p.name for p in parameters]
        hint = '\n  Those with "=" are given by name.' if any(name.endswith("=") for name in names) else ""
        raise ArgumentError(f"{name} takes {', '.join(names) or 'no arguments'}: {error}.{hint}") from None


def strict(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Refuses arguments that `function` lacks, such as PyTorch's `inplace` or `device`, with an error of plait's.

    Parameters that come after a missing one in PyTorch's order must be keyword-only, so that no position shifts.
    """
    signature = inspect.signature(function)
    is_method = "self" in signature.parameters

    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        bind(type(args[0]).__name__ if is_method else function.__name__, signature, args, kwargs)
        return function(*args, **kwargs)

    return checked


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
