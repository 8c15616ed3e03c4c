"""Arrays in .npy, .npz and .pb files, and text. Nothing here ever pickles or unpickles."""

import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

import plait
from plait.formats.files import destination, replacing
from plait.formats.onnx.element_types import STRING, is_narrow
from plait.ir.graph import quoted

LONGEST_ZIP_NAME = 0xFFFF


def read_npy(path: Path) -> NDArray[Any]:
    with _reading(path, "an .npy file"), path.open("rb") as file:
        return _read_array(file)


def read_npz(path: Path) -> dict[str, NDArray[Any]]:
    arrays = {}
    with _reading(path, "an .npz file"), zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                arrays[member.removesuffix(".npy")] = _read_array(file)
    return arrays


def read_pb(path: Path) -> tuple[str, NDArray[Any]]:
    from plait.formats.onnx.tensor_files import read_tensor  # Importing onnx is slow, so only this pays for it.

    with _reading(path, "an ONNX tensor"):
        return read_tensor(path)


def require_destination(path: Path, source: str) -> None:
    """Finds the usual slips before any time is spent on the model."""
    if not os.path.isdir(path.parent):
        raise plait.MissingFileError(f"there is no folder {quoted(path.parent)} for the output file.")
    if os.path.realpath(path) == os.path.realpath(source):
        raise plait.ArgumentError(f"writing {quoted(path)} would destroy the model.")


def write_text(path: Path, text: str) -> None:
    with destination(path, "file"), replacing(path) as file:
        file.write(text.encode())


def require_npz_destination(path: Path) -> None:
    if path.suffix != ".npz":
        raise plait.ArgumentError(f"the output file's name must end in .npz, but got {quoted(path)}.")
    require_destination(path, "")


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    """Replaces the file whole or not at all. `np.savez` would take the name "file" for its own argument."""
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise plait.UnsupportedError(
                f"an .npz file holds only tensors, and output {quoted(name)} is none. Try --json."
            )
    with destination(path, "file"), replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(_member_name(name), "w", force_zip64=True) as member:
                plain = array.astype(str) if array.dtype == STRING else in_numpy_type(array)
                npy.write_array(member, plain, allow_pickle=False)


def in_numpy_type(array: NDArray[Any]) -> NDArray[Any]:
    """NumPy's files would hold bfloat16 and the narrow types as raw bytes. These types hold them exactly."""
    if array.dtype.name == "bfloat16" or is_narrow(array.dtype):
        return array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    return array


def _member_name(name: str) -> str:
    member = f"{name}.npy"
    if "\0" in member or len(member.encode()) > LONGEST_ZIP_NAME:
        raise plait.UnsupportedError(f"an .npz file cannot hold the name of output {quoted(name[:80])}.")
    return member


def _read_array(file: IO[bytes]) -> NDArray[Any]:
    try:
        return npy.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" in str(error):  # NumPy's advice, to allow pickles, cannot be followed here.
            raise ValueError("it holds Python objects or an oversized header, which are unsafe") from None
        raise


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise plait.MissingFileError(f"there is no file {quoted(path)}.") from None
    except OSError as error:
        raise plait.MissingFileError(f"cannot read {quoted(path)}: {error.strerror or error}.") from None
    except Exception as error:  # NumPy, zipfile and the decompressors raise a dozen kinds for a damaged file.
        raise plait.FormatError(f"cannot read {quoted(path)} as {kind}: {str(error).rstrip('.')}.") from None
