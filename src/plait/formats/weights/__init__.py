"""Named arrays with string metadata, in safetensors (whole or sharded) and npz. Nothing here can unpickle."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from plait.errors import ArgumentError, DTypeError, FormatError, MissingFileError
from plait.formats.files import destination, mapped, replacing
from plait.formats.onnx.locating import Place
from plait.formats.weights import npz, safetensors, shards
from plait.formats.weights.contents import RESERVED, Weights
from plait.ir import dtypes
from plait.ir.graph import quoted

__all__ = ["Weights", "read", "write"]

_USUAL_NAMES = ("model.safetensors", f"model{shards.SUFFIX}")
_KINDS = f'".safetensors", "{shards.SUFFIX}" or ".npz"'


def read(source: str | os.PathLike[str]) -> Weights:
    """From a file, an "hf://" address, or a folder with "model.safetensors" or its index. The arrays are read-only."""
    if not isinstance(source, str | os.PathLike):
        raise DTypeError(f"weights are read from a path, but got a {type(source).__name__}.")
    given = os.fsdecode(source)
    if os.path.isdir(given):
        found = [path for name in _USUAL_NAMES if os.path.exists(path := os.path.join(given, name))]
        if not found:
            raise MissingFileError(f"the folder {quoted(given)} has no {' or '.join(map(quoted, _USUAL_NAMES))}.")
        given = found[0]
    place = Place(given)
    try:
        if given.endswith(".json"):
            return shards.read(place)
        if given.endswith(".npz"):
            return npz.read(place.path)
        if given.endswith(".safetensors"):
            return safetensors.read(mapped(place.path))
    except FormatError as error:
        raise FormatError(f"cannot read weights from {quoted(given)}: {error}") from None
    except MissingFileError:
        raise
    except OSError as error:
        raise MissingFileError(f"cannot read weights from {quoted(given)}: {error.strerror}.") from None
    raise ArgumentError(
        f"a file of weights ends in {_KINDS}, but got {quoted(given)}.\n"
        "  PyTorch's own files are pickles, which can run code: convert them to safetensors."
    )


def write(
    path: str | os.PathLike[str],
    arrays: Mapping[str, Any],
    metadata: Mapping[str, str] | None = None,
    *,
    max_shard_bytes: int | None = None,
) -> None:
    """Atomically, in the format that the path ends in. An index gets shards of `max_shard_bytes` beside it."""
    if not all(isinstance(text, str) for item in (metadata or {}).items() for text in item):
        raise DTypeError(f"the metadata of weights must map strings to strings, but got {metadata!r}.")
    if wrong := [name for name in arrays if not isinstance(name, str) or name == RESERVED or "\0" in name]:
        raise ArgumentError(f"a weight cannot be called {wrong[0]!r}.")
    given = {name: np.asarray(array) for name, array in arrays.items()}
    native = {name: array.astype(dtypes.as_dtype(array.dtype), copy=False) for name, array in given.items()}
    weights = Weights(native, dict(metadata or {}))
    with destination(path, "set of weights") as path:
        if path.name.endswith(shards.SUFFIX):
            shards.write(path, weights, max_shard_bytes)
        elif max_shard_bytes is not None:
            raise ArgumentError(f'shards need a path that ends in "{shards.SUFFIX}", but got {quoted(str(path))}.')
        elif path.suffix in (".safetensors", ".npz"):
            with replacing(path) as file:
                (npz if path.suffix == ".npz" else safetensors).write(file, weights)
        else:
            raise ArgumentError(f"a file of weights ends in {_KINDS}, but got {quoted(str(path))}.")
