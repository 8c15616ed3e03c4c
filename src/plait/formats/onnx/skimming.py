"""Takes the large payloads out of a model before protobuf sees it, since protobuf would copy each twice."""

import os
from typing import BinaryIO

import numpy as np

from plait.ir.dtypes import Array

# For each message on the way to a payload, the numbers of the fields that lead on.
_ROUTES: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {9: "payload"},
}
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
# Below a page, a copy costs less than a look inside from Python.
_LEAST_SKIMMED = 4096
# Protobuf itself refuses anything deeper.
_DEEPEST = 100
TOKEN_LENGTH = 16


class Skimmer:
    """Reads a seekable file. Each payload goes into an aligned array, and a random token takes its place."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.payloads: dict[bytes, Array] = {}

    def model(self) -> bytes:
        """The model without its payloads. Raises EOFError if it is cut off, or ValueError if garbled."""
        end = self._file.seek(0, os.SEEK_END)
        self._file.seek(0)
        return self._message("model", end, 0)

    def _message(self, kind: str, end: int, depth: int) -> bytes:
        kept = bytearray()
        while self._file.tell() < end:
            tag = self._varint()
            kept += _encoded(tag)
            number, wire_type = divmod(tag, 8)
            if wire_type == _VARINT and number:
                kept += _encoded(self._varint())
            elif wire_type in _FIXED_WIDTHS:
                kept += self._file.read(_FIXED_WIDTHS[wire_type])
            elif wire_type == _DELIMITED:
                contents = self._delimited(_ROUTES[kind].get(number), end, depth + 1)
                kept += _encoded(len(contents))
                kept += contents
            else:
                raise ValueError("not a protobuf field")
        if self._file.tell() != end:
            raise ValueError("a field runs past its message")
        return bytes(kept)

    def _delimited(self, kind: str | None, outer_end: int, depth: int) -> bytes:
        length = self._varint()
        end = self._file.tell() + length
        if end > outer_end:
            raise EOFError
        if kind is None or length < _LEAST_SKIMMED or depth > _DEEPEST:
            return self._file.read(length)
        if kind != "payload":
            return self._message(kind, end, depth)
        token, payload = os.urandom(TOKEN_LENGTH), np.empty(length, np.uint8)
        if self._file.readinto(payload) != length:  # type: ignore[attr-defined]
            raise EOFError
        self.payloads[token] = payload
        return token

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            if not (byte := self._file.read(1)):
                raise EOFError
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise ValueError("a number of more than ten bytes")


def _encoded(value: int) -> bytearray:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return digits
