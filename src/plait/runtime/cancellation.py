"""Stopping a run from another thread."""

from contextvars import ContextVar, Token
from typing import Self

import numpy as np

from plait.backends.interface import cancel_flag
from plait.ir.dtypes import Array

#: What to restore on leaving each `with`. A context variable, since many threads may share one Cancellation.
_entered: ContextVar[tuple[Token[Array], ...]] = ContextVar("cancellations", default=())


class Cancellation:
    """Inside `with cancellation:`, a run raises `CancelledError` once any thread has called `cancel`.

    Code looks at the flag before each long kernel and in each iteration of a loop. What was cancelled stays usable.
    """

    def __init__(self) -> None:
        self._flag = np.zeros(1, np.uint8)

    @property
    def is_cancelled(self) -> bool:
        return bool(self._flag[0])

    def cancel(self) -> None:
        self._flag[0] = 1

    def reset(self) -> None:
        self._flag[0] = 0

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), cancel_flag.set(self._flag)))
        return self

    def __exit__(self, *_: object) -> None:
        *outer, token = _entered.get()
        _entered.set(tuple(outer))
        cancel_flag.reset(token)
