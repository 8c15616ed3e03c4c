"""What jit compiles in of a module that is an argument: its layers, which variables it holds, and its settings."""

from collections.abc import Collection, Hashable, Mapping
from itertools import chain
from operator import is_
from typing import Any, cast

from plait.state.module import Module, contents
from plait.state.variable import Variable

_MOST_SNAPSHOTS = 16


class Same:
    """Compares by identity."""

    def __init__(self, item: object) -> None:
        self._item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other._item is self._item

    def __hash__(self) -> int:
        return id(self._item)

    def __repr__(self) -> str:
        return f"a {type(self._item).__name__}"


class Snapshot:
    """A module as it is now. Settings of different types differ, so 1 is not 1.0."""

    def __init__(self, module: Module) -> None:
        opened: dict[int, Any] = {}
        self._parts = tuple((name, type(x), _setting(x)) for name, x in contents(module, opened))
        self._hash = hash(self._parts)
        self._views = [view for holder in opened.values() for view in _live_views(holder)]
        self._lengths, self._items = list(map(len, self._views)), list(chain.from_iterable(self._views))

    def is_current(self) -> bool:
        """Far quicker than taking another, which every call would otherwise have to do."""
        views = self._views
        return list(map(len, views)) == self._lengths and all(map(is_, chain.from_iterable(views), self._items))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and other._parts == self._parts

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return repr(self._parts)


class Snapshots:
    """The latest of each module that one function has been called with."""

    def __init__(self) -> None:
        self._latest: dict[int, Snapshot] = {}

    def of(self, module: Module) -> Snapshot:
        # A snapshot keeps its module alive, so no other can have that id.
        snapshot = self._latest.get(id(module))
        if snapshot is None or not snapshot.is_current():
            if len(self._latest) >= _MOST_SNAPSHOTS:
                self._latest.clear()
            snapshot = self._latest[id(module)] = Snapshot(module)
        return snapshot


def _setting(item: Any) -> Hashable:
    if isinstance(item, Module | Variable):
        return Same(item)
    try:
        hash(item)
    except TypeError:
        return Same(item)
    return cast(Hashable, item)


def _live_views(holder: Any) -> list[Collection[Any]]:
    if not isinstance(holder, Module):
        return [holder.keys(), holder.values()] if isinstance(holder, Mapping) else [holder]
    attributes, members = vars(holder), holder._members()
    return _live_views(attributes) + ([] if members is attributes else _live_views(members))
