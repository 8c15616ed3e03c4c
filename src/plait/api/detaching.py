"""`plait.stop_gradient`, of tensors and of whatever holds them."""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import optree

from plait import ops
from plait.api.trees import hidden_floats, is_tensor_like
from plait.errors import DTypeError
from plait.ops import Tensor
from plait.state.module import Module
from plait.state.variable import Scope, Variable


def stop_gradient(tree: Any) -> Any:
    """The same values, which derivatives treat as constants. A module is called with its weights held constant."""
    return optree.tree_map(_stopped, tree)


def _stopped(leaf: Any) -> Any:
    if is_tensor_like(leaf):
        return ops.stop_gradient(ops.asarray(leaf))
    if isinstance(leaf, Module):
        return _detached(leaf)
    if not (hidden := hidden_floats(leaf)):
        return leaf
    if not dataclasses.is_dataclass(leaf):
        need = "tensors, modules, or tuples, lists, dicts and dataclasses of them"
        raise ops.complain("stop_gradient", need, f"a {type(leaf).__name__} that holds {hidden}", kind=DTypeError)
    twin = copy.copy(leaf)
    for field in dataclasses.fields(leaf):
        object.__setattr__(twin, field.name, _parts_stopped(getattr(leaf, field.name)))
    return twin


def _parts_stopped(tree: Any) -> Any:
    """Plain numbers and arrays stay what they are, and a variable can still be assigned to."""

    def part(leaf: Any) -> Any:
        if isinstance(leaf, Variable):
            return _Held(leaf)
        return leaf if is_tensor_like(leaf) and not isinstance(leaf, Tensor) else _stopped(leaf)

    return optree.tree_map(part, tree)


class _Held(Variable):
    """Another variable, whose value is read as a constant."""

    def __init__(self, variable: Variable) -> None:
        self._variable, self._tensor = variable, Tensor(variable._tensor.type)

    @property
    def value(self) -> Tensor:
        return ops.stop_gradient(self._variable.value)

    @value.setter
    def value(self, value: Any) -> None:
        self._variable.value = value


#: One for each module, so that `jit` knows it again.
_stand_ins: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


def _detached(module: Module) -> Module:
    return module if type(module) is Detached else _stand_ins.setdefault(id(module), Detached(module))


class Detached(Module):
    """Stands for a module. Derivatives pass through the arguments of its methods, but not through its variables."""

    _module: Any

    def __init__(self, module: Module) -> None:
        object.__setattr__(self, "_module", module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._module, *args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in ("_module", "_call", "__reduce_ex__"):
            return object.__getattribute__(self, name)
        member = getattr(self._module, name)
        if name.startswith("_"):
            return member
        if callable(member) and not isinstance(member, Module):
            return functools.partial(self._call, member)
        return _parts_stopped(member)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)

    def __getitem__(self, index: Any) -> Any:
        return _parts_stopped(self._module[index])

    def __len__(self) -> int:
        return len(self._module)

    def __bool__(self) -> bool:
        return bool(self._module)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _detached, (self._module,)

    def __repr__(self) -> str:
        return f"stop_gradient({self._module!r})"

    def _call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with Scope() as scope:
            scope.values.update({x: ops.stop_gradient(x.value) for x in self._module.variables().values()})
            result = method(*args, **kwargs)
        for variable, value in scope.written.items():
            variable._store(value)
        return optree.tree_map(lambda x: _parts_stopped(x) if isinstance(x, Module | Variable) else x, result)
