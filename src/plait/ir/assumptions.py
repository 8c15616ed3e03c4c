"""What Python code learns about symbolic sizes, by comparing them or reading them as numbers.

`jit` traces with symbols, but for a call whose sizes it knows. An oracle answers each such question for that call,
and notes the answer as a guard: the graph then serves just those calls for which all the answers are the same.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

from plait.errors import TracingError

if TYPE_CHECKING:
    from plait.ir.sizes import Size


class Oracle(Protocol):
    def is_zero(self, size: Size) -> bool: ...

    def is_negative(self, size: Size) -> bool: ...

    def value(self, size: Size) -> int: ...


current: ContextVar[Oracle | None] = ContextVar("oracle", default=None)


@contextmanager
def answered_by(oracle: Oracle | None) -> Iterator[None]:
    """None is for the compiler's own work in the middle of a trace, such as importing a model."""
    token = current.set(oracle)
    try:
        yield
    finally:
        current.reset(token)


def oracle(size: Size) -> Oracle:
    if (found := current.get()) is None:
        raise unknown(size)
    return found


def unknown(size: Size) -> TracingError:
    return TracingError(f"Python needs the size {size} as a number, but it is known only when the graph runs.")
