"""A module's variables, to and from files."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from plait import ops
from plait.array import asarray
from plait.errors import ArgumentError, DTypeError
from plait.formats import weights as files
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import quoted, type_of
from plait.state.module import Module, every_name
from plait.state.variable import Variable

_Path = str | os.PathLike[str]


def save_weights(
    module: Module | Mapping[str, Any],
    path: _Path,
    metadata: Mapping[str, str] | None = None,
    *,
    max_shard_bytes: int | None = None,
) -> None:
    """Writes a module's variables, or a dict, to a ".safetensors", ".safetensors.index.json" or ".npz" file."""
    if not isinstance(module, Module | Mapping):
        raise DTypeError(f"save_weights needs a module or a dict first, but got a {type(module).__name__}.")
    arrays = module.variables() if isinstance(module, Module) else module
    files.write(path, arrays, metadata, max_shard_bytes=max_shard_bytes)


def read_weights(path: _Path) -> dict[str, Array]:
    """The read-only arrays in a file that `load_weights` could load. Safetensors are mapped, not read."""
    return files.read(path).arrays


def load_weights(module: Module, source: _Path | Mapping[str, Any], *, strict: bool = True) -> list[str]:
    """Sets a module's variables from a file, a folder, an "hf://" address or a dict: all of them, or else none.

    Floats are converted to each variable's type. Without `strict`, entries may be missing or extra, and the
    names of the variables that were left as they are come back.
    """
    if not isinstance(module, Module):
        raise DTypeError(f"load_weights needs a module first, but got a {type(module).__name__}.")
    if isinstance(source, Mapping):
        arrays = {str(name): asarray(value).compute() for name, value in source.items()}
    else:
        arrays = read_weights(source)
    places = dict(every_name(module))
    found: dict[Variable, Array] = {}
    faults = []
    for name, array in arrays.items():
        if (variable := places.get(name)) is None:
            faults += [f"extra: {quoted(name)}"] * strict
        elif array.shape != variable.shape or not _converts(array, variable):
            faults.append(f"misshapen: {quoted(name)} is {type_of(array)}, but should be {variable.value.type}")
        elif variable in found and found[variable].tobytes() != array.tobytes():
            faults.append(f"conflicting: {quoted(name)} differs from an entry that it is tied to")
        if variable is not None:
            found[variable] = array
    missing = [name for name, variable in module.variables().items() if variable not in found]
    if faults := faults + [f"missing: {quoted(name)}" for name in missing if strict]:
        lines = "".join(f"\n  {fault}" for fault in sorted(faults))
        raise ArgumentError(f"the weights do not fit the {type(module).__name__}, which is unchanged:{lines}")
    converted = {variable: array.astype(variable.dtype, copy=False) for variable, array in found.items()}
    for variable, array in converted.items():
        variable.value = ops.constant(array)
    return missing


def _converts(array: Array, variable: Variable) -> bool:
    if dtypes.is_float(variable.dtype):
        return dtypes.is_float(array.dtype)
    return not dtypes.is_float(array.dtype) and np.can_cast(array.dtype, variable.dtype)
