"""Walks from a function and its arguments to all the Python state that they can reach.

A function leads to its closure, defaults and globals; an object to its attributes and its class's methods; a container
to its items. Only the names that some reached code uses are followed, so a trainer's history or a script's other
globals cost nothing. The insides of other libraries are not looked into.
"""

import argparse
import dataclasses
import functools
import os
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from plait.api.capture.bytecode import Use, names_in
from plait.api.model import Model
from plait.ir.dtypes import Array
from plait.ops import Tensor
from plait.state.module import Module, held
from plait.state.variable import Variable

#: What a place holds if it does not exist.
ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "absent"})()
#: A module that lacks these has its class's.
DEFAULTED = ("_training", "_frozen")
_LEAVES = (type(None), int, float, complex, str, bytes, np.generic, np.dtype, Tensor, Variable)
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
#: Code that uses one of these may read any attribute.
_REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "replace", "attrgetter"}


class Place(NamedTuple):
    """An entry of a dict or a list, a variable of a closure, or an attribute that lies in no dict."""

    holder: Any
    key: Any
    name: str

    @property
    def identity(self) -> Hashable:
        return id(self.holder), self.key

    def getter(self) -> Callable[[], Any]:
        holder, key, _ = self
        if isinstance(holder, type):
            return functools.partial(vars(holder).get, key, ABSENT)
        if isinstance(holder, dict):
            return functools.partial(holder.get, key, ABSENT)
        if isinstance(holder, list | deque):
            return lambda: holder[key] if key < len(holder) else ABSENT
        return functools.partial(getattr, holder, key, ABSENT)

    def set(self, value: Any) -> None:
        holder, key, _ = self
        if not isinstance(holder, dict | list | deque):
            delattr(holder, key) if value is ABSENT else setattr(holder, key, value)
        elif value is ABSENT:
            del holder[key]
        else:
            holder[key] = value


class Found(NamedTuple):
    """Something that was reached. It has no place if it lies in a tuple, or in anything else that never changes."""

    name: str
    value: Any
    place: Place | None = None
    #: Whether the program's own code reads it, rather than plait's.
    is_users: bool = True


