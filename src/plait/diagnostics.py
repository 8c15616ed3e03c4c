"""The switches with which contributors watch the compiler, and stop it short."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

#: The levels of logging below DEBUG.
LLVM_IR, ASSEMBLY = 5, 1
#: How many optional rewrites each compilation may make. None sets no limit.
rewrite_limit: ContextVar[int | None] = ContextVar("rewrite_limit", default=None)

_ROOT, _PASSES = logging.getLogger("plait"), logging.getLogger("plait.passes")
_STEPS = [_ROOT, _PASSES, logging.getLogger("plait.rewrite"), logging.getLogger("plait.llvm")]


@contextmanager
def timed_pass(name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    _PASSES.info("%s took %.1f ms", name, (time.perf_counter() - started) * 1e3)


def is_watched() -> bool:
    """Whether code from the cache would hide what was asked for. A program's own root logger does not count."""
    return rewrite_limit.get() is not None or any(0 < logger.level <= logging.INFO for logger in _STEPS)
