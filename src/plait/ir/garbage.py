"""Compiling makes millions of objects that live on. At Python's usual pace, collecting takes a fifth of its time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Of threads that are in here at once, the first sets the pace and puts it back."""
    usual = gc.get_threshold()
    if is_first := 0 < usual[0] < _OBJECTS_BETWEEN_COLLECTIONS:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        if is_first:
            gc.set_threshold(*usual)
