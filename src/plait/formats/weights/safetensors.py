"""The safetensors format: the length of a JSON header, the header, then each tensor's little-endian bytes.

The `safetensors` package is not used, because for NumPy it copies every tensor, both in reading and in writing.
"""

import json
import math
from typing import Any, BinaryIO

import numpy as np

from plait.errors import FormatError, UnsupportedError
from plait.formats.onnx.locating import LFS_POINTER
from plait.formats.weights.contents import RESERVED, Weights, as_metadata, json_object, settled
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import quoted

_CODES = {"bool": "BOOL", "bfloat16": "BF16"} | {
    dtype.name: f"{dtype.kind.upper()}{8 * dtype.itemsize}" for dtype in dtypes.NATIVE if dtype != dtypes.bool_
}
_NAMES = {code: name for name, code in _CODES.items()}
_PREFIX_BYTES = 8
# The data starts on a cache line.
_ALIGNMENT = 64


def read(contents: memoryview) -> Weights:
    """The arrays are views of `contents`."""
    if contents[: len(LFS_POINTER)] == LFS_POINTER:
        raise FormatError("it is a Git LFS pointer; run `git lfs pull`.")
    start = _PREFIX_BYTES + int.from_bytes(contents[:_PREFIX_BYTES], "little")
    if start > len(contents):
        raise FormatError(f"it is cut short, or is not safetensors: its {len(contents)} bytes end within the header.")
    header = json_object(bytes(contents[_PREFIX_BYTES:start]), "its header")
    metadata = as_metadata(header.pop(RESERVED, None))
    return Weights({name: _array(quoted(name), entry, contents[start:]) for name, entry in header.items()}, metadata)


def _array(name: str, entry: Any, data: memoryview) -> Array:
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [first, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, first, end)
        ):
            pass
        case _:
            raise FormatError(f"the entry {name} needs a dtype, a shape and two offsets.")
    if code not in _NAMES:
        raise UnsupportedError(f"the weight {name} has the element type {quoted(code)}, which plait does not support.")
    dtype = dtypes.as_dtype(_NAMES[code])
    if end - first != math.prod(shape) * dtype.itemsize:
        raise FormatError(f"the entry {name} is {dtype}{shape}, but holds {end - first} bytes.")
    if end > len(data):
        raise FormatError(f"it is cut short: {name} ends at byte {end} of {len(data)}.")
    try:
        return settled(np.frombuffer(data[first:end], dtype).reshape(shape))
    except ValueError:
        raise FormatError(f"the entry {name} has too many axes, or too large a size: {shape}.") from None


def write(file: BinaryIO, weights: Weights) -> None:
    # The format allows no gaps, so only putting the widest elements first keeps them all aligned.
    order = sorted(weights.arrays, key=lambda name: -weights.arrays[name].itemsize)
    header: dict[str, Any] = dict.fromkeys(weights.arrays)
    end = 0
    for name in order:
        array = weights.arrays[name]
        first, end = end, end + array.nbytes
        header[name] = {"dtype": _CODES[array.dtype.name], "shape": array.shape, "data_offsets": (first, end)}
    text = json.dumps(header | ({RESERVED: weights.metadata} if weights.metadata else {})).encode()
    text += b" " * (-(_PREFIX_BYTES + len(text)) % _ALIGNMENT)
    file.write(len(text).to_bytes(_PREFIX_BYTES, "little") + text)
    for name in order:
        file.write(np.ascontiguousarray(weights.arrays[name]).reshape(-1).view(np.uint8).data)
