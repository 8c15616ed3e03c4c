"""The memo of calls. None may grow with the life of a process."""

from typing import TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")
#: An entry takes a few hundred bytes. A server sees about so many different lengths.
MOST_CALLS = 256


class BoundedCache(dict[_K, _V]):
    """A dict that forgets its oldest entries. A lookup costs what a dict's does, and threads need no lock."""

    def __init__(self, capacity: int = MOST_CALLS) -> None:
        self._capacity = capacity

    def __setitem__(self, key: _K, value: _V) -> None:
        super().__setitem__(key, value)
        for oldest in list(self)[: -self._capacity] if len(self) > self._capacity else ():
            self.pop(oldest, None)
