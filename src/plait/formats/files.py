"""Writing a file so that, whenever the process dies, it holds the old contents or the new."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from plait.errors import ArgumentError, DTypeError, Error, MissingFileError
from plait.ir.graph import quoted

_PARTIAL = ".plait-{}.partial"


@contextmanager
def destination(given: str | os.PathLike[str], what: str) -> Iterator[Path]:
    """The path at which to save `what`. A failure of the system while writing becomes an error that names it."""
    if not isinstance(given, str | os.PathLike):
        raise DTypeError(f"a {what} is saved to a path, but got a {type(given).__name__}.")
    path = Path(os.fsdecode(given))
    if not os.path.isdir(path.parent):
        raise MissingFileError(f"there is no folder {quoted(str(path.parent))} to save the {what} in.")
    try:
        yield path
    except Error:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ArgumentError(f"cannot write {quoted(str(path))}: {reason}.") from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`. A link is replaced, not followed, and a mapping stays good."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError(f"{quoted(path.name)} is not a plain file")
    partial = path.with_name(_PARTIAL.format(os.urandom(8).hex()))
    try:
        with partial.open("xb") as file:
            yield file
            flush(file)
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_leftovers(folder: Path) -> None:
    """Deletes what killed writers have left, in a folder to which no other process is writing."""
    for partial in folder.glob(_PARTIAL.format("*")):
        with suppress(OSError):
            partial.unlink()


def flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
