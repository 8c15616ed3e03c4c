"""Modules: objects whose attributes hold variables and other modules."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from plait.errors import UnsupportedError
from plait.state.variable import Parameter, Variable


class Module:
    """The base of layers and models. A subclass sets attributes and defines `forward`."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(f"{type(self).__name__} has no forward method.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def variables(self) -> dict[str, Variable]:
        """Every variable inside, by dotted name. One that is shared is listed once, by its first name."""
        return {name: item for name, item in contents(self) if isinstance(item, Variable)}

    def parameters(self) -> dict[str, Parameter]:
        """The trainable variables, by dotted name."""
        return {name: variable for name, variable in self.variables().items() if isinstance(variable, Parameter)}

    def _members(self) -> Mapping[str, Any]:
        return vars(self)


def contents(module: Module) -> Iterator[tuple[str, Any]]:
    """Everything inside a module that holds nothing further, by dotted name. A variable comes only once."""
    seen: set[int] = set()
    pending: list[tuple[str, Any]] = [("", module)]
    while pending:
        name, item = pending.pop()
        if isinstance(item, Variable | Module | Mapping | list):
            if id(item) in seen:
                continue
            seen.add(id(item))
        if (children := _children(item)) is None:
            yield name, item
        else:
            pending.extend(reversed([(f"{name}.{key}" if name else str(key), child) for key, child in children]))


def _children(item: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(item, Module):
        return item._members().items()
    if isinstance(item, Mapping):
        return item.items()
    return enumerate(item) if isinstance(item, list | tuple) else None
