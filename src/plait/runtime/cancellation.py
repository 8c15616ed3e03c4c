"""Stopping a run: from another thread, or when its time is up."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

import numpy as np

from plait.backends import limits
from plait.backends.limits import Limits
from plait.errors import ArgumentError
from plait.ir.locks import fork_safe_lock

# A century. A longer one would not fit in a word.
_LONGEST_TIMEOUT = 3e9
_lock = fork_safe_lock()


class _Scope:
    """One `with`. Code looks at a single flag, which stands for this cancellation and all those around it."""

    def __init__(self, cancellation: "Cancellation", outer: "_Scope | None") -> None:
        self.outer, self.flag = outer, np.zeros(1, np.uint8)
        self.owners: set[Cancellation] = {cancellation, *(outer.owners if outer else ())}
        self.token = limits.current.set(Limits(self.flag, limits.current.get().deadline))

    def refresh(self) -> None:
        self.flag[0] = any(owner.is_cancelled for owner in self.owners)


_innermost: ContextVar[_Scope | None] = ContextVar("cancellation", default=None)


class Cancellation:
    """Inside `with cancellation:`, a run raises `CancelledError` once any thread has called `cancel`.

    Code looks before each long kernel and in each iteration of a loop. What was cancelled stays usable.
    """

    def __init__(self) -> None:
        self._is_cancelled = False
        self._scopes: set[_Scope] = set()

    @property
    def is_cancelled(self) -> bool:
        """Whether `cancel` has been called since the last `reset`."""
        return self._is_cancelled

    def cancel(self) -> None:
        """Stops the runs inside it, those under way and those to come."""
        self._set(True)

    def reset(self) -> None:
        """Lets runs go on again."""
        self._set(False)

    def _set(self, is_cancelled: bool) -> None:
        with _lock:
            self._is_cancelled = is_cancelled
            for scope in self._scopes:
                scope.refresh()

    def __enter__(self) -> Self:
        _innermost.set(scope := _Scope(self, _innermost.get()))
        with _lock:
            for owner in scope.owners:
                owner._scopes.add(scope)
            scope.refresh()
        return self

    def __exit__(self, *_: object) -> None:
        scope = _innermost.get()
        assert scope is not None
        with _lock:
            for owner in scope.owners:
                owner._scopes.remove(scope)
        _innermost.set(scope.outer)
        limits.current.reset(scope.token)


def deadline_after(timeout: float | None) -> int:
    """0 for none."""
    if timeout is None:
        return 0
    if isinstance(timeout, bool) or not isinstance(timeout, int | float | np.integer | np.floating) or not timeout >= 0:
        raise ArgumentError(f"timeout must be a number of seconds, or None, but got {timeout!r}.")
    return limits.now() + round(min(float(timeout), _LONGEST_TIMEOUT) * 1e9)


@contextmanager
def until(deadline: int) -> Iterator[None]:
    """Runs inside raise `DeadlineError` from then on. An earlier deadline around it still holds."""
    outer = limits.current.get()
    token = limits.current.set(outer._replace(deadline=min(filter(None, (deadline, outer.deadline)), default=0)))
    try:
        limits.current.get().check()
        yield
    finally:
        limits.current.reset(token)
