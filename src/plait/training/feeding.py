"""From any iterable of batches to the arguments of the loss, starting at any place."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import optree
from numpy.typing import NDArray

import plait
from plait.data.batching import Batches
from plait.data.collating import as_array


class Batch(NamedTuple):
    arrays: list[NDArray[Any]]
    #: Puts arrays back into the positional and the keyword arguments of the loss.
    structure: Any
    size: int

    @property
    def shapes(self) -> list[list[int]]:
        return [list(array.shape) for array in self.arrays]

    def given_to(self, function: Callable[..., Any]) -> Any:
        return function(*self.structure.unflatten(self.arrays))

    def digest(self) -> int:
        return zlib.crc32(b"".join(np.ascontiguousarray(array).tobytes() for array in self.arrays))


def require_batches(name: str, data: Any, epochs: int) -> None:
    if not isinstance(data, Iterable) or isinstance(data, Mapping | str) or _holds_columns(data):
        raise plait.DTypeError(
            f"{name} must be an iterable of batches, but got a {type(data).__name__}.\n"
            "  To cut arrays into batches, use plait.data.batches((xs, ys), 64)."
        )
    if epochs > 1 and isinstance(data, Iterator):
        raise plait.ArgumentError(f"{name} is an iterator, which is empty after one epoch. Give a list or a loader.")


def batches_of(data: Iterable[Any], epoch: int, start: int = 0) -> Iterator[Batch]:
    if isinstance(data, Batches):
        return map(_batch, data.epoch(epoch, start))
    # PyTorch's convention for an order that can be repeated.
    for part in (data, getattr(data, "sampler", None)):
        if set_epoch := getattr(part, "set_epoch", None):
            set_epoch(epoch)
    return map(_batch, itertools.islice(data, start, None))


def _holds_columns(data: Any) -> bool:
    return hasattr(data, "__array__") or (isinstance(data, tuple) and any(hasattr(x, "__array__") for x in data))


def _batch(given: Any) -> Batch:
    if isinstance(given, Mapping):
        if others := [key for key in given if not isinstance(key, str)]:
            raise plait.DTypeError(f"the keys of a batch name arguments of the loss, but one is {others[0]!r}.")
        arguments: Any = (), dict(given)
    else:
        arguments = tuple(given) if isinstance(given, tuple | list) else (given,), {}
    leaves, structure = optree.tree_flatten(arguments)
    # Flattening sorts the keys of a dict, but the size is that of the array that was given first.
    as_given = map(as_array, optree.tree_leaves([*arguments[0], *arguments[1].values()]))
    return Batch(list(map(as_array, leaves)), structure, next((len(array) for array in as_given if array.ndim), 1))
