"""Named arrays with string metadata, in safetensors (whole or sharded) and npz. Nothing here can unpickle."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np

from plait.errors import ArgumentError, DTypeError, FormatError, MissingFileError
from plait.formats.file_types import FileType, mistaken_for
from plait.formats.files import destination, replacing
from plait.formats.locating import Place
from plait.formats.weights import npz, safetensors, shards
from plait.formats.weights.contents import RESERVED, LazyArray, LazyArrays, LazyWeights, Weights
from plait.ir import dtypes
from plait.ir.graph import quoted

__all__ = ["LazyArray", "LazyArrays", "Weights", "opened", "read", "write"]

_USUAL_NAMES = ("model.safetensors", f"model{shards.SUFFIX}")
_KINDS = f'".safetensors", "{shards.SUFFIX}" or ".npz"'


def read(source: str | os.PathLike[str], *, mmap: bool = False) -> Weights:
    """From a file, an "hf://" address, or a folder with "model.safetensors" or its index. The arrays are read-only."""
    with opened(source, mmap=mmap) as (arrays, metadata):
        return Weights({name: np.asarray(array) for name, array in arrays.items()}, metadata)


@contextmanager
def opened(source: str | os.PathLike[str], *, mmap: bool = False) -> Iterator[LazyWeights]:
    """The same, to be read piece by piece. What has been read is sound only if the block ends without an error."""
    if not isinstance(source, str | os.PathLike):
        raise DTypeError(f"weights are read from a path, but got a {type(source).__name__}.")
    given = _usual_file(os.fsdecode(source)) if os.path.isdir(source) else os.fsdecode(source)
    if not given.lower().endswith((".json", ".npz", ".safetensors")):
        raise _unknown_suffix(given)
    place = Place(given, mmap=mmap)
    try:
        with place.opened() as stream:
            yield _contents(stream, place)
    except FormatError as error:
        raise FormatError(f"cannot read weights from {quoted(given)}: {error}") from None
    except MissingFileError:
        raise
    except OSError as error:
        raise MissingFileError(f"cannot read weights from {quoted(given)}: {error.strerror}.") from None


def _usual_file(folder: str) -> str:
    names: list[str] = []
    with suppress(OSError):
        names = sorted(os.listdir(folder), reverse=True)  # Lower case comes first.
    found = [name for usual in _USUAL_NAMES for name in names if name.lower() == usual]
    if not found:
        raise MissingFileError(f"the folder {quoted(folder)} has no {' or '.join(map(quoted, _USUAL_NAMES))}.")
    return os.path.join(folder, found[0])


def _contents(stream: BinaryIO, place: Place) -> LazyWeights:
    suffix = place.given.rpartition(".")[2].lower()
    try:
        if suffix == "json":
            return shards.read(stream, place)
        return npz.read(stream) if suffix == "npz" else safetensors.read(place.file)
    except FormatError:
        expected = {"npz": FileType.NPZ, "safetensors": FileType.SAFETENSORS}.get(suffix)
        if mistake := mistaken_for(stream, suffix, expected):
            raise FormatError(f"it {mistake}") from None
        raise


def _unknown_suffix(given: str) -> ArgumentError:
    advice = "PyTorch's own files are pickles, which can run code: convert them to safetensors."
    if os.path.isfile(given):
        with suppress(OSError), open(given, "rb") as stream:
            if mistake := mistaken_for(stream):
                advice = f"It {mistake}"
    return ArgumentError(f"a file of weights ends in {_KINDS}, but got {quoted(given)}.\n  {advice}")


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
        if path.name.lower().endswith(shards.SUFFIX):
            shards.write(path, weights, max_shard_bytes)
        elif max_shard_bytes is not None:
            raise ArgumentError(f'shards need a path that ends in "{shards.SUFFIX}", but got {quoted(str(path))}.')
        elif (suffix := path.suffix.lower()) in (".safetensors", ".npz"):
            with replacing(path) as file:
                (npz if suffix == ".npz" else safetensors).write(file, weights)
        else:
            raise ArgumentError(f"a file of weights ends in {_KINDS}, but got {quoted(str(path))}.")
