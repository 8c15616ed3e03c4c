"""Elements of under a byte as a file stores them: one after another, least significant bit first."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.formats.source.element_types import bit_width
from plait.ir import dtypes
from plait.ir.dtypes import Array, DType


@dataclass(frozen=True, eq=False)
class Packed:
    """A stored tensor of 4-bit or 2-bit elements that stays as the file has it, for kernels to unpack."""

    payload: Array
    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __array__(self, *_: Any, **__: Any) -> Array:
        return unpacked(self.payload, bit_width(self.dtype), self.size).view(self.dtype).reshape(self.shape)


def _regrouped(digits: Array, width: int, wanted: int) -> Array:
    """A vector of digits of `width` bits as digits of `wanted` bits, padded with zeros."""
    group = math.lcm(width, wanted)
    word = dtypes.uint8 if group == 8 else dtypes.uint32
    rows = np.pad(digits & ((1 << width) - 1), (0, -digits.size % (group // width))).reshape(-1, group // width)
    words = np.bitwise_or.reduce(rows << np.arange(0, group, width, dtype=word), axis=1)
    result: Array = (words[:, None] >> np.arange(0, group, wanted, dtype=word)) & ((1 << wanted) - 1)
    return result.astype(np.uint8, copy=False).reshape(-1)


def packed(codes: Array, width: int) -> Array:
    return _regrouped(codes.reshape(-1), width, 8)[: -(-codes.size * width // 8)]


def unpacked(payload: Array, width: int, count: int) -> Array:
    return _regrouped(payload, 8, width)[:count]
