"""Layers without weights of their own: those that join other layers, or only remember the settings of a function."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

from plait import ops
from plait.errors import ArgumentError, DTypeError, OutOfRangeError
from plait.ir import sizes
from plait.nn.arguments import bind
from plait.ops import Tensor
from plait.ops.axes import as_integer
from plait.ops.sources import TensorLike
from plait.state.module import Module

Layer = Callable[[Any], Any]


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


class Sequential(Module):
    """Modules or functions, each applied to the result of the last. They are named "0", "1", ..., or by one dict."""

    def __init__(self, *layers: Layer | Mapping[str, Layer]) -> None:
        named = layers[0] if len(layers) == 1 and isinstance(layers[0], Mapping) else dict(enumerate(layers))
        self._names = tuple(map(str, named))
        for name, times in Counter(self._names).items():
            if times > 1 or hasattr(self, name):
                raise ArgumentError(f"a layer cannot be called {name!r}, which the Sequential already has.")
        for position, layer in enumerate(named.values()):
            self[position] = layer

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._names)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential({name: getattr(self, name) for name in self._names[index]})
        return getattr(self, self._name(index))

    def __setitem__(self, index: int, layer: Any) -> None:
        setattr(self, self._name(index), _callable(layer))

    def append(self, layer: Layer) -> Self:
        name = next(name for name in map(str, range(len(self), 2 * len(self) + 1)) if name not in self._names)
        setattr(self, name, _callable(layer))
        self._names += (name,)
        return self

    def _name(self, index: int) -> str:
        if (index := as_integer("Sequential", index)) not in range(-len(self), len(self)):
            raise OutOfRangeError(f"the Sequential has {len(self)} layers, but got the index {index!r}.")
        return self._names[index]

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input


class Residual(Sequential):
    """A Sequential that adds its input to its result."""

    def forward(self, input: Any) -> Any:
        return super().forward(input) + input


def _callable(layer: Any) -> Any:
    if not callable(layer) or isinstance(layer, type):
        got = f"the class {layer.__name__}" if isinstance(layer, type) else f"a {type(layer).__name__}"
        raise ops.complain("Sequential", "modules or functions, one an argument", got, kind=DTypeError)
    return layer


def flatten(input: TensorLike, start_dim: int = 1, end_dim: int = -1) -> Tensor:
    """Joins the axes from `start_dim` to `end_dim`, both included."""
    x = ops.asarray(input)
    first, last = (ops.normalize_axis("Flatten", axis, x) for axis in (start_dim, end_dim))
    if first > last:
        raise ops.complain("Flatten", "start_dim to be no later than end_dim", first, last, kind=ArgumentError)
    return ops.reshape(
        x, (*x.type.shape[:first], sizes.product(x.type.shape[first : last + 1]), *x.type.shape[last + 1 :])
    )


class Flatten(Applied, function=flatten): ...


class Identity(Module):
    """Returns its input: it stands where a layer has been taken out, and ignores that layer's arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input
