"""Small codes packed into words, least significant bit first."""

import math

from plait import ops
from plait.errors import ArgumentError, DTypeError
from plait.formats.source.arguments import named_type, one_size
from plait.formats.source.converters import converts
from plait.ir import dtypes, sizes
from plait.ir.dtypes import DType
from plait.ir.sizes import Size
from plait.ops import Complaint, Padding, Tensor


def _scheme(operation: str, bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The radix, the number of codes in a group, and the bits that a group takes."""
    if bits is not None and (radix, group_size) == (None, None) and 1 <= bits <= 8:
        return 2**bits, 1, bits
    if bits is None and radix and group_size and 2 <= radix <= 256 and 0 < group_size * math.log2(radix) < 63:
        return radix, group_size, (radix**group_size - 1).bit_length()
    need = "either bits from 1 to 8, or a radix from 2 to 256 and a group_size that fit in 63 bits"
    raise ops.complain(operation, need, bits, radix, group_size, kind=ArgumentError)


def _word_bits(operation: str, dtype: DType) -> int:
    if dtype not in (dtypes.uint8, dtypes.uint32):
        raise ops.complain(operation, "words of uint8 or uint32", dtype, kind=DTypeError)
    return 8 * dtype.itemsize


def _powers(radix: int, count: int) -> Tensor:
    return ops.asarray([radix**i for i in range(count)])


def _joined(digits: Tensor, radix: int, count: int) -> Tensor:
    """Each `count` digits of the last axis as one number."""
    groups: Size = sizes.ceil_divide(digits.shape[-1], count)
    digits = ops.pad(digits, {digits.ndim - 1: Padding(high=groups * count - digits.shape[-1])})
    return ops.sum(ops.reshape(digits, (*digits.shape[:-1], groups, count)) * _powers(radix, count), -1)


def _digits(numbers: Tensor, radix: int, count: int) -> Tensor:
    digits = ops.fmod(ops.truncate_divide(numbers[..., None], _powers(radix, count)), radix)
    return ops.reshape(digits, (*numbers.shape[:-1], numbers.shape[-1] * count))


@converts("Pack")
def pack(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
    radix: int | None = None,
) -> Tensor:
    radix, group_size, width = _scheme("Pack", bits, radix, group_size)
    dtype = named_type(output_type, "output_type")
    groups = _joined(ops.moveaxis(x, axis, -1).astype(dtypes.int64), radix, group_size)
    words = _joined(_digits(groups, 2, width), 2, _word_bits("Pack", dtype))
    return ops.moveaxis(words.astype(dtype), -1, axis)


@converts("Unpack")
def unpack(
    x: Tensor,
    count: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Tensor:
    radix, group_size, width = _scheme("Unpack", bits, radix, group_size)
    words, word_bits, length = (ops.moveaxis(x, axis, -1), _word_bits("Unpack", x.dtype), one_size(count, "count"))
    needed = sizes.ceil_divide(sizes.ceil_divide(length, group_size) * width, word_bits)
    ops.require_equal(
        words.shape[-1], needed, Complaint("Unpack", "as many words as the count takes", (x.type, length))
    )
    groups = _joined(_digits(words.astype(dtypes.int64), 2, word_bits), 2, width)
    codes = ops.strided_slice(_digits(groups, radix, group_size), {x.ndim - 1: ops.Span(0, length)})
    return ops.moveaxis(codes.astype(dtypes.uint8), -1, axis)
