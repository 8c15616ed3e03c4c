"""Finds the folder that holds a model's files, here or on the hub."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import plait

Source: TypeAlias = str | os.PathLike[str]
_REPOSITORY = re.compile(r"(?:hf://)?(?P<name>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>.+))?")
_INDEX, _SHARD = "model.safetensors.index.json", re.compile(r"[\w.-]+\.safetensors")


def find_folder(source: Source, name: str, *optional: str) -> Path:
    """`source` if it is a folder; else the hub's cache of that repository, with these files fetched."""
    return _found(source, lambda repository: repository.fetch(name, *optional))


def find_weights(source: Source) -> Path:
    """The same, for `model.safetensors` or its shards."""
    return _found(source, _Repository.fetch_weights)


class _Repository:
    """Files are asked for by name, since a mirror may serve them without a listing."""

    def __init__(self, name: str, revision: str | None) -> None:
        # It is slow to import, and a folder does not need it.
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

        self._revision, self._absent = revision, errors.EntryNotFoundError
        #: Why the hub gives no answer. Only the cache is then used, since the client would retry each file at length.
        self.silence: Exception | None = None
        try:
            with suppress(errors.HfHubHTTPError):
                get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision))
        except Exception as error:
            self.silence = error
        self._download = partial(hf_hub_download, name, local_files_only=self.silence is not None)

    def fetch(self, name: str, *optional: str) -> Path:
        folder = Path(self._download(name, revision=self._revision)).parent
        self._revision = folder.name  # The commit, which keeps the files together if the branch moves.
        for other in optional:
            with suppress(self._absent):
                self._download(other, revision=self._revision)
        return folder

    def fetch_weights(self) -> Path:
        with suppress(self._absent):
            return self.fetch("model.safetensors")
        folder = self.fetch(_INDEX)
        homes = read_json(folder / _INDEX).get("weight_map")
        # The reader of weights says what is wrong with an index, and which shard is missing.
        shards = sorted(set(map(str, homes.values()))) if isinstance(homes, dict) else []
        return self.fetch(_INDEX, *filter(_SHARD.fullmatch, shards))


def _found(source: Source, fetch: Callable[[_Repository], Path]) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise plait.ArgumentError(f"a model is a folder or the name of a repository, but got {source!r}.")
    if os.path.isdir(source):
        return Path(source)
    if os.path.isfile(source):
        raise plait.MissingFileError(
            f"{os.fspath(source)!r} is a file. Give the folder with config.json, after unpacking any archive."
        )
    if not (found := isinstance(source, str) and _REPOSITORY.fullmatch(source)):
        raise plait.MissingFileError(f'{os.fspath(source)!r} is no folder, nor a repository such as "owner/name".')
    repository = _Repository(found["name"], found["revision"])
    try:
        return fetch(repository)
    except plait.Error:
        raise
    except Exception as error:  # The kinds depend on which HTTP library the hub's client is built on.
        cause = repository.silence or error
        reason = " ".join(str(cause).split()) or type(cause).__name__
        raise plait.MissingFileError(
            f"{source!r} is no folder here, and cannot be fetched from the hub. Check the name and the network.\n"
            f"  {reason}"
        ) from cause


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8")
    except OSError as error:
        raise plait.MissingFileError(f"cannot read {str(path)!r}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise plait.FormatError(f"{str(path)!r} is not UTF-8 text.") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        contents = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise plait.FormatError(f"{str(path)!r} is not JSON: {error}.") from None
    if not isinstance(contents, dict):
        raise plait.FormatError(f"{str(path)!r} should hold a JSON object.")
    return contents
