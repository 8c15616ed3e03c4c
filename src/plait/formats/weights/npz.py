"""NumPy's npz format: a zip archive of arrays. It has no name for bfloat16, which it holds as two raw bytes."""

import json
import zipfile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from plait.errors import FormatError
from plait.formats.weights.contents import RESERVED, Weights, as_metadata, json_object, settled
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import quoted


def read(path: Path) -> Weights:
    arrays, metadata, place = {}, None, "it"
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            for name in archive.namelist():
                place = f"its entry {quoted(name)}"
                with archive.open(name) as member:
                    if name == RESERVED:
                        metadata = json_object(member.read(), "its text")
                    else:
                        arrays[name.removesuffix(".npy")] = _typed(np.lib.format.read_array(member, allow_pickle=False))
        except Exception as error:  # Each decompressor has kinds of its own, and NumPy parses a header as Python.
            raise FormatError(f"{place} is damaged, or holds more than numbers: {str(error).rstrip('.')}.") from None
    return Weights(arrays, as_metadata(metadata))


def _typed(array: Array) -> Array:
    if array.dtype == np.dtype("V2"):
        return settled(array.view(dtypes.bfloat16()))
    return settled(array.astype(dtypes.as_dtype(array.dtype), copy=False))


def write(file: BinaryIO, weights: Weights) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in weights.arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                plain = array.view("V2") if dtypes.is_bfloat16(array.dtype) else array
                np.lib.format.write_array(member, plain, allow_pickle=False)
        if weights.metadata:
            archive.writestr(RESERVED, json.dumps(weights.metadata))
