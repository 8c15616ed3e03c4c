"""Takes the large payloads out of a model before protobuf sees it, since protobuf would copy each twice."""

import os
from typing import BinaryIO

from plait.formats.input_files import read_owned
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
# A message with one of these lists has no payload, and may have millions of fields, which protobuf reads faster.
_LISTS = {"attribute": (7, 8, 9), "tensor": (4, 5, 6, 7, 10, 11)}
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
# Below a page, a copy costs less than a look inside from Python.
_LEAST_SKIMMED = 4096
# Protobuf itself refuses anything deeper.
_DEEPEST = 100
TOKEN_LENGTH = 16


class Skimmer:
    """Reads a seekable file. A random token takes the place of each payload, which is read, or found in `mapping`."""

    def __init__(self, file: BinaryIO, mapping: Array | None) -> None:
        self._file, self._mapping = file, mapping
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
            if number in _LISTS.get(kind, ()):
                kept += self._file.read(max(end - self._file.tell(), 0))
            elif wire_type == _VARINT and number:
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
        token = os.urandom(TOKEN_LENGTH)
        self.payloads[token] = self._payload(length)
        return token

    def _payload(self, length: int) -> Array:
        if self._mapping is None:
            return read_owned(self._file, length)
        return self._mapping[self._file.tell() : self._file.seek(length, os.SEEK_CUR)]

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
