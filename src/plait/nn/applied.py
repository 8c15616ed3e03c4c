"""Layers that have no weights, and only remember the settings of a function."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from plait.nn.arguments import bind
from plait.state.module import Module


class Applied(Module):
    """`class ReLU(Applied, function=relu)` is made with the function's settings, and called with its input."""

    _function: ClassVar[Callable[..., Any]]
    __signature__: ClassVar[inspect.Signature]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, last: str | None = None) -> None:
        """`last` names a setting that the layer takes after all the others, though the function does not."""
        if function is not None:
            _, *settings = inspect.signature(function).parameters.values()
            settings.sort(key=lambda setting: setting.name == last)
            cls._function, cls.__signature__ = function, inspect.Signature(settings)
            cls.__doc__ = f"`{function.__name__}` as a layer."

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        settings = bind(type(self).__name__, self.__signature__, args, kwargs)
        settings.apply_defaults()
        for name, value in settings.arguments.items():
            setattr(self, name, value)

    def forward(self, input: Any) -> Any:
        return type(self)._function(input, **{name: getattr(self, name) for name in self.__signature__.parameters})
