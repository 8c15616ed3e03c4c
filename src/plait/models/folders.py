"""Finds the folder that holds a model's files, here or on the hub."""

import json
import os
import re
from pathlib import Path
from typing import Any, TypeAlias

import plait

Source: TypeAlias = str | os.PathLike[str]
_REPOSITORY = re.compile(r"(?:hf://)?(?P<name>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>.+))?")


def find_folder(source: Source, *patterns: str) -> Path:
    """`source` if it is a folder; else the hub's cache of that repository, with the files that match fetched."""
    if not isinstance(source, str | os.PathLike):
        raise plait.ArgumentError(f"a model is a folder or the name of a repository, but got {source!r}.")
    if os.path.isdir(source):
        return Path(source)
    if not (found := isinstance(source, str) and _REPOSITORY.fullmatch(source)):
        raise plait.MissingFileError(f'{os.fspath(source)!r} is no folder, nor a repository such as "owner/name".')
    try:
        return _download(found["name"], found["revision"], list(patterns))
    except Exception as error:  # The kinds depend on which HTTP library the hub's client is built on.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise plait.MissingFileError(
            f"{source!r} is no folder here, and cannot be fetched from the hub. Check the name and the network.\n"
            f"  {reason}"
        ) from error


def _download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    # They are slow to import, and a folder does not need them.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Progress(tqdm):
        """Shows nothing for files that are at hand."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 1})  # type: ignore[no-untyped-call]

    return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns, tqdm_class=Progress))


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
