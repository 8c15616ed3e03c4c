"""Finds a model's file, and the files of external data that it may read."""

import os
import posixpath
from pathlib import Path, PureWindowsPath

from plait.errors import ArgumentError, FormatError, MissingFileError
from plait.formats.files import mapped
from plait.ir.graph import quoted

_HUB = "hf://"
LFS_POINTER = b"version https://git-lfs"


class Place:
    """Where a model lies. External data must lie in the folder given, or in the one that links lead to."""

    def __init__(self, given: str) -> None:
        if "\0" in given:
            raise MissingFileError(f"cannot read {quoted(given)}: no path holds a null character.")
        self.given = given
        self._url = given if given.startswith(_HUB) else None
        self.path = _fetch(given) if self._url else Path(given)
        self.mapped: dict[str, memoryview] = {}

    def data(self, location: str) -> memoryview:
        """The read-only contents of the file that a tensor names."""
        if location not in self.mapped:
            path = self._find(location)
            try:
                contents = mapped(path)
            except OSError as error:
                raise MissingFileError(f"cannot read the data file {quoted(location)}: {error.strerror}.") from None
            if contents[: len(LFS_POINTER)] == LFS_POINTER:
                raise FormatError(f"the data file {quoted(location)} is a Git LFS pointer; run `git lfs pull`.")
            self.mapped[location] = contents
        return self.mapped[location]

    def _find(self, location: str) -> Path:
        outside = FormatError(f"the model names external data at {quoted(location)}, outside its own folder.")
        # Windows' rules find both kinds of absolute path.
        if "\0" in location or PureWindowsPath(location).anchor:
            raise outside
        if self._url:
            if posixpath.normpath(location).split("/")[0] == "..":
                raise outside
            return _fetch(f"{posixpath.dirname(self._url)}/{posixpath.normpath(location)}")
        folders = [Path(os.path.realpath(self.path.parent)), Path(os.path.realpath(self.path)).parent]
        candidates = [Path(os.path.realpath(folder / location)) for folder in folders]
        allowed = [path for path in candidates if any(map(path.is_relative_to, folders))]
        if found := [path for path in allowed if os.path.isfile(path)]:
            return found[0]
        if candidates[0] not in allowed:
            raise outside
        raise MissingFileError(
            f"the model keeps weights in {quoted(location)}, but {quoted(str(folders[0]))} has no such file."
        )


def _fetch(url: str) -> Path:
    """The file in the Hugging Face cache, downloaded if need be. `repo@revision` names a branch or commit."""
    parts = url.removeprefix(_HUB).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ArgumentError(f'{quoted(url)} should have the form "{_HUB}owner/repo/file.onnx".')
    import huggingface_hub  # Slow to import, and seldom needed.

    owner, (repo, _, revision), name = parts[0], parts[1].partition("@"), parts[2]
    try:
        return Path(huggingface_hub.hf_hub_download(f"{owner}/{repo}", name, revision=revision or None))
    except Exception as error:  # The kinds depend on which HTTP library the hub's client is built on.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise MissingFileError(f"cannot fetch {quoted(url)}: {reason}") from error
