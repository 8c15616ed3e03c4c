"""Walks from a function and its arguments to all the Python state that they can reach.

A function leads to its closure, defaults and globals; an object to its attributes and its class's methods; a container
to its items. Only the names that some reached code uses are followed, so a trainer's history or a script's other
globals cost nothing. The code of other libraries is not looked into.
"""

import argparse
import dataclasses
import functools
import gc
import io
import os
import random
import sys
import sysconfig
import threading
import weakref
from collections import ChainMap, UserDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence, Set
from contextlib import suppress
from contextvars import ContextVar
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import optree

from plait.api.capture.bytecode import Names, Use, names_in
from plait.api.detaching import Detached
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
_BUILT_IN = (tuple, frozenset, list, deque, set, dict)
_VIEWS_OF_DICTS = (ChainMap, UserDict, type(os.environ))
# Where a change is only looked for, to be refused, larger containers and arrays are not worth a copy in each trace.
_MOST_SKIMMED = 1024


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
        if isinstance(holder, Mapping):
            return functools.partial(holder.get, key, ABSENT)
        if isinstance(holder, ContextVar):
            return functools.partial(holder.get, ABSENT)
        if isinstance(holder, list | deque):
            return lambda: holder[key] if key < len(holder) else ABSENT
        return functools.partial(getattr, holder, key, ABSENT)

    def set(self, value: Any) -> None:
        holder, key, _ = self
        if isinstance(holder, ContextVar):
            holder.set(value)
        elif not isinstance(holder, MutableMapping | list | deque):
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
    #: False if no reached code assigns to it, so that a change is another thread's.
    is_assigned: bool = True


@dataclasses.dataclass
class Vocabulary:
    """What all the reached code names. It only grows, and a walk is repeated until it does not."""

    attributes: dict[str, Use] = dataclasses.field(default_factory=dict)
    assigned: set[str] = dataclasses.field(default_factory=set)
    strings: set[str] = dataclasses.field(default_factory=set)
    reflects: bool = False

    def learn(self, names: Names) -> bool:
        """Returns whether anything was new."""
        further = {name: use for name, use in names.attributes.items() if use > self.attributes.get(name, Use.NONE)}
        is_known = names.assigned <= self.assigned and names.strings <= self.strings and names.reflects <= self.reflects
        self.attributes |= further
        self.assigned |= names.assigned
        self.strings |= names.strings
        self.reflects |= names.reflects
        return bool(further) or not is_known

    def use_of(self, attribute: str) -> Use:
        is_reflected = self.reflects and not attribute.startswith("__")
        return Use.READ if is_reflected else self.attributes.get(attribute, Use.NONE)


