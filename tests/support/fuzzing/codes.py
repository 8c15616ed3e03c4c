"""Families that compute on 8-bit codes, in the patterns that the integer rewrites look for."""

from fuzzing import families
from fuzzing.builder import FLOATS, family, is_exact, need
from plait import ops
from plait.ir import dtypes
from plait.ops.quantization import integer_matmul, quantize_dynamically

BYTES = ["int8", "uint8"]
# With these scales, a float32 holds a sum of this many products exactly, so rounding it to a code has one answer.
_POWERS_OF_TWO, _MOST_EXACT_TERMS = [2.0**-n for n in range(3, 7)], 256
_OTHER_SCALES = [0.013, 0.1, 0.37, -0.05]


class _Coding:
    """The scales and zero points of one chain of operators."""

    def __init__(self, b):
        self.b, self.dtype = b, dtypes.as_dtype(b.choice(FLOATS))
        self.is_exact = self.dtype.itemsize == 2 or b.chance(0.7)
        self._scalars = {}

    def parameters(self, shape, dtype):
        b = self.b
        axis = b.randrange(len(shape)) if shape and b.chance(0.35) else None
        if axis is None and dtype in self._scalars and b.chance(0.5):
            return self._scalars[dtype]
        along = [] if axis is None else [shape[axis]]
        scale = b.constant(along, self.dtype, _POWERS_OF_TWO if self.is_exact else _OTHER_SCALES)
        zeros = [lambda: None, lambda: b.constant(along, dtype, [0, 3, 127, 128, 255]), lambda: b.input(along, dtype)]
        found = scale, b.choice(zeros)(), axis
        if axis is None:
            self._scalars[dtype] = found
        return found

    def decoded(self, codes):
        return ops.dequantize(codes, *self.parameters(codes.shape, codes.dtype))

    def operand(self, shape):
        return self.decoded(self.b.operand(shape, self.b.choice(BYTES), frozen=0.6))

    def encoded(self, x):
        dtype = dtypes.as_dtype(self.b.choice(BYTES))
        scale, zero, axis = self.parameters(x.shape, dtype)
        return ops.quantize(x, scale, zero, dtype, axis)

    def joined(self, b, x):
        return ops.concat([x, self.operand(x.shape)], b.axis(x))

    def multiplied(self, b, x):
        need(x.ndim and b.estimate(x.shape[-1]) <= _MOST_EXACT_TERMS)
        return x @ self.operand([*b.choice([(), x.shape[:-2]]), x.shape[-1], b.size()])

    def convolved(self, b, x):
        need(3 <= x.ndim <= 4 and isinstance(channels := x.shape[1], int) and 0 < channels * 9 <= _MOST_EXACT_TERMS)
        groups = b.choice([n for n in (1, 1, 2, 3, channels) if channels % n == 0])
        taps = [b.choice([1, 2, 3]) for _ in x.shape[2:]]
        kernel = self.operand([groups * b.choice([1, 2, 5, 16]), channels // groups, *taps])
        return ops.conv(x, kernel, [families.slide(b) for _ in taps], groups)


def _summed(b, x):
    need(b.estimate(x.size) < 2**16)
    return ops.sum(x, b.axes(x), b.chance(0.5))


def _long_chain(b, x):
    """Costly enough to become a table."""
    for _ in range(b.choice([1, 5])):
        x = ops.maximum(x * b.choice([0.75, -1.25]) + 0.5, -x / 3)
    return x


_MOVES = [
    *(families.transpose, families.reshape, families.slices, families.pad, families.take, families.broadcast),
    lambda b, x: ops.unfold(x, families.windows(b, x)),
]


@family(5)
def coded(b, x):
    """Dequantises, moves, computes, and perhaps quantises again."""
    coding = _Coding(b)
    if is_exact(x) and b.chance(0.7):
        x = coding.decoded(x if x.dtype in BYTES else coding.encoded(x.astype(coding.dtype)))
    else:
        x = coding.decoded(b.operand(x.shape, b.choice(BYTES), frozen=0))
    for _ in range(b.choice([0, 0, 1, 2])):
        (x,) = b.step(x, _MOVES)
    exact = [_long_chain, coding.joined, lambda b, x: x, lambda b, x: ops.max_pool(x, families.windows(b, x))]
    sums = [_summed, families.summed_windows, *[coding.multiplied] * 2, *[coding.convolved] * 4]
    is_sum = b.chance(0.6)
    (x,) = b.step(x, sums if is_sum else exact)
    return coding.encoded(x) if (coding.is_exact or not is_sum) and b.chance(0.7) else x


@family(3)
def recoded(b, x):
    """From codes to codes with constant scalars, which may cancel or become a table."""
    need(is_exact(x))
    floats, x = b.choice(FLOATS), x.astype(b.choice(BYTES))

    def parameters(dtype):
        return b.constant([], floats, _POWERS_OF_TWO + _OTHER_SCALES), b.constant([], dtype, [0, 3, 128])

    y = ops.dequantize(x, *(first := parameters(x.dtype)))
    y = b.step(y, [_long_chain, _long_chain, families.transpose, families.slices])[0]
    scale, zero = first if b.chance(0.6) else parameters(b.choice(BYTES))
    return ops.quantize(y, scale, zero, zero.dtype)


@family(2)
def product_of_codes(b, x):
    need(x.ndim > 1 and is_exact(x))
    if b.chance(0.5):
        x, _, zero = quantize_dynamically(x.astype("float32"))
    else:
        x = x.astype(b.choice(BYTES))
        zero = b.input(b.choice([(), (x.shape[-2], 1)]), x.dtype)
    weights = b.operand([x.shape[-1], b.size()], b.choice(BYTES))
    return integer_matmul(x, weights, zero, b.input(b.choice([(), weights.shape[1:]]), weights.dtype))
