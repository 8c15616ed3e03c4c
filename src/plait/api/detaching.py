"""`plait.stop_gradient`, of tensors and of whatever holds them."""

import copy
import dataclasses
import functools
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
        return Detached(leaf)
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
    """Plain numbers and arrays stay what they are."""
    return optree.tree_map(
        lambda x: x if is_tensor_like(x) and not isinstance(x, Tensor | Variable) else _stopped(x), tree
    )


class Detached:
    """Stands for a module. Derivatives pass through the arguments of its methods, but not through its variables."""

    def __init__(self, module: Module) -> None:
        vars(self)["_module"] = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        member = getattr(self._module, name)
        if callable(member) and not isinstance(member, Module):
            return functools.partial(self._call, member)
        return _parts_stopped(member)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)

    def __getitem__(self, index: Any) -> Any:
        return _parts_stopped(self._module[index])

    def __repr__(self) -> str:
        return f"stop_gradient({self._module!r})"

    def _call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with Scope() as scope:
            scope.values.update({x: ops.stop_gradient(x.value) for x in self._module.variables().values()})
            result = method(*args, **kwargs)
        for variable, value in scope.written.items():
            variable._store(value)
        return optree.tree_map(lambda x: _stopped(x) if isinstance(x, Module | Variable) else x, result)
