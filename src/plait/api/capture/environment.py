"""Python state as further arguments and results of a jitted function.

A place that holds tensors or numbers, and has been seen to change, is lifted: its value is passed in like an argument.
What the function assigns to such places comes out like a result, and is assigned after each run. So
`self.h = self.h + x` advances as it does in Python. Any other change that the function makes, such as appending to a
list that it reads, cannot be repeated without Python, and that trace serves one call alone.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from operator import is_
from typing import Any, NamedTuple

import optree

from plait.api.capture.reach import ABSENT, DEFAULTED, Found, Place
from plait.api.capture.snapshots import Draws, Snapshot, is_dead, is_same, refill
from plait.ir.locks import fork_safe_lock
from plait.ops import Tensor
from plait.ops.sources import asarray, with_number
from plait.ops.tracing import Trace
from plait.runtime.bounded import BoundedCache
from plait.state.variable import epoch

_MOST_ENVIRONMENTS = 16
#: Held while lifted places hold tracers, which a call on another thread must not take for the state.
_substituting = fork_safe_lock()


class Environments:
    """For one function, the latest snapshot of what it and each set of objects among its arguments reach."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._latest: BoundedCache[Hashable, Snapshot] = BoundedCache(_MOST_ENVIRONMENTS)

    def current(self, key: Hashable, objects: Sequence[Any]) -> tuple[Snapshot, list[Any]]:
        """The snapshot, and what its lifted places hold. `key` stands for the objects."""
        if (snapshot := self._latest.get(key)) and snapshot.is_current():
            values = _held(snapshot)
            if not values or all(map(_is_data, values)):
                return snapshot, values
        with _substituting:
            snapshot = _with_changes_lifted(snapshot) if snapshot else Snapshot([self._function, *objects])
            self._latest[key] = snapshot
            return snapshot, _held(snapshot)


def _held(snapshot: Snapshot) -> list[Any]:
    return [place.getter()() for place in snapshot.lifted]


def _with_changes_lifted(old: Snapshot) -> Snapshot:
    new, were_lifted = old.retaken(), {place.identity for place in old.lifted}
    lifted = {
        key
        for key, found in new.places.items()
        if _is_data(found.value, numbers=found.is_users) and optree.tree_leaves(found.value)
        if key in were_lifted or (key in old.places and not is_same(old.places[key].value, found.value))
    }
    return new.retaken(lifted) if lifted else new


def _is_data(value: Any, *, numbers: bool = True, trace: Trace | None = None) -> bool:
    """Whether it is made of tensors, which may be those of `trace`, and Python's numbers."""
    if type(value) is tuple:
        return all(_is_data(item, numbers=numbers, trace=trace) for item in value)
    if type(value) in (list, dict):
        items = value.values() if type(value) is dict else value
        return bool(value) and all(_is_data(item, numbers=False, trace=trace) for item in items)
    if isinstance(value, Tensor):
        return not is_dead(value) or (trace is not None and value._trace is trace)
    return value is None or (numbers and (type(value) is float or (type(value) is int and value.bit_length() < 64)))


class _Assignment(NamedTuple):
    #: The position of the place's holder among the snapshot's.
    holder: int
    key: Any
    structure: optree.PyTreeSpec
    #: Each is a constant, or the class of what is made of the next output.
    leaves: list[Any]
    #: Whether it is the container in the place that changes.
    is_in_place: bool


