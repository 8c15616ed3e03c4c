"""What the formats of weights have in common."""

import json
from typing import Any, NamedTuple

from plait.errors import FormatError
from plait.ir import dtypes
from plait.ir.dtypes import Array

#: The entry that holds a file's metadata.
RESERVED = "__metadata__"


class Weights(NamedTuple):
    arrays: dict[str, Array]
    metadata: dict[str, str]


def json_object(text: bytes, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise FormatError(f"{what} is not a JSON object.")
    return parsed


def as_metadata(given: Any) -> dict[str, str]:
    if not isinstance(given, dict | None):
        raise FormatError("its metadata is not a JSON object.")
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in (given or {}).items()}


def settled(array: Array) -> Array:
    """Read-only, and as generated code expects it: aligned, with booleans that are 0 or 1."""
    if array.dtype == dtypes.bool_:
        array = (array.reshape(-1).view(dtypes.uint8) != 0).reshape(array.shape)
    array = array if array.flags.aligned else array.copy()
    array.flags.writeable = False
    return array
