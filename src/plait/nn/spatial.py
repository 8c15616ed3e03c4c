"""What pooling and convolution share: one definition for one, two and three spatial axes."""

import functools
import inspect
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeAlias, TypeVar

from plait import ops
from plait.errors import ArgumentError
from plait.nn.arguments import strict
from plait.ops import Tensor

#: One number for all spatial axes, or one for each.
PerAxis: TypeAlias = int | Sequence[int]
_P = ParamSpec("_P")
_R = TypeVar("_R")


class Space(NamedTuple):
    name: str
    rank: int

    def each(self, argument: str, given: Any, least: int = 1) -> list[int]:
        numbers = list(given) if isinstance(given, Sequence) else [given]
        numbers *= self.rank if len(numbers) == 1 else 1
        if len(numbers) != self.rank or not all(isinstance(n, Integral) and int(n) >= least for n in numbers):
            need = f"{argument} as a whole number of at least {least}, or one for each spatial axis"
            raise ops.complain(self.name, need, repr(given), kind=ArgumentError)
        return list(map(int, numbers))

    def axes(self, x: Tensor) -> range:
        """The spatial axes of an input, which has channels before them, and perhaps a batch."""
        if x.ndim - self.rank not in (1, 2):
            raise ops.complain(self.name, f"an input of rank {self.rank + 1} or {self.rank + 2}", x.type)
        return range(x.ndim - self.rank, x.ndim)


def of_rank(rank: int, function: Callable[Concatenate[Space, _P], _R]) -> Callable[_P, _R]:
    """`function` for `rank` spatial axes, named and documented as users see it."""
    space = Space(f"{function.__name__.lstrip('_')}{rank}d", rank)

    def bound(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return function(space, *args, **kwargs)

    bound.__name__ = bound.__qualname__ = space.name
    bound.__doc__, bound.__module__ = function.__doc__, function.__module__
    vars(bound)["__signature__"] = inspect.signature(functools.partial(function, space))
    return strict(bound)
