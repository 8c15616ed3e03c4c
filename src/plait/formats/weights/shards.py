"""Weights in several safetensors files, with an index that says which file holds each, as Hugging Face keeps them."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from plait.errors import FormatError
from plait.formats.file_types import FileType, mistaken_for
from plait.formats.files import replacing
from plait.formats.locating import Place
from plait.formats.weights import safetensors
from plait.formats.weights.contents import LazyWeights, Weights, json_object
from plait.ir.dtypes import Array
from plait.ir.graph import quoted
from plait.settings import count

SUFFIX = ".safetensors.index.json"
_USUAL_BYTES = 5 * 10**9


def read(stream: BinaryIO, index: Place) -> LazyWeights:
    homes = json_object(stream.read(), "it").get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise FormatError('it has no "weight_map" from names to files.')
    shards = {home: _shard(index, home) for home in dict.fromkeys(homes.values())}
    if lost := [f"{quoted(name)} in {quoted(home)}" for name, home in homes.items() if name not in shards[home].arrays]:
        raise FormatError(f"it promises weights that are not there: {', '.join(lost)}.")
    metadata = {key: value for shard in shards.values() for key, value in shard.metadata.items()}
    return LazyWeights({name: shards[home].arrays[name] for name, home in homes.items()}, metadata)


def _shard(index: Place, home: str) -> LazyWeights:
    file = index.data_file(home)
    with file.opened() as stream:
        try:
            return safetensors.read(file)
        except FormatError as error:
            if mistake := mistaken_for(stream, "safetensors", FileType.SAFETENSORS):
                raise FormatError(f"the shard {quoted(home)} {mistake}") from None
            raise FormatError(f"in the shard {quoted(home)}, {error}") from None


def write(index: Path, weights: Weights, most_bytes: int | None) -> None:
    """The shards of each save have new names, so replacing the index switches to all of them at once."""
    most_bytes = _USUAL_BYTES if most_bytes is None else count("max_shard_bytes", most_bytes)
    stem, stamp = index.name[: -len(SUFFIX)], os.urandom(4).hex()
    parts = _divided(weights.arrays, most_bytes)
    shards = {f"{stem}-{stamp}-{i:05}-of-{len(parts):05}.safetensors": part for i, part in enumerate(parts, 1)}
    homes = {name: home for home, part in shards.items() for name in part}
    total = sum(array.nbytes for array in weights.arrays.values())
    replaced = _own_shards(index, stem)
    try:
        for home, part in shards.items():
            with replacing(index.with_name(home)) as file:
                safetensors.write(file, Weights(part, weights.metadata))
        with replacing(index) as file:
            file.write(json.dumps({"metadata": {"total_size": total}, "weight_map": homes}, indent=2).encode())
    finally:
        for home in {*replaced, *shards} - _own_shards(index, stem):
            with suppress(OSError):
                index.with_name(home).unlink()


def _divided(arrays: dict[str, Array], most_bytes: int) -> list[dict[str, Array]]:
    """An array that is too large for any shard gets one to itself."""
    parts: list[dict[str, Array]] = []
    room = -1
    for name, array in arrays.items():
        if array.nbytes > room:
            parts.append({})
            room = most_bytes
        parts[-1][name] = array
        room -= array.nbytes
    return parts


def _own_shards(index: Path, stem: str) -> set[str]:
    """Those files in an index that `write` made for it. No other is ever removed."""
    try:
        homes = json.loads(index.read_bytes())["weight_map"].values()
        return set(filter(re.compile(rf"{re.escape(stem)}-[0-9a-f]{{8}}-\d+-of-\d+\.safetensors").fullmatch, homes))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return set()
