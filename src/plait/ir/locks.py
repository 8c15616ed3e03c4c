"""Locks that a forked child can still take."""

import os
import threading


def fork_safe_lock() -> "threading.RLock":
    """A lock for the life of the process. It is free in a forked child, which lacks its holder."""
    lock = threading.RLock()
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock
