"""The forms in which a weight is stored. Each is made and read by plain arithmetic, which kernels can take in."""

from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np

from plait import ops
from plait.ir import dtypes, sizes
from plait.ir.sizes import Shape
from plait.ops import Tensor

Format: TypeAlias = Literal["int8", "uint8", "int4", "float16", "bfloat16"]

#: The zero point of unsigned bytes.
ZERO = 128
#: This many 4-bit codes share a scale, which adds one bit to each.
BLOCK = 32
#: For each element of a weight.
BYTES: dict[Format, float] = {"int8": 1, "uint8": 1, "int4": 0.5 + 4 / BLOCK, "float16": 2, "bfloat16": 2}


class Bytes(NamedTuple):
    """Codes from -127 to 127, with a scale for each channel along `axis`."""

    codes: Tensor
    scales: Tensor
    axis: int

    def decoded(self) -> Tensor:
        return ops.dequantize(self.codes, self.scales, None, self.axis)

    def rows(self, indices: Tensor) -> Self:
        return self._replace(codes=ops.lookup(self.codes, indices, 0), scales=ops.lookup(self.scales, indices, 0))


class UnsignedBytes(NamedTuple):
    """The same plus `ZERO`, for products of integers: onnxruntime saturates those by int8 on x86 without VNNI."""

    codes: Tensor
    scales: Tensor
    #: `ZERO` for each scale, as ONNX has it.
    zeros: Tensor
    axis: int

    def decoded(self) -> Tensor:
        return ops.dequantize(self.codes, self.scales, self.zeros, self.axis)

    def rows(self, indices: Tensor) -> Self:
        codes, scales, zeros = (ops.lookup(x, indices, 0) for x in (self.codes, self.scales, self.zeros))
        return self._replace(codes=codes, scales=scales, zeros=zeros)


class Nibbles(NamedTuple):
    """Codes from -8 to 7, plus 8, as [channel, block, pair] with the first of a pair in the low half of its byte."""

    packed: Tensor
    scales: Tensor
    axis: int
    #: The shape of one channel.
    channel: Shape

    def decoded(self) -> Tensor:
        count, blocks = self.scales.type.shape
        codes = (self.packed[..., None] >> ops.asarray([0, 4], dtypes.uint8)) & 15
        values = (ops.reshape(codes, (count, blocks, BLOCK)).astype(dtypes.float32) - 8) * self.scales[..., None]
        flat = ops.reshape(values, (count, blocks * BLOCK))[:, : sizes.product(self.channel)]
        return ops.moveaxis(ops.reshape(flat, (count, *self.channel)), 0, self.axis)

    def rows(self, indices: Tensor) -> Self:
        return self._replace(packed=ops.lookup(self.packed, indices, 0), scales=ops.lookup(self.scales, indices, 0))


class Halves(NamedTuple):
    """16-bit floats."""

    values: Tensor

    def decoded(self) -> Tensor:
        return self.values.astype(dtypes.float32)

    def rows(self, indices: Tensor) -> Self:
        return self._replace(values=ops.lookup(self.values, indices, 0))


Encoded: TypeAlias = Bytes | UnsignedBytes | Nibbles | Halves


def encode(weight: Tensor, axis: int, format: Format) -> Encoded:
    """A float32 weight whose channels run along `axis`."""
    if format in ("int8", "uint8"):
        scales = _usable(ops.max(abs(weight), [other for other in range(weight.ndim) if other != axis]) / 127)
        if format == "int8":
            return Bytes(ops.quantize(weight, scales, None, dtypes.int8, axis), scales, axis)
        zeros = ops.full(scales.type.shape, ZERO, dtypes.uint8)
        return UnsignedBytes(ops.quantize(weight, scales, zeros, dtypes.uint8, axis), scales, zeros, axis)
    if format == "int4":
        return _nibbles(ops.moveaxis(weight, axis, 0), axis)
    dtype = dtypes.as_dtype(format)
    greatest = float(np.nextafter(np.array(np.inf, dtype), np.zeros((), dtype)))
    return Halves(ops.clip(weight, -greatest, greatest).astype(dtype))


def row_codes(x: Tensor) -> tuple[Tensor, Tensor]:
    """An activation as bytes about `ZERO`, and a column with the scale of each of its rows."""
    scales = _usable(ops.max(abs(x), -1, keepdims=True) / 127)
    one, zero = ops.asarray(1, dtypes.float32), ops.asarray(ZERO, dtypes.uint8)
    return ops.quantize(x / scales, one, zero, dtypes.uint8), scales


def _nibbles(channels: Tensor, axis: int) -> Nibbles:
    count, length = channels.type.shape[0], sizes.product(channels.type.shape[1:])
    blocks = sizes.ceil_divide(length, BLOCK)
    padded = ops.pad(ops.reshape(channels, (count, length)), {1: ops.Padding(0, blocks * BLOCK - length)})
    values = ops.reshape(padded, (count, blocks, BLOCK))
    # The element farthest from zero takes the code -8, whatever its sign, so that no code goes unused.
    low, high = ops.min(values, -1), ops.max(values, -1)
    scales = _usable(ops.where(high > -low, high, low) / -8)
    codes = (ops.clip(ops.round(values / scales[..., None]), -8, 7) + 8).astype(dtypes.uint8)
    return Nibbles(codes[..., ::2] | (codes[..., 1::2] << 4), scales, axis, channels.type.shape[1:])


def _usable(scales: Tensor) -> Tensor:
    """Any scale will do for zeros."""
    return ops.where(abs(scales) < float(np.finfo(np.float32).smallest_normal), 1, scales)
