"""The logarithm of the gamma function, and its derivatives. All are computed in float64, and rounded once."""

import math
from collections.abc import Sequence
from functools import reduce

from plait.ir import dtypes
from plait.ops import elementwise
from plait.ops.composite import composite
from plait.ops.elementwise import add, astype, log, sin, where
from plait.ops.primitive import Sample, example
from plait.ops.sources import TensorLike, asarray, floating
from plait.ops.tensor import Tensor

_BERNOULLI = {
    2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6, 16: -3617 / 510,
}  # fmt: skip
_EULER = 0.5772156649015329
# From here on, the asymptotic series with those coefficients are right to the last place.
_FAR = 10
# Within 1/2 of 2, each term of the Taylor series of lgamma gains two bits.
_TAYLOR_TERMS = 26


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
    total = asarray(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _zeta_less_one(s: int) -> float:
    """The sum of n**-s from n = 2, with its tail by the Euler-Maclaurin formula."""
    n = 2.0 * _FAR
    tail = (b * math.comb(s + k - 2, k - 1) / k * n ** (1 - s - k) for k, b in _BERNOULLI.items())
    return math.fsum([*(j**-s for j in range(2, int(n))), n ** (1 - s) / (s - 1), n**-s / 2, *tail])


def _lgamma_near(y: Tensor) -> Tensor:
    """Steps by whole numbers to within 1/2 of 2. That keeps all digits at the zeros, 1 and 2."""
    whole = elementwise.round(y)
    t = y - whole
    series = [1 - _EULER, *((-1) ** k * _zeta_less_one(k) / k for k in range(2, _TAYLOR_TERMS + 1))]
    steps = where(whole == 0, y * (y + 1), where(whole == 1, y, 1))
    for j in range(2, _FAR):
        steps = steps * where(whole > j, t + j, 1)
    logarithm = log(steps)
    return t * _polynomial(t, series) + where(whole < 2, -logarithm, logarithm)


def _lgamma_far(y: Tensor) -> Tensor:
    """Stirling's series."""
    series = _polynomial(1 / (y * y), [b / (k * (k - 1)) for k, b in _BERNOULLI.items()])
    return (y - 0.5) * (log(y) - 1) + (series / y + (math.log(2 * math.pi) - 1) / 2)


@composite("lgamma", example(lambda x: lgamma(x), Sample((3, 21), 0.2, 14)))
def _lgamma(x: Tensor) -> Tensor:
    y = abs(astype(x, dtypes.float64))
    positive = where(y < _FAR, _lgamma_near(y), _lgamma_far(y))
    # Whole turns are removed before the product with pi rounds.
    fraction = abs(y - elementwise.round(y))
    reflected = -log(sin(math.pi * fraction) / math.pi) - (log(y) + positive)
    return astype(where(x < 0, where(fraction > 0, reflected, math.inf), positive), x.dtype)


def _polygamma_positive(y: Tensor, order: int) -> Tensor:
    """Steps out to where the asymptotic series holds, which is further for a higher order."""
    steps, factorial = _FAR + 2 * order, math.factorial
    z = y + steps
    terms = [b * factorial(k + order - 1) / factorial(k) for k, b in _BERNOULLI.items()]
    rest = (factorial(order) / 2 + _polynomial(1 / (z * z), terms) / z) / z
    for_order = (factorial(order - 1) + rest) / z**order if order else rest - log(z)
    # The least terms come first. Adding 0 to the last would lose the sign of -0.
    passed = reduce(add, (1 / (y + j if j else y) ** (order + 1) for j in reversed(range(steps))))
    total = for_order + float(factorial(order)) * passed
    return total if order % 2 else -total


def _cotangent_derivative(order: int) -> list[float]:
    """The derivative of pi * cot(pi * x), as a polynomial in that cotangent."""
    terms = [0.0, math.pi]
    for _ in range(order):
        slope = [-math.pi * power * term for power, term in enumerate(terms)][1:]
        terms = [a + b for a, b in zip([*slope, 0, 0], [0, 0, *slope], strict=True)]
    return terms


@composite("polygamma", example(lambda x: digamma(x), Sample((3, 21), 0.2, 14)))
def _polygamma(x: Tensor, *, order: int) -> Tensor:
    wide = astype(x, dtypes.float64)
    positive = _polygamma_positive(where(wide < 0, 1 - wide, wide), order)
    fraction = wide - elementwise.round(wide)
    cotangent = sin(math.pi * (0.5 - abs(fraction))) / sin(math.pi * fraction)
    poles = _polynomial(cotangent, _cotangent_derivative(order))
    # At a pole of an even order the two sides disagree.
    reflected = -positive - poles if order % 2 else where(fraction == 0, math.nan, positive - poles)
    return astype(where(wide < 0, reflected, positive), x.dtype)


@_lgamma.define_jvp
def _lgamma_jvp(tangent: Tensor, result: Tensor, x: Tensor) -> Tensor:
    return tangent * digamma(x)


@_polygamma.define_jvp
def _polygamma_jvp(tangent: Tensor, result: Tensor, x: Tensor, *, order: int) -> Tensor:
    return tangent * _polygamma(x, order=order + 1)


def lgamma(x: TensorLike) -> Tensor:
    """`log(abs(gamma(x)))`, which is infinite at 0 and the negative integers.

    The error is at most 2e-15 in float64 for positive `x`, relative to the result, and 2e-14 for negative
    `x`, relative to the result or to 1 if that is more. Narrower types add their one rounding.
    """
    return _lgamma(floating(x))


def digamma(x: TensorLike) -> Tensor:
    """The derivative of `lgamma`. It is minus infinity at 0, and NaN at the negative integers.

    The error in float64 is at most 2e-15 for positive `x` and 2e-14 for negative `x`, relative to the result
    or to 1 if that is more. Narrower types add their one rounding.
    """
    return _polygamma(floating(x), order=0)