class Effects:
    """Surrounds the call of a function in `trace`, with `given` in the lifted places, and finds what it changes."""

    def __init__(self, snapshot: Snapshot, given: Sequence[Any], trace: Trace) -> None:
        self._before, self._trace = snapshot, trace
        self._lifted = {place.identity: (place, new) for place, new in zip(snapshot.lifted, given, strict=True)}
        self._assignments: list[_Assignment] = []
        self._kept: list[Tensor] = []
        #: What the graph must give for the changes to be made.
        self.outputs: list[Tensor] = []
        #: What has changed in a way that only Python can repeat.
        self.unrepeatable: str | None = None
        #: If that is a generator or an iterator, no `undo` takes it back.
        self.drawn: str | None = None

    def call(self, function: Callable[[], Any], *, is_last_attempt: bool) -> Any:
        with _substituting if self._lifted else nullcontext():
            return self._call(function, is_last_attempt)

    def _call(self, function: Callable[[], Any], is_last_attempt: bool) -> Any:
        self._held, draws = _held(self._before), Draws(self._before)
        self._given = {key: optree.tree_leaves(value) for key, (_, value) in self._lifted.items()}
        for place, value in self._lifted.values():
            place.set(value)
        try:
            result = function()
        except BaseException:
            self._after = self._before.retaken()
            # As in Python, what was done before the exception stays done, if it can.
            if not is_last_attempt or leaked(self._after.found, self._trace):
                self.undo()
            raise
        is_untouched = not self._lifted and self._before.is_current()
        self._after = self._before if is_untouched else self._before.retaken(self._lifted.keys())
        changed = [found for key, found in self._after.places.items() if self._has_changed(key, found)]
        self.drawn = draws.drawn()
        self.unrepeatable = self.drawn or self._unrepeatable(changed)
        if self.unrepeatable:
            self._keep()
        else:
            self._assignments = list(map(self._assignment, changed))
            self.undo()
        return result

    def undo(self) -> None:
        if self._after is not self._before:
            self._before.restore(self._after)
            for place, value in zip(self._before.lifted, self._held, strict=True):
                place.set(value)

    def _has_changed(self, key: Hashable, found: Found) -> bool:
        if key in self._lifted:
            leaves, given = optree.tree_leaves(found.value), self._given[key]
            is_kept = len(leaves) == len(given) and all(map(is_, leaves, given))
            return found.value is not self._lifted[key][1] or not is_kept
        old = self._before.places[key].value if key in self._before.places else ABSENT
        is_junk = is_dead(old) and is_dead(found.value) and found.value._trace is not self._trace
        return not (is_junk or is_same(old, found.value))

    def _unrepeatable(self, changed: Sequence[Found]) -> str | None:
        holders = set(map(id, self._before.holders))
        for found in changed:
            assert found.place is not None
            is_appended = not isinstance(found.place.holder, dict) and found.place.identity not in self._before.places
            is_plain = _is_data(found.value, trace=self._trace) or isinstance(found.value, str | bool)
            if id(found.place.holder) not in holders or is_appended or not (is_plain and found.is_assigned):
                return found.name
        if removed := self._before.places.keys() - self._after.places.keys():
            return self._before.places[removed.pop()].name
        return self._before.changed_without_places()

    def _assignment(self, found: Found) -> _Assignment:
        assert found.place is not None
        leaves, structure = optree.tree_flatten(found.value)
        for i, leaf in enumerate(leaves):
            if is_dead(leaf):
                self.outputs.append(with_number(leaf, None))
                leaves[i] = float if leaf._weak else Tensor
        holder = next(i for i, x in enumerate(self._before.holders) if x is found.place.holder)
        _, given = self._lifted.get(found.place.identity, (None, ABSENT))
        return _Assignment(holder, found.place.key, structure, leaves, found.value is given)

    def _keep(self) -> None:
        """The changes stay made, and the tracers that they have left behind get their elements after the run."""
        self._after = self._before.retaken() if self._lifted else self._after
        self._kept = leaked(self._after.found, self._trace)
        self.outputs = [with_number(x, None) for x in self._kept]

    def finished(self) -> Callable[[Snapshot, Sequence[Tensor]], None] | None:
        """Lets go of the trace. Returns what makes the changes from the values of `outputs`, if there are any."""
        assignments, kept, after = self._assignments, self._kept, self._after if self._kept else None

        def assign(snapshot: Snapshot, outputs: Sequence[Tensor]) -> None:
            each = iter(outputs)
            for holder, key, structure, leaves, is_in_place in assignments:
                filled = [next(each) if x is Tensor else next(each).item() if x is float else x for x in leaves]
                place, value = Place(snapshot.holders[holder], key, ""), structure.unflatten(filled)
                if is_in_place:
                    refill(place.getter()(), value)
                else:
                    place.set(value)
                if key in DEFAULTED:
                    epoch.advance()

        def fill(snapshot: Snapshot, outputs: Sequence[Tensor]) -> None:
            assert after is not None
            numbers = {id(x): value.item() for x, value in zip(kept, outputs, strict=True) if x._weak}
            for found in after.places.values():
                if id(found.value) in numbers and found.place:
                    found.place.set(numbers[id(found.value)])
            for tracer, value in zip(kept, outputs, strict=True):
                tracer._become(asarray(value))

        return fill if kept else assign if assignments else None


def leaked(reached: Sequence[Found], trace: Trace) -> list[Tensor]:
    """The values of a trace that the program has kept."""
    values = (found.value for found in reached)
    return list({id(x): x for x in values if isinstance(x, Tensor) and x._trace is trace}.values())
