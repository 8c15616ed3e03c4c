"""DequantizePacked: the block formats of GGUF. Each decoder takes one block a row, and returns its float32 values."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from plait import ops
from plait.errors import ArgumentError, DTypeError, UnsupportedError
from plait.formats.source.arguments import named_type
from plait.formats.source.converters import converts
from plait.ir import dtypes
from plait.ir.graph import quoted
from plait.ops import Complaint, Tensor

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FLOAT4 = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))


def _float(blocks: Tensor, start: int, width: int = 2) -> Tensor:
    """A little-endian float of `width` bytes from each block, as a column."""
    word = dtypes.as_dtype(f"uint{8 * width}")
    bits = sum((blocks[:, start + i, None].astype(word) << 8 * i for i in range(width)), ops.asarray(0, word))
    return ops.widened(ops.bitcast(bits, dtypes.as_dtype(f"float{8 * width}")))


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold `run` codes in their lowest bits, the next `run` in the bits above, and so on."""
    count, length = data.shape
    runs = ops.reshape(data, (count, length // run, 1, run)).astype(dtypes.int32)
    codes = runs >> ops.asarray(list(range(0, 8, bits)), dtypes.int32)[:, None] & (1 << bits) - 1
    return ops.reshape(codes, (count, length * 8 // bits))


def _scaled(codes: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Each scale and offset serves an equal share of the block."""
    count, groups = scales.shape
    values = ops.reshape(codes, (count, groups, codes.shape[1] // groups)) * scales[:, :, None]
    return ops.reshape(values if offsets is None else values - offsets[:, :, None], codes.shape)


def _looked_up(table: Sequence[float], codes: Tensor) -> Tensor:
    return ops.lookup(ops.asarray(table, dtypes.float32), codes.astype(dtypes.int64), 0)


def _four_or_five_bits(b: Tensor, bits: int, affine: bool) -> Tensor:
    codes = _fields(b[:, -16:], 4, 16)
    if bits == 5:
        codes = codes | _fields(b[:, -20:-16], 1, 1) << 4
    return codes * _float(b, 0) + _float(b, 2) if affine else (codes - 2 ** (bits - 1)) * _float(b, 0)


def _q2_k(b: Tensor) -> Tensor:
    return _scaled(_fields(b[:, 16:80], 2, 32), _float(b, 80) * (b[:, :16] & 15), _float(b, 82) * (b[:, :16] >> 4))


def _q3_k(b: Tensor) -> Tensor:
    codes = _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2
    scales = _fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4
    return _scaled(codes - 4, _float(b, 108) * (scales - 32))


def _q4_or_5_k(b: Tensor, bits: int) -> Tensor:
    codes = _fields(b[:, -128:], 4, 32)
    if bits == 5:
        codes = codes | _fields(b[:, 16:48], 1, 32) << 4
    # Of eight 6-bit numbers, the last four lie in the spare bits of the first four and in shared nibbles.
    scales, offsets = (
        ops.concat([first & 63, nibbles | first >> 6 << 4], 1)
        for first, nibbles in ((b[:, 4:8], b[:, 12:16] & 15), (b[:, 8:12], b[:, 12:16] >> 4))
    )
    return _scaled(codes, _float(b, 0) * scales, _float(b, 2) * offsets)


def _q6_k(b: Tensor) -> Tensor:
    codes = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
    return _scaled(codes - 32, _float(b, 208) * b[:, 192:208].astype(dtypes.int8))


def _iq4_xs(b: Tensor) -> Tensor:
    scales = _fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4
    return _scaled(_looked_up(_NONLINEAR, _fields(b[:, 8:], 4, 16)), _float(b, 0) * (scales - 32))


def _tq1_0(b: Tensor) -> Tensor:
    """A byte is a fraction, whose digits in base 3 come up as it is multiplied."""
    runs = ((b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4))
    fractions = ops.concat([run * 3**place for run, digits in runs for place in range(digits)], 1)
    return ((fractions.astype(dtypes.int32) * 3 >> 8) - 1) * _float(b, 52)


def _float4(b: Tensor, groups: int, halved_scale: Callable[[int], float]) -> Tensor:
    codes = _fields(b[:, groups:], 4, int(b.shape[1]) // groups - 1)
    return _scaled(_looked_up(_TWICE_FLOAT4, codes), _looked_up(list(map(halved_scale, range(256))), b[:, :groups]))


def _halved_e4m3(code: int) -> float:
    exponent, fraction = code >> 3 & 15, code & 7
    return 0 if code == 127 else math.ldexp(fraction + 8 * bool(exponent), max(exponent, 1) - 11)


class _Format(NamedTuple):
    elements: int
    nbytes: int
    decode: Callable[[Tensor], Tensor]


_FORMATS = {
    "gguf:q1_0": _Format(128, 18, lambda b: (2 * _fields(b[:, 2:], 1, 1) - 1) * _float(b, 0)),
    "gguf:q2_0": _Format(64, 18, lambda b: (_fields(b[:, 2:], 2, 1) - 1) * _float(b, 0)),
    "gguf:q4_0": _Format(32, 18, partial(_four_or_five_bits, bits=4, affine=False)),
    "gguf:q4_1": _Format(32, 20, partial(_four_or_five_bits, bits=4, affine=True)),
    "gguf:q5_0": _Format(32, 22, partial(_four_or_five_bits, bits=5, affine=False)),
    "gguf:q5_1": _Format(32, 24, partial(_four_or_five_bits, bits=5, affine=True)),
    "gguf:q8_0": _Format(32, 34, lambda b: b[:, 2:].astype(dtypes.int8) * _float(b, 0)),
    "gguf:q8_1": _Format(32, 36, lambda b: b[:, 4:].astype(dtypes.int8) * _float(b, 0)),
    "gguf:q2_k": _Format(256, 84, _q2_k),
    "gguf:q3_k": _Format(256, 110, _q3_k),
    "gguf:q4_k": _Format(256, 144, partial(_q4_or_5_k, bits=4)),
    "gguf:q5_k": _Format(256, 176, partial(_q4_or_5_k, bits=5)),
    "gguf:q6_k": _Format(256, 210, _q6_k),
    "gguf:q8_k": _Format(256, 292, lambda b: b[:, 4:260].astype(dtypes.int8) * _float(b, 0, 4)),
    "gguf:iq4_nl": _Format(32, 18, lambda b: _looked_up(_NONLINEAR, _fields(b[:, 2:], 4, 16)) * _float(b, 0)),
    "gguf:iq4_xs": _Format(256, 136, _iq4_xs),
    "gguf:tq1_0": _Format(256, 54, _tq1_0),
    "gguf:tq2_0": _Format(256, 66, lambda b: (_fields(b[:, :64], 2, 32) - 1) * _float(b, 64)),
    "gguf:mxfp4": _Format(32, 17, partial(_float4, groups=1, halved_scale=lambda code: 2.0 ** (code - 128))),
    "gguf:nvfp4": _Format(64, 36, partial(_float4, groups=4, halved_scale=_halved_e4m3)),
}


@converts("DequantizePacked")
def dequantize_packed(x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Tensor:
    name = "DequantizePacked"
    if format not in _FORMATS:
        raise ops.complain(name, f"one of the formats {', '.join(_FORMATS)}", quoted(format), kind=UnsupportedError)
    elements, nbytes, decode = _FORMATS[format]
    if x.dtype != dtypes.uint8:
        raise ops.complain(name, "bytes", x.type, kind=DTypeError)
    if min(shape, default=-1) < 0 or shape[-1] % elements:
        raise ops.complain(name, f"a shape whose rows are blocks of {elements}", tuple(shape), kind=ArgumentError)
    count = math.prod(shape) // elements
    x = ops.conform(x, [count * nbytes], Complaint(name, f"{count} blocks of {nbytes} bytes", (x.type,)))
    return ops.reshape(decode(ops.reshape(x, (count, nbytes))), shape).astype(named_type(output_dtype, "output_dtype"))
