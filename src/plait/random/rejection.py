"""The gamma distribution, which is drawn by trial and rejection."""

import math
from collections.abc import Sequence
from typing import Any

from plait import ops
from plait.array.arguments import ShapeLike, float_type
from plait.ir import dtypes
from plait.ops import Tensor
from plait.ops.primitive import Tangents
from plait.ops.sources import TensorLike, floating
from plait.ops.special import digamma
from plait.random.continuous import open_unit, standard_normal
from plait.random.keys import as_key, bits, draw_shape, fold_in

# The grid of the quadrature for the derivative. Beyond its ends the integrand is below 1e-15.
_FIRST_NODE, _NODE_STEP, _NODES = -3.5, 0.125, 60


def gamma(key: TensorLike, a: TensorLike, shape: ShapeLike | None = None, dtype: Any = None) -> Tensor:
    """Gamma floats of shape parameter `a` and scale 1, by default in the type of `a`. NaN unless 0 < a < inf.

    The derivative by `a` is that of the quantile function, so its mean is the derivative of the mean.

    It is tested to 1e-6 for `a` from 0.02 to 10,000. It is not the finite difference of two draws with one key, which
    rejection makes jump.
    """
    dtype = float_type("gamma", floating(a).dtype if dtype is None else dtype)
    a = ops.asarray(a, dtypes.float64)
    valid = (a > 0) & (a < math.inf)
    spread = ops.broadcast_to(ops.where(valid, a, 1), draw_shape("gamma", shape, a))
    return ops.where(valid, ops.exp(_log_gamma(as_key("gamma", key), spread)), math.nan).astype(dtype)


def _log_gamma(key: Tensor, a: Tensor) -> Tensor:
    """The logarithm of a draw, which does not underflow for a small `a`."""
    return ops.with_jvp(lambda key, a: [_marsaglia_tsang(key, a)], _log_gamma_jvp, [key, a])[0]


def _log_gamma_jvp(arguments: Sequence[Tensor], tangents: Tangents) -> tuple[Sequence[Tensor], Tangents]:
    result = _log_gamma(*arguments)
    return [result], [_slope(arguments[1], result) * tangents[1]]


def _marsaglia_tsang(key: Tensor, a: Tensor) -> Tensor:
    """Over 95% of trials are accepted. It needs a >= 1, so a smaller one is raised by 1."""
    d = ops.where(a < 1, a + 1, a) - 1 / 3

    def trial(_: Tensor, iteration: Tensor, waiting: Tensor, found: Tensor) -> list[Tensor]:
        own = fold_in(key, iteration)
        z = standard_normal(own, a.type.shape, dtypes.float64)
        # This is NaN where the cube is negative, which fails the test.
        log_cube = 3 * ops.log1p(z / ops.sqrt(9 * d))
        bound = z * z / 2 + d * (log_cube - ops.expm1(log_cube))
        rejected = waiting & ~(ops.log(open_unit(bits(own, a.type.shape, 2))) < bound)
        return [ops.max(rejected), iteration + 1, rejected, ops.where(waiting, log_cube, found)]

    start = [ops.asarray(True), ops.asarray(0), ops.full(a.type.shape, True), ops.full(a.type.shape, 0, a.dtype)]
    lowering = ops.where(a < 1, ops.log(open_unit(bits(key, a.type.shape))) / a, 0)
    return ops.log(d) + ops.while_loop(trial, start)[-1] + lowering


def _slope(a: Tensor, log_x: Tensor) -> Tensor:
    """How log(x) must move with `a` for the distribution function at x to stay as it is.

    With t = x exp(s), that is the integral of (log t - digamma(a)) exp(a s - (t - x)) from s = 0 to either
    infinity. The nearer tail is taken, by a double-exponential rule, which can itself be differentiated.
    """
    a, log_x = a[..., None], log_x[..., None]
    x = ops.exp(log_x)
    # About where the integrand has fallen by a factor of e, and on which side.
    reach = ops.where(
        x > ops.maximum(a, 1), 1 / (x - a + ops.sqrt(x)), -1 / (ops.maximum(a - x, 0) + ops.minimum(a, ops.sqrt(a)))
    )
    grid = _FIRST_NODE + _NODE_STEP * ops.iota(_NODES).astype(a.dtype)
    s = ops.stop_gradient(reach) * ops.exp(grid - ops.exp(-grid))
    weights = s * (_NODE_STEP * (1 + ops.exp(-grid)))
    return ops.sum(weights * (log_x - digamma(a) + s) * ops.exp(a * s - x * ops.expm1(s)), -1)
