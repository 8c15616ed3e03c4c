"""From a list of examples to one batch."""

from collections.abc import Mapping, Sequence, Set, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

import plait
from plait.array.conversion import foreign_array


def collate(examples: Sequence[Any], pad: float | None = None) -> Any:
    """Stacks examples along a new first axis. Tuples and dicts are stacked field by field.

    Python's floats become float32. With `pad`, arrays of different sizes are filled up with it at their ends.
    """
    if not isinstance(examples, Sized) or isinstance(examples, Mapping | Set):
        raise plait.DTypeError(f"collate needs a list of examples, but got a {type(examples).__name__}.")
    if not len(examples):
        raise plait.ArgumentError("collate needs at least one example.")
    first, kinds = examples[0], [_fields(example) for example in examples]
    if others := [kind for kind in kinds if kind != kinds[0]]:
        raise plait.ArgumentError(f"examples must be alike, but one is {_spell(kinds[0])} and one {_spell(others[0])}.")
    if isinstance(first, Mapping):
        return {key: collate([example[key] for example in examples], pad) for key in first}
    if isinstance(first, tuple):
        return tuple(collate(column, pad) for column in zip(*examples, strict=True))
    return _stacked([as_array(example) for example in examples], pad)


def as_array(value: Any) -> NDArray[Any]:
    """Arrays, and PyTorch's tensors, are not copied."""
    array = foreign_array(value if hasattr(value, "__array__") else plait.asarray(value))
    if array.dtype.kind in "OSUT":
        raise plait.DTypeError(f"a batch holds numbers, but got an array of {array.dtype}.")
    return array


def _fields(example: Any) -> set[Any] | int | None:
    if isinstance(example, Mapping):
        return set(example)
    return len(example) if isinstance(example, tuple) else None


def _spell(fields: set[Any] | int | None) -> str:
    if isinstance(fields, set):
        return f"a dict of {sorted(fields, key=str)}"
    return "an array" if fields is None else f"a tuple of {fields}"


def _stacked(arrays: Sequence[NDArray[Any]], pad: float | None) -> NDArray[Any]:
    # An empty list has no element type of its own.
    dtype = plait.result_type(*({x.dtype for x in arrays if x.size} or {arrays[0].dtype}))
    shapes = sorted({x.shape for x in arrays})
    if len(shapes) > 1 and (pad is None or len(set(map(len, shapes))) > 1):
        raise plait.ShapeError(
            f"examples must have one shape, but got {list(shapes[0])} and {list(shapes[-1])}.\n"
            "  To pad them, use collate=functools.partial(plait.data.collate, pad=0). To batch whole arrays\n"
            "  side by side, give them as a tuple, not a list."
        )
    if len(shapes) > 1 and not _holds(dtype, pad):
        raise plait.ArgumentError(f"pad must be a number that {dtype} can hold, but got {pad!r}.")
    batch = np.full((len(arrays), *map(max, zip(*shapes, strict=True))), pad if len(shapes) > 1 else 0, dtype)
    for i, x in enumerate(arrays):
        batch[i, ...][tuple(map(slice, x.shape))] = x
    return batch


def _holds(dtype: Any, number: Any) -> bool:
    if not isinstance(number, int | float | np.integer | np.floating | np.bool_):
        return False
    if plait.isdtype(dtype, "real floating"):
        return True
    low, high = (0, 1) if dtype == plait.bool else (plait.iinfo(dtype).min, plait.iinfo(dtype).max)
    return bool(low <= number <= high and number == int(number))