class Reach:
    """It does not go on from places that are `lifted`. A `least` use leaves out all that matters less, and skims."""

    def __init__(
        self, roots: Sequence[Any], vocabulary: Vocabulary, lifted: Set[Hashable] = frozenset(), least: Use = Use.NONE
    ) -> None:
        self._vocabulary, self._lifted, self._least = vocabulary, lifted, least
        self._has_learnt = True
        while self._has_learnt:
            self._walk(roots)

    def _walk(self, roots: Sequence[Any]) -> None:
        self.found: list[Found] = []
        #: The containers all of whose items are in `found`, and those of which only the length or some keys count.
        self.containers: list[Any] = []
        self.measured: list[Any] = []
        self.arrays: list[tuple[str, Array]] = []
        #: Random generators and iterators, which change as they are read.
        self.sources: list[tuple[str, Any]] = []
        self.asks_types = self._has_learnt = False
        self._pending: deque[tuple[str, Any, Use]] = deque()
        self._pass_on(roots)
        opened: dict[tuple[int, Use], Any] = {}
        while self._pending:
            name, item, use = self._pending.popleft()
            is_new = isinstance(item, tuple | frozenset) or (id(item), use) not in opened
            if is_new and not isinstance(item, _LEAVES):
                opened[id(item), use] = item
                self._open(name, item, use)
        if "random" in self._vocabulary.attributes and (shared := sys.modules.get("numpy.random")):
            self.sources.append(("numpy.random", shared))

    def _pass_on(self, items: Iterable[Any]) -> None:
        """For what is held for good, by something that has no name for it."""
        self._pending += ((_name_of(item), item, Use.READ) for item in items)

    def _add(self, found: Found, use: Use = Use.READ) -> None:
        self.found.append(found)
        if not (self._lifted and found.place and found.place.identity in self._lifted):
            self._pending.append((found.name, found.value, use))

    def _add_named(self, place: Place, name: str, use: Use) -> None:
        """A variable or an attribute, which the code calls `name`."""
        value = place.getter()()
        if self._matters(use, value):
            is_assigned = name in self._vocabulary.assigned or self._vocabulary.reflects
            self._add(Found(place.name, value, place, is_assigned=is_assigned), use)

    def _matters(self, use: Use, value: Any) -> bool:
        if use is not Use.LOGGED:
            return use >= max(self._least, Use.LOGGED)
        # A log is a plain list, or in a skim a count. The methods of anything else are part of the trace.
        return not (isinstance(value, _BUILT_IN) or (self._least and isinstance(value, int | float)))

    def _open(self, name: str, item: Any, use: Use) -> None:
        if isinstance(item, np.ndarray):
            is_skimmed = self._least and item.size > _MOST_SKIMMED
            self.arrays += [(name, item)] * (use is not Use.MEASURED and not is_skimmed)
        elif isinstance(item, MappingProxyType):
            self._pending += ((name, shown, use) for shown in gc.get_referents(item))
        elif isinstance(item, Mapping) and (use in (Use.KEYED, Use.STORED) or not isinstance(item, dict)):
            self._open_by_key(name, item, use)
        elif isinstance(item, _BUILT_IN):
            self._open_container(name, item, use)
        elif isinstance(item, FunctionType):
            self._open_function(item)
        elif isinstance(
            item, MethodType | BuiltinMethodType | functools.partial | property | staticmethod | classmethod
        ):
            parts = ("__self__", "__func__", "func", "args", "keywords", "fget", "fset")
            self._pending += ((name, getattr(item, part, None), Use.READ) for part in parts)
        elif isinstance(item, ModuleType):
            self._open_python_module(name, item)
        elif isinstance(item, type):
            self._open_class(item, is_called=True)
        elif type(item) is Detached:
            self._pending.append((name, item._module, use))
        elif isinstance(item, Module) and item._is_opaque:
            self._add_members(name, item, (), is_users=False)
        elif isinstance(item, Module):
            self._open_module(name, item)
        else:
            self._open_object(name, item)

    def _open_container(self, name: str, container: Any, use: Use) -> None:
        is_mutable = not isinstance(container, tuple | frozenset)
        is_measured = use is Use.MEASURED and type(container) in _BUILT_IN
        is_closed = is_measured or (self._least and len(container) > _MOST_SKIMMED)
        self.found.append(Found(f"the length of {name}", len(container)))
        (self.measured if is_closed else self.containers).extend([container] * is_mutable)
        if is_closed:
            return
        has_places = is_mutable and not isinstance(container, set)
        for key, item in list(container.items() if isinstance(container, dict) else enumerate(container)):
            inner = f"{name}[{key!r}]" if isinstance(key, str | int) else f"an item of {name}"
            if isinstance(container, dict):
                self.found.append(Found(f"a key of {name}", key))
            self._add(Found(inner, item, Place(container, key, inner) if has_places else None))
        self._open_instance(name, container)

    def _open_by_key(self, name: str, mapping: Mapping[Any, Any], use: Use) -> None:
        keys: Iterable[Any] = sorted(self._vocabulary.strings)
        if use not in (Use.KEYED, Use.STORED):
            keys = list(mapping) if isinstance(mapping, _VIEWS_OF_DICTS) else ()
            self.measured += [mapping] * bool(keys)
        elif not isinstance(mapping, (dict, *_VIEWS_OF_DICTS)):
            keys = ()
        for key in keys:
            place = Place(mapping, key, f"{name}[{key!r}]")
            self._add(Found(place.name, place.getter()(), place))
        self._open_instance(name, mapping)

    def _open_function(self, function: FunctionType) -> None:
        cells: dict[str, CellType] = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if not _is_users(function.__globals__.get("__name__")):
            # A transform or a decorator hands on to what it was given.
            given = [function.__wrapped__] if hasattr(function, "__wrapped__") else map(_contents, cells.values())
            self._pass_on(filter(callable, (*given, *getattr(function, "registry", {}).values())))
            return
        names = names_in(function.__code__)
        self.asks_types |= names.asks_types
        self._has_learnt |= self._vocabulary.learn(names)
        for name, use in names.variables.items():
            value = function.__globals__.get(name, ABSENT)
            if name in cells:
                self._add_named(Place(cells[name], "cell_contents", name), name, use)
            elif isinstance(value, ModuleType):
                self._pass_on([value])  # Not worth a look in every call.
            elif value is not ABSENT:
                self._add_named(Place(function.__globals__, name, name), name, use)
        self._pass_on(sys.modules.get(name) for name in sorted(names.imports))
        self._pass_on([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()])
        self._open_namespace(function.__name__, vars(function), self._vocabulary.attributes.get)

    def _open_python_module(self, name: str, module: ModuleType) -> None:
        if module is random or module.__name__ == "numpy.random":
            self.sources.append((module.__name__, module))
        elif module is os and "environ" in self._vocabulary.attributes:
            self._pending.append(("os.environ", os.environ, self._vocabulary.attributes["environ"]))
        elif _is_users(module.__name__):
            self._open_namespace(name, vars(module), self._vocabulary.attributes.get)

    def _open_namespace(self, name: str, namespace: dict[str, Any], use_of: Callable[[str], Use | None]) -> None:
        for key in list(namespace):
            if use := use_of(key):
                self._add_named(Place(namespace, key, f"{name}.{key}"), key, use)

    def _open_class(self, kind: type, *, is_called: bool = False) -> None:
        for owner in kind.__mro__:
            for key, member in vars(owner).items() if _is_users(owner.__module__) else ():
                # Python calls these without naming them, and so does plait.
                is_implied = isinstance(member, FunctionType) and (key == "forward" or key.startswith("__"))
                is_constructor = key in ("__init__", "__post_init__", "__new__")
                use = self._vocabulary.use_of(key)
                if callable(member) and (use or is_implied):
                    use = Use.READ
                if (is_called or not is_constructor) and key not in ("__repr__", "__dict__", "_abc_impl"):
                    self._add_named(Place(owner, key, f"{owner.__name__}.{key}"), key, use)

    def _open_instance(self, name: str, item: Any) -> None:
        """The attributes and methods of a record, or of an instance of one of the program's classes."""
        is_record = dataclasses.is_dataclass(item) or isinstance(item, SimpleNamespace | argparse.Namespace)
        if not (is_record or _is_users(type(item).__module__)):
            self._skim_instance(name, item)
            return
        if hasattr(item, "__dict__"):
            self.measured.append(vars(item))
            self._open_namespace(name, vars(item), self._vocabulary.use_of)
        self._open_unlisted(name, item, _slots(type(item)))
        self._open_class(type(item))

    def _skim_instance(self, name: str, item: Any) -> None:
        """Of another library's object, only its arrays: those of a sparse matrix, or of a fitted scaler."""
        members = getattr(item, "__dict__", {})
        for key, member in list(members.items()):
            if isinstance(member, np.ndarray):
                self._add(Found(f"{name}.{key}", member, Place(members, key, f"{name}.{key}"), is_users=False))
        # SciPy's distributions and scikit-learn's estimators draw from this.
        if hasattr(type(item), "random_state") or "random_state" in members:
            self.sources += [(name, item.random_state)] * _is_generator(item.random_state)

    def _open_unlisted(self, name: str, item: Any, keys: Iterable[str]) -> None:
        for key in keys:
            self._add_named(Place(item, key, f"{name}.{key}"), key, self._vocabulary.use_of(key))

    def _open_module(self, name: str, module: Module) -> None:
        """All that a module keeps is state, a log too."""
        attributes, members = vars(module), module._members()
        is_layer = any(kind.__module__.startswith("plait.") and kind is not Module for kind in type(module).__mro__)
        if is_layer:
            keys = list(members)
            (self.containers if members is attributes else self.measured).append(attributes)
        else:
            parts = {path.partition(".")[0] for path, item in held(module) if isinstance(item, Variable | Module)}
            keys = [key for key in members if key in parts or self._is_used(key, members[key])]
            self.measured.append(attributes)
        self._add_members(name, module, keys, is_users=not is_layer)
        self._open_class(type(module))

    def _is_used(self, key: str, value: Any) -> bool:
        use = self._vocabulary.use_of(key)
        return self._matters(use, value) or (use is Use.LOGGED and not self._least)

    def _add_members(self, name: str, module: Module, keys: Sequence[str], *, is_users: bool) -> None:
        # These come first, so that a module that has gone back to the defaults looks as it did.
        for key in dict.fromkeys([*DEFAULTED, *keys]):
            place = Place(vars(module), key, f"{name}.{key}")
            value = vars(module).get(key, getattr(type(module), key, ABSENT))
            is_keyed = is_users and self._vocabulary.use_of(key) is Use.KEYED and not _holds_variables(value)
            self._add(Found(place.name, value, place, is_users), Use.KEYED if is_keyed else Use.READ)

    def _open_object(self, name: str, item: Any) -> None:
        kind = type(item)
        if _is_generator(item) or (isinstance(item, Iterator) and not isinstance(item, io.IOBase)):
            self.sources.append((name, item))
        elif hasattr(kind, "__dlpack__"):
            with suppress(BufferError, RuntimeError, TypeError, ValueError):
                self._open(name, np.from_dlpack(item), Use.READ)
        elif kind.__module__.startswith("plait.") and callable(item):
            # Such as a schedule, or a function with a custom derivative.
            self.containers.append(vars(item))
            for key, member in vars(item).items():
                self._add(Found(f"{name}.{key}", member, Place(vars(item), key, f"{name}.{key}"), is_users=False))
        elif kind.__module__.startswith("plait."):
            # Such as the steps of `fit`, which hold the loss.
            self._pass_on(filter(callable, getattr(item, "__dict__", {}).values()))
        elif isinstance(item, ContextVar):
            place = Place(item, None, name)
            self._add(Found(name, place.getter()(), place))
        elif isinstance(item, threading.local) or kind in weakref.ProxyTypes:
            self._open_unlisted(name, item, list(vars(item)))
        elif isinstance(item, weakref.ref):
            self._pending.append((name, item(), Use.READ))
        elif hasattr(kind, "cache_info"):
            self._open_cached(item)
        else:
            self._open_instance(name, item)

    def _open_cached(self, function: Any) -> None:
        """What it wraps, and what it has returned. Its own tables are watched, but never put back as they were."""
        for part in gc.get_referents(function):
            if type(part) is dict:
                self.measured.append(part)
                self._pass_on(list(part.values()))
            elif not isinstance(part, type):
                self._pass_on([part])


def _name_of(item: Any) -> str:
    return item.__name__ if isinstance(item, FunctionType | ModuleType | type) else type(item).__name__


def _holds_variables(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(x, Variable | Module) for x in optree.tree_leaves(value))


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