class Reach:
    """`attributes` are those that reached code is known to use. The walk adds to them.

    It does not go on from the places that are `lifted`.
    """

    def __init__(self, roots: Sequence[Any], attributes: dict[str, Use], lifted: Set[Hashable] = frozenset()) -> None:
        self._attributes, self._lifted = attributes, lifted
        self._is_stable = False
        while not self._is_stable:
            self._walk(roots)

    def _walk(self, roots: Sequence[Any]) -> None:
        self.found: list[Found] = []
        #: The containers all of whose items are in `found`, and those of which only the length or the keys count.
        self.containers: list[Any] = []
        self.measured: list[Any] = []
        self.arrays: list[tuple[str, Array]] = []
        #: Random generators and iterators, which change as they are read.
        self.sources: list[tuple[str, Any]] = []
        self.asks_types, self._is_stable = False, True
        self._pending = deque((getattr(root, "__name__", type(root).__name__), root, Use.READ) for root in roots)
        opened: dict[tuple[int, Use], Any] = {}
        while self._pending:
            name, item, use = self._pending.popleft()
            is_new = isinstance(item, tuple | frozenset) or (id(item), use) not in opened
            if is_new and not isinstance(item, _LEAVES):
                opened[id(item), use] = item
                self._open(name, item, use)

    def _add(self, found: Found, use: Use = Use.READ) -> None:
        self.found.append(found)
        if not (self._lifted and found.place and found.place.identity in self._lifted):
            self._pending.append((found.name, found.value, use))

    def _add_place(self, place: Place, use: Use, *, is_users: bool = True) -> None:
        value = place.getter()()
        # Counting up a Variable or a Tensor is part of the graph.
        if use > Use.LOGGED or (use and isinstance(value, Variable | Module | Tensor)):
            self._add(Found(place.name, value, place, is_users), use if use is Use.MEASURED else Use.READ)

    def _open(self, name: str, item: Any, use: Use) -> None:
        if isinstance(item, np.ndarray):
            self.arrays += [(name, item)] * (use is Use.READ)
        elif isinstance(item, tuple | frozenset | list | deque | set | dict):
            self._open_container(name, item, use)
        elif isinstance(item, FunctionType):
            self._open_function(item)
        elif isinstance(item, MethodType | functools.partial | property | staticmethod | classmethod):
            parts = ("__self__", "__func__", "func", "args", "keywords", "fget", "fset")
            self._pending += ((name, getattr(item, part, None), Use.READ) for part in parts)
        elif isinstance(item, ModuleType):
            self._open_attributes(name, item, _is_users(item.__name__))
        elif isinstance(item, type):
            self._open_class(item, is_called=True)
        elif isinstance(item, Model):
            # Its graphs and weights are followed as settings.
            self._add_members(name, item, (), is_users=False)
        elif isinstance(item, Module):
            self._open_module(name, item)
        else:
            self._open_object(name, item, use)

    def _open_container(self, name: str, container: Any, use: Use) -> None:
        is_mutable = not isinstance(container, tuple | frozenset)
        self.found.append(Found(f"the length of {name}", len(container)))
        (self.containers if use is Use.READ else self.measured).extend([container] * is_mutable)
        if use is Use.MEASURED:
            return
        has_places = is_mutable and not isinstance(container, set)
        for key, item in container.items() if isinstance(container, dict) else enumerate(container):
            inner = f"{name}[{key!r}]" if isinstance(key, str | int) else f"an item of {name}"
            if isinstance(container, dict):
                self.found.append(Found(f"a key of {name}", key))
            self._add(Found(inner, item, Place(container, key, inner) if has_places else None))
        self._open_class(type(container))

    def _open_function(self, function: FunctionType) -> None:
        cells: dict[str, CellType] = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if not _is_users(function.__globals__.get("__name__")):
            # A transform or a decorator hands on to what it was given.
            given = [function.__wrapped__] if hasattr(function, "__wrapped__") else map(_contents, cells.values())
            self._pending += (
                (getattr(item, "__name__", type(item).__name__), item, Use.READ) for item in given if callable(item)
            )
            return
        names = names_in(function.__code__)
        self.asks_types |= names.asks_types
        reflective = dict.fromkeys(_REFLECTION & names.variables.keys(), Use.READ)
        iterating = dict.fromkeys({"next"} & names.variables.keys(), Use.READ)
        for attribute, use in {**names.attributes, **reflective, **iterating}.items():
            if use > self._attributes.get(attribute, Use.NONE):
                self._attributes[attribute], self._is_stable = use, False
        for name, use in names.variables.items():
            value = function.__globals__.get(name, ABSENT)
            if name in cells:
                self._add_place(Place(cells[name], "cell_contents", name), use)
            elif isinstance(value, ModuleType):
                self._pending.append((name, value, Use.READ))  # Not worth a look in every call.
            elif value is not ABSENT:
                self._add_place(Place(function.__globals__, name, name), use)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._pending += ((f"a default of {function.__name__}", item, Use.READ) for item in defaults)
        for key in vars(function).keys() & self._attributes.keys():
            self._add_place(Place(vars(function), key, f"{function.__name__}.{key}"), self._attributes[key])

    def _use_of(self, attribute: str) -> Use:
        is_reflected = not attribute.startswith("__") and not _REFLECTION.isdisjoint(self._attributes)
        return Use.READ if is_reflected else self._attributes.get(attribute, Use.NONE)

    def _open_class(self, kind: type, *, is_called: bool = False) -> None:
        for owner in kind.__mro__:
            for key, member in vars(owner).items() if _is_users(owner.__module__) else ():
                # Python calls these without naming them, and so does plait.
                is_implied = isinstance(member, FunctionType) and (key == "forward" or key.startswith("__"))
                is_constructor = key in ("__init__", "__post_init__", "__new__")
                use = Use.READ if is_implied else self._use_of(key)
                if (is_called or not is_constructor) and key not in ("__repr__", "__dict__", "_abc_impl"):
                    self._add_place(Place(owner, key, f"{owner.__name__}.{key}"), use)

    def _open_attributes(self, name: str, item: Any, is_followed: bool) -> None:
        if not is_followed:
            return
        if hasattr(item, "__dict__"):
            self.measured.append(vars(item))
            for key in list(vars(item)):
                use = self._attributes.get(key, Use.NONE) if isinstance(item, ModuleType) else self._use_of(key)
                self._add_place(Place(vars(item), key, f"{name}.{key}"), use)
        for key in _slots(type(item)):
            self._add_place(Place(item, key, f"{name}.{key}"), self._use_of(key))

    def _open_module(self, name: str, module: Module) -> None:
        """All that a module keeps is state, a counter too."""
        attributes, members = vars(module), module._members()
        is_layer = any(kind.__module__.startswith("plait.") and kind is not Module for kind in type(module).__mro__)
        if is_layer:
            keys = list(members)
            (self.containers if members is attributes else self.measured).append(attributes)
        else:
            parts = {path.partition(".")[0] for path, item in held(module) if isinstance(item, Variable | Module)}
            keys = [key for key in members if key in parts or self._use_of(key)]
            self.measured.append(attributes)
        self._add_members(name, module, keys, is_users=not is_layer)
        self._open_class(type(module))

    def _add_members(self, name: str, module: Module, keys: Sequence[str], *, is_users: bool) -> None:
        # These come first, so that a module that has gone back to the defaults looks as it did.
        for key in dict.fromkeys([*DEFAULTED, *keys]):
            place = Place(vars(module), key, f"{name}.{key}")
            self._add(Found(place.name, vars(module).get(key, getattr(type(module), key, ABSENT)), place, is_users))

    def _open_object(self, name: str, item: Any, use: Use) -> None:
        kind = type(item)
        if _is_generator(item) or (isinstance(item, Iterator) and "next" in self._attributes):
            self.sources.append((name, item))
        elif hasattr(kind, "__dlpack__") and use is Use.READ:
            with suppress(BufferError, RuntimeError, TypeError, ValueError):
                self.arrays.append((name, np.from_dlpack(item)))
        elif kind.__module__.startswith("plait.") and callable(item):
            # Such as a schedule, or a function with a custom derivative.
            self.containers.append(vars(item))
            for key, member in vars(item).items():
                self._add(Found(f"{name}.{key}", member, Place(vars(item), key, f"{name}.{key}"), is_users=False))
        elif kind.__module__.startswith("plait."):
            # Such as the steps of `fit`, which hold the loss.
            self._pending += ((key, x, Use.READ) for key, x in getattr(item, "__dict__", {}).items() if callable(x))
        else:
            is_record = dataclasses.is_dataclass(item) or isinstance(item, SimpleNamespace | argparse.Namespace)
            self._open_attributes(name, item, is_record or _is_users(kind.__module__))
            self._open_class(kind)
            if isinstance(item, Mapping) and isinstance(inner := getattr(item, "data", None), dict):
                self._pending.append((name, inner, use))  # A UserDict.


def _contents(cell: CellType) -> Any:
    return Place(cell, "cell_contents", "").getter()()


def _slots(kind: type) -> Iterable[str]:
    members = (item for owner in kind.__mro__ if "__slots__" in vars(owner) for item in vars(owner).items())
    return [key for key, member in members if isinstance(member, MemberDescriptorType)]


def _is_generator(item: Any) -> bool:
    return isinstance(item, random.Random) or type(item).__module__.startswith("numpy.random.")


@functools.cache
def _is_users(module_name: str | None) -> bool:
    """Whether a module is part of the program: it is not an installed one, or it is written with plait."""
    package = (module_name or "").partition(".")[0]
    if package == "plait" or package in sys.stdlib_module_names:
        return False
    module = sys.modules.get(module_name or "")
    if not (getattr(module, "__file__", None) or "").startswith(_INSTALLED):
        return True
    return any(_is_plaits(item) for item in vars(module).values())


def _is_plaits(item: Any) -> bool:
    if not isinstance(item, ModuleType | FunctionType | type):
        return False
    home = item.__name__ if isinstance(item, ModuleType) else item.__module__
    return str(home).partition(".")[0] == "plait"
