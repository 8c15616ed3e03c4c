import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import plait
from plait import ops
from plait.testing import check_grads

RANDOM = np.random.default_rng(0)
POSITIVE = np.concatenate([RANDOM.uniform(0, 14, 4000), 10 ** RANDOM.uniform(-30, 30, 1000)])
NEGATIVE = -np.concatenate([RANDOM.uniform(0, 14, 4000), 10 ** RANDOM.uniform(-30, 4, 1000)])


def both(x):
    return plait.lgamma(x), plait.digamma(x)


def exactly(x):
    """In 40 digits, since SciPy's own errors are as large as the bounds."""
    with mpmath.workdps(40):
        rows = [(mpmath.loggamma(value).real, mpmath.digamma(value)) for value in map(float, x)]
    return np.array(rows, np.float64).T


def test_the_stated_bounds_in_float64(run):
    zeros = np.add.outer([1, 2], [-1e-9, 1e-13, 1e-3]).ravel()
    x = np.concatenate([POSITIVE[::8], zeros, NEGATIVE[::8], [-3 + 1e-12, -1e10 - 0.25]])
    (lgamma, digamma), (log, slope) = run(both)(x), exactly(x)
    assert np.all(abs(np.asarray(lgamma) - log) <= np.where(x > 0, 2e-15 * abs(log), 2e-14 * np.maximum(abs(log), 1)))
    assert np.all(abs(np.asarray(digamma) - slope) <= np.where(x > 0, 2e-15, 2e-14) * np.maximum(abs(slope), 1))


def test_float32_rounds_once(run):
    x = np.concatenate([POSITIVE, NEGATIVE]).astype(np.float32)
    for got, reference in zip(run(both)(x), (special.gammaln, special.digamma), strict=True):
        assert got.dtype == np.float32
        assert_allclose(got, reference(x.astype(np.float64)), rtol=6e-8, atol=2e-14)


def test_zeros_poles_and_infinities(run):
    inf, nan = np.inf, np.nan
    lgamma, digamma = run(both)(np.array([0, -0.0, -1, -1e300, inf, -inf, nan, 1, 2]))
    assert_array_equal(lgamma, [inf, inf, inf, inf, inf, inf, nan, 0, 0])
    assert_array_equal(digamma[:7], [-inf, inf, nan, nan, inf, nan, nan])


def test_integers_numbers_and_variables():
    for x in (5, np.int8(5), plait.Variable(5.0)):
        assert_allclose(plait.lgamma(x), np.log(24), rtol=1e-7)


@pytest.mark.parametrize("order", [1, 2, 5])
def test_higher_derivatives_are_polygamma(order, run):
    function, x = plait.digamma, np.array([0.01, 0.7, 3.3, 200, -0.3, -2.6])
    for _ in range(order):
        function = plait.grad(function)
    assert_allclose(run(plait.vmap(function))(x), [float(mpmath.polygamma(order, y)) for y in x], rtol=1e-13)


def test_finite_differences():
    check_grads(lambda x: ops.sin(plait.lgamma(x)), [np.array([0.4, 1, 12, -1.6])], order=2)
