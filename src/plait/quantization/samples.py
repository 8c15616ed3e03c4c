"""Checks the user's samples, and keeps half of them out of calibration."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from plait.errors import ArgumentError, DTypeError, Error, ShapeError
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import quoted, type_of
from plait.model.inputs import Port, as_inputs, describe
from plait.model.variants import Variant

#: One array for each input.
Sample: TypeAlias = Sequence[Array]


def split_samples(given: Any, ports: Mapping[str, Port], general: Variant) -> tuple[list[Sample], list[Sample]]:
    """The samples to calibrate with, and those to measure with. They alternate, in case they come sorted."""
    if isinstance(given, Mapping):
        feeds = _unstacked(given, ports)
    elif isinstance(given, Iterable) and not isinstance(given, str | bytes | np.ndarray):
        feeds = list(given)
    else:
        raise DTypeError(
            f"samples must be dicts of inputs, but got a {type(given).__name__}.\n  The model takes {describe(ports)}."
        )
    samples = [_checked(number, feed, ports, general) for number, feed in enumerate(feeds)]
    if len(samples) == 1 and not isinstance(given, Mapping):
        return split_samples(feeds[0], ports, general)
    if len(samples) < 2:
        raise ArgumentError(
            f"quantising needs at least 2 samples, half to calibrate with and half to measure the error on, but got"
            f" {len(samples) or 'none'}.\n  The model takes {describe(ports)}."
        )
    return samples[::2], samples[1::2]


def _unstacked(stacked: Mapping[str, Any], ports: Mapping[str, Port]) -> list[Mapping[str, Any]]:
    """Samples lie along a new first axis, or else along the input's own. A scalar serves all of them."""
    parts: dict[str, Sequence[Array]] = {}
    arrays = dict(zip(ports, as_inputs(ports, stacked), strict=True))
    for (name, port), array in zip(ports.items(), arrays.values(), strict=True):
        if array.ndim and port.shape is not None and array.ndim == len(port.shape):
            rows = max(port.shape[0], 1) if isinstance(port.shape[0], int) else 1
            parts[name] = [array[start : start + rows] for start in range(0, len(array), rows)]
        elif array.ndim:
            parts[name] = list(array)
    if len(counts := set(map(len, parts.values()))) > 1:
        got = ", ".join(f"{len(part)} of {quoted(name)}" for name, part in parts.items())
        raise ShapeError(f"the inputs need equally many samples along their first axes, but got {got}.")
    return [arrays | {name: part[i] for name, part in parts.items()} for i in range(max(counts, default=1))]


def _checked(number: int, feeds: Any, ports: Mapping[str, Port], general: Variant) -> Sample:
    try:
        arrays = as_inputs(ports, feeds)
    except Error as error:
        raise type(error)(f"in sample {number}, {error}") from None
    types = list(map(type_of, arrays))
    if not general.signature.accepts(types):
        got = describe(dict(zip(ports, types, strict=True)))
        raise ShapeError(f"the model takes {describe(ports)},\n  but sample {number} has {got}.")
    if (shaped := [array for array in arrays if array.ndim]) and not any(array.size for array in shaped):
        raise ShapeError(f"samples must hold something to measure an error on, but sample {number} is empty.")
    for name, array in zip(ports, arrays, strict=True):
        if dtypes.is_float(array.dtype) and np.isnan(array).any():
            raise ArgumentError(f"samples must be numbers, but sample {number} has NaN in input {quoted(name)}.")
    return arrays
