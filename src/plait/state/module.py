"""Modules: objects whose attributes hold variables and other modules."""

from collections.abc import Iterable, Mapping
from typing import Any

from plait.state.variable import Parameter, Variable


class Module:
    """The base of layers and models. A subclass sets attributes and defines `forward`."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def variables(self) -> dict[str, Variable]:
        """Every variable inside, by dotted name. One that is shared is listed once, by its first name."""
        found: dict[str, Variable] = {}
        seen: set[int] = set()
        pending: list[tuple[str, Any]] = [("", self)]
        while pending:
            name, item = pending.pop()
            if id(item) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, Variable):
                found[name] = item
            else:
                children = [(f"{name}.{key}" if name else str(key), child) for key, child in _children(item)]
                pending.extend(reversed(children))
        return found

    def parameters(self) -> dict[str, Parameter]:
        """The trainable variables, by dotted name."""
        return {
            name: variable for name, variable in self.variables().items() if isinstance(variable, Parameter)
        }

    def _members(self) -> Mapping[str, Any]:
        return vars(self)


def _children(item: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(item, Module):
        return item._members().items()
    if isinstance(item, Mapping):
        return item.items()
    return enumerate(item) if isinstance(item, list | tuple) else ()
