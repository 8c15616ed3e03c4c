"""The Python state that a trace has compiled in: as a key for its code, and as a guard that notices any change."""

from __future__ import annotations

import copy
import os
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence, Set
from itertools import chain
from operator import call, is_
from typing import Any

import numpy as np

from plait.api.capture.bytecode import Use
from plait.api.capture.reach import ABSENT, DEFAULTED, Found, Place, Reach, Vocabulary
from plait.array.conversion import is_frozen
from plait.ir.dtypes import Array
from plait.ops import Tensor
from plait.state.module import Module
from plait.state.variable import Variable, epoch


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
    """All that `roots` reach, as it is now, apart from what the places that are `lifted` hold.

    Two are equal if a trace could not tell them apart. Values of different types differ, so 1 is not 1.0.
    """

    def __init__(
        self,
        roots: Sequence[Any],
        lifted: Set[Hashable] = frozenset(),
        vocabulary: Vocabulary | None = None,
        least: Use = Use.NONE,
    ) -> None:
        self._roots, self._vocabulary, self._least = roots, vocabulary or Vocabulary(), least
        reach = Reach(roots, self._vocabulary, lifted, least)
        self.asks_types, self.sources = reach.asks_types, reach.sources
        self.found = reach.found
        self.places = {found.place.identity: found for found in reach.found if found.place}
        self.lifted = [found.place for key, found in self.places.items() if key in lifted and found.place]
        #: The holders of places, in an order that equal snapshots share.
        holders = chain(reach.containers, reach.measured, (found.place.holder for found in reach.found if found.place))
        self.holders = list({id(holder): holder for holder in holders}.values())
        self.arrays = [_Contents(name, array) for name, array in reach.arrays if not is_frozen(array)]
        self._containers = [(container, copy.copy(container)) for container in reach.containers]
        self._guard(reach, lifted)
        settings = _described(reach.found, lifted)
        self._parts = (*settings, *((contents.name, contents.key) for contents in self.arrays))
        self._hash = hash(self._parts)

    def _guard(self, reach: Reach, lifted: Set[Hashable]) -> None:
        """Whole containers are watched through views, which is quicker than place by place."""
        with_lifted = {id(place.holder) for place in self.lifted}
        whole = {id(x): x for x in reach.containers if id(x) not in with_lifted}
        partly = [x for x in reach.containers if id(x) in with_lifted]
        self._views: list[Collection[Any]] = list(whole.values())
        self._views += [x.values() for x in whole.values() if isinstance(x, dict)]
        self._views += [x for x in partly if isinstance(x, dict)]
        self._items = list(chain.from_iterable(self._views))
        self._measured = [*self._views, *partly, *reach.measured]
        self._lengths = list(map(len, self._measured))
        singles = [x.place for key, x in self.places.items() if x.place and key not in lifted]
        self._getters = [_steady(place) for place in singles if id(place.holder) not in whole]
        self._values = list(map(call, self._getters))
        #: Whether nothing can change, so that no call need look.
        self.is_constant = not (self._measured or self._getters or self.arrays or self.lifted)

    def is_current(self) -> bool:
        """Far quicker than taking another, which every call would otherwise have to do."""
        if self._measured and list(map(len, self._measured)) != self._lengths:
            return False
        if self._views and not all(map(is_, chain.from_iterable(self._views), self._items)):
            return False
        if self.arrays and not all(map(_Contents.is_current, self.arrays)):
            return False
        return all(map(is_, map(call, self._getters), self._values))

    def retaken(self, lifted: Set[Hashable] = frozenset()) -> Snapshot:
        return Snapshot(self._roots, lifted, self._vocabulary, self._least)

    def membership(self) -> Callable[[object], bool]:
        """A test of whether an object is one that was reached, and holds what it did."""
        there, contents = {id(found.value) for found in self.found}, {id(x.array): x for x in self.arrays}
        there.update(map(id, self._roots))
        return lambda item: id(item) in there and (id(item) not in contents or contents[id(item)].is_current())

    def restore(self, later: Snapshot) -> None:
        """Undoes what has happened between this snapshot and a later one."""
        for container, before in self._containers:
            if len(container) != len(before) or not all(map(is_, container, before)):
                refill(container, before)
        holders = set(map(id, self.holders))
        added = (found.place for key, found in later.places.items() if key not in self.places)
        earlier = [(found.place, found.value) for found in self.places.values() if found.is_assigned]
        for place, value in [*earlier, *((place, ABSENT) for place in added if place and id(place.holder) in holders)]:
            assert place is not None
            if (now := place.getter()()) is not value and not (now is ABSENT and place.key in DEFAULTED):
                place.set(value)
        for contents in self.arrays:
            contents.restore()
        epoch.advance()

    def changed_without_places(self) -> str | None:
        """The name of an array or a set that has been written to."""
        sets = (now != before for now, before in self._containers if isinstance(now, set))
        return "a set" if any(sets) else next((x.name for x in self.arrays if not x.is_current()), None)

    def difference(self, other: Snapshot) -> str:
        """The name of something that is not the same in both."""
        pairs = zip(self._parts, other._parts, strict=False)
        longer = max(self._parts, other._parts, key=len)
        return str(next((a[0] for a, b in pairs if a != b), longer[-1][0] if longer else "nothing"))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and other._parts == self._parts

    def __hash__(self) -> int:
        return self._hash


def refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _steady(place: Place) -> Callable[[], Any]:
    """A getter that gives the same object until the place changes. `os.environ` decodes a new string each time."""
    get = place.getter()
    return (lambda: sys.intern(x) if isinstance(x := get(), str) else x) if place.holder is os.environ else get


class _Contents:
    """The elements of an array that can be written to."""

    def __init__(self, name: str, array: Array) -> None:
        self.name, self.array = name, array
        self._bytes = array.tobytes()
        self.key = array.dtype, array.shape, self._bytes
        is_plain = array.flags.c_contiguous and not array.dtype.hasobject
        self._memory = np.asarray(array).reshape(-1).view(np.uint8).data if is_plain else None

    def is_current(self) -> bool:
        return self.array.tobytes() == self._bytes if self._memory is None else self._bytes.startswith(self._memory)

    def restore(self) -> None:
        if not self.is_current() and not self.array.dtype.hasobject:
            self.array[...] = np.frombuffer(self._bytes, self.array.dtype).reshape(self.array.shape)


def _described(reached: Sequence[Found], lifted: Set[Hashable]) -> Iterator[tuple[object, ...]]:
    # The contents of a container or an array are listed once, so it matters which of them each place holds.
    order: dict[int, int] = {}
    for name, value, place, *_ in reached:
        if place and place.identity in lifted:
            yield (name,)
        elif isinstance(value, list | dict | set | deque | np.ndarray):
            yield name, _setting(value), order.setdefault(id(value), len(order))
        else:
            yield name, _setting(value)


def _setting(item: Any) -> object:
    kind = type(item)
    if kind is float:
        return kind, repr(item)
    if isinstance(item, np.ndarray) and not is_frozen(item):
        return kind, item.dtype, item.shape
    if isinstance(item, tuple | list | dict | set | deque):
        return kind  # Its items follow.
    if is_dead(item):
        return "a tracer whose trace has ended"
    if isinstance(item, Module | Variable | Tensor):
        return Same(item)
    try:
        hash(item)
    except TypeError:
        return Same(item)
    return kind, item


def is_dead(item: object) -> bool:
    """Whether it is a traced tensor, of which nothing is known outside its trace."""
    return isinstance(item, Tensor) and not item._has_elements


def is_same(a: Any, b: Any) -> bool:
    """Whether a place that held one of them and now holds the other has not changed."""
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(is_same, a, b))
    has_identity = isinstance(a, Tensor | list | dict | set | deque | np.ndarray)
    return a is b or (not has_identity and _setting(a) == _setting(b))


class Draws:
    """Notices that Python's or NumPy's random generators are drawn on, or an iterator is."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._before = [(name, source, _state_of(source)) for name, source in snapshot.sources]

    def drawn(self) -> str | None:
        """The name of one that has been. Nothing tells whether an iterator has."""
        for name, source, state in self._before:
            if state is None or repr(_state_of(source)) != repr(state):
                return name
        return None


def _state_of(source: Any) -> Any:
    if isinstance(source, random.SystemRandom):
        return None
    if hasattr(source, "get_state"):
        _, key, *place = source.get_state(legacy=False).values()
        return key["key"].tobytes() if "key" in key else key, key.get("pos"), place
    if hasattr(source, "getstate"):
        return hash(source.getstate()[1])
    return getattr(getattr(source, "bit_generator", source), "state", None)
