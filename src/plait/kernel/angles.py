"""Takes the whole quarter turns out of an angle of any size, as Payne and Hanek do, for one element at a time.

A float64 is a whole number times a power of two. The digits of 2 / pi that this power lifts to 4 or more only add
whole turns, so a window of 192 bits after them is all that needs to be multiplied.
"""

import math
from functools import cache

from plait.kernel import memory
from plait.kernel.values import F64, I64, Type, Value, multiply_add, select

_WORD, _DOUBLE_WORD = Type("u", 64), Type("u", 128)
# The table starts with a word of zeros before the point, and reaches past the window of the greatest float.
_TABLE_WORDS = 20
# What pi / 2 loses by being rounded.
_QUARTER_TURN_REST = 6.123233995736766e-17


@cache
def _two_over_pi() -> list[int]:
    """By Machin's formula, in whole numbers."""
    bits = 64 * _TABLE_WORDS

    def arccot(n: int) -> int:
        return sum((-1 if k % 2 else 1) * ((1 << bits) // (n ** (2 * k + 1) * (2 * k + 1))) for k in range(bits // 4))

    digits = (2 << (2 * bits - 64)) // (16 * arccot(5) - 4 * arccot(239))
    return [(digits >> shift) % (1 << 64) for shift in range(bits - 64, -1, -64)]


def _window(words: list[Value], shift: Value) -> list[Value]:
    """One word fewer, after dropping up to 63 bits from the front."""
    return [(words[i] << shift) | (words[i + 1] >> 1 >> (63 - shift)) for i in range(len(words) - 1)]


def reduced(x: Value) -> tuple[Value, Value]:
    """What is left of a finite float64 of 1 or more in size, and its quarter turns modulo 4."""
    function, bits = x.function, abs(x).viewed(_WORD)
    whole = ((bits & ((1 << 52) - 1)) | (1 << 52)).to(_DOUBLE_WORD)
    # x is whole * 2**(exponent - 1075), and the window keeps two bits before the point.
    start = (bits >> 52) - (1075 + 2 - 64)
    table = function.address_of(function.module.table(_WORD, _two_over_pi())).offset((start >> 6).viewed(I64), 8)
    window = _window([memory.load(_WORD, table.offset(i, 8)) for i in range(4)], start & 63)
    first, second, third = (whole * word.to(_DOUBLE_WORD) for word in window)
    turns = (first << 64) + second + (third >> 64)
    quarters, fraction = ((turns + (1 << 125)) >> 126).to(I64), (turns << 2).viewed(Type("i", 128))
    # No float64 is within 2**-62 of a quarter turn, so three exact pieces of the fraction hold enough digits.
    size = abs(fraction).viewed(_DOUBLE_WORD)
    high, middle, low = (((size >> n).to(I64) & ((1 << 43) - 1)).to(F64) * 2.0 ** (n - 128) for n in (86, 43, 0))
    head = high + middle
    tail = (high - head) + middle + low
    r = multiply_add(head, math.pi / 2, multiply_add(head, _QUARTER_TURN_REST, tail * (math.pi / 2)))
    return select((fraction < 0) ^ (x < 0), -r, r), select(x < 0, -quarters, quarters)
