import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import plait
from plait import ops, random
from plait.random.keys import bits
from plait.random.philox import philox
from plait.random.rejection import _slope
from plait.testing import check_grads

KEY, COUNT = random.key(0), 40_000
# The seeds are fixed, so this is the chance that a sound change of algorithm fails one test.
UNLIKELY = 1e-4


def test_philox_gives_the_known_answers_of_random123(run):
    counters = np.array([0, 0xFFFFFFFF_FFFFFFFF, 0x243F6A88_85A308D3], np.uint64)
    secrets = np.array([0, 0xFFFFFFFF, 0x13198A2E], np.uint64)
    found = run(philox)(plait.asarray(counters), plait.asarray(secrets))
    assert np.asarray(found).tolist() == [0xFF1DAE59_6CD10DF2, 0x2C3F628B_AB4FD7AD, 0xDD7CE038_F62A4C12]


def test_compiled_draws_are_the_interpreted_ones():
    def draws(key, high):
        exact = (
            random.split(random.fold_in(key, 3)),
            *(random.uniform(key, 999, dtype, -0.3, 1.9) for dtype in ("bfloat16", "float32", "float64")),
            random.integers(key, 999, -3, high),
            random.bernoulli(key, 0.3, 999),
            random.categorical(key, np.arange(3), shape=99),
            random.permutation(key, 99),
        )
        return exact, (random.normal(key, 999, "float64"), random.gamma(key, np.linspace(0.5, 9, 999)))

    compiled = plait.jit(draws)
    for high in (np.int64(7), np.int64(3 << 61)):
        got, want = compiled(KEY, high), draws(KEY, high)
        assert [np.asarray(x).tobytes() for x in got[0]] == [np.asarray(x).tobytes() for x in want[0]]
        assert_allclose(got[1], want[1], rtol=1e-14, atol=1e-15)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda dtype: random.uniform(KEY, COUNT, dtype, -1, 3), stats.uniform(-1, 4)),
        (lambda dtype: random.normal(KEY, COUNT, dtype), stats.norm()),
        (lambda dtype: random.exponential(KEY, COUNT, dtype), stats.expon()),
        (lambda dtype: random.lognormal(KEY, 0.5, COUNT, dtype), stats.lognorm(0.5)),
        *((lambda dtype, a=a: random.gamma(KEY, a, COUNT, dtype), stats.gamma(a)) for a in (0.2, 1, 7.5, 1e6)),
    ],
)
def test_distributions(draw, law, dtype):
    x = np.asarray(draw(dtype))
    assert x.dtype == dtype
    assert stats.kstest(x, law.cdf).pvalue > UNLIKELY
    assert stats.pearsonr(x[1:], x[:-1]).pvalue > UNLIKELY


def assert_counts(draws, probabilities):
    counts = np.bincount(np.asarray(draws).astype(np.int64))
    assert stats.chisquare(counts, np.multiply(probabilities, counts.sum())).pvalue > UNLIKELY


def test_discrete_distributions():
    assert_counts(random.bernoulli(KEY, 0.1, COUNT), [0.9, 0.1])
    assert_counts(random.integers(KEY, COUNT, -3, 4) + 3, [1 / 7] * 7)
    assert_counts(random.integers(KEY, COUNT, 0, 256, "uint8"), [1 / 256] * 256)
    chosen = random.categorical(KEY, np.log([[1, 7], [2, 2], [7, 1]]), 0, (COUNT, 2))
    assert_counts(chosen[:, 0], [0.1, 0.2, 0.7])
    assert_counts(chosen[:, 1], [0.7, 0.2, 0.1])
    orders = plait.vmap(lambda key: random.permutation(key, 4))(random.split(KEY, COUNT))
    assert_counts(np.unique(orders, axis=0, return_inverse=True)[1], [1 / 24] * 24)


def test_a_wide_range_has_no_bias():
    """With 64 bits, a remainder would favour the first third, and a product every third value."""
    x = np.asarray(random.integers(KEY, COUNT, 0, 3 << 62, "uint64"))
    assert_counts(x >> 62, [1 / 3] * 3)
    assert_counts(x % 3, [1 / 3] * 3)


def test_keys_are_distinct_and_their_draws_unrelated():
    numbers = np.arange(2000)
    families = (
        plait.vmap(random.key)(numbers),
        random.split(KEY, 2000),
        plait.vmap(random.fold_in, (None, 0))(KEY, numbers),
    )
    keys = np.concatenate(families)
    words = np.concatenate([keys.ravel(), bits(KEY, (2000,))])
    assert len(np.unique(words)) == len(words)
    x = np.asarray(plait.vmap(lambda key: random.uniform(key, 2))(keys))
    assert stats.kstest(x.ravel(), "uniform").pvalue > UNLIKELY
    assert stats.pearsonr(x[1:, 0], x[:-1, 1]).pvalue > UNLIKELY
    assert_array_equal(x[7], random.uniform(random.key(7), 2))


def test_edges():
    assert np.max(np.asarray(random.uniform(KEY, 999, "float16", 1000, 1001))) < 1001
    assert_array_equal(random.bernoulli(KEY, [0, 1], (99, 2)), [[False, True]] * 99)
    assert_array_equal(random.categorical(KEY, [-np.inf, 0, -np.inf], shape=99), 1)
    assert_array_equal(random.gamma(KEY, [0, -1, np.inf, np.nan]), np.nan)
    assert random.gamma(KEY, 1, (0, 2)).shape == (0, 2)
    assert random.key(2**64 - 1).shape == (2,)
    rows = np.arange(12).reshape(2, 6)
    assert_array_equal(
        random.permutation(plait.Variable(KEY), rows, 1), rows[:, np.asarray(random.permutation(KEY, 6))]
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_uniform_over_all_finite_floats(run, dtype):
    greatest = np.asarray(plait.finfo(dtype).max, plait.result_type(dtype))
    x = run(lambda key, high: random.uniform(key, 999, dtype, -high, high))(KEY, greatest)
    assert stats.kstest(np.asarray(x).astype(float) / float(greatest), stats.uniform(-1, 2).cdf).pvalue > UNLIKELY
    assert np.isfinite(np.asarray(x).astype(float)).all()


def test_integers_over_a_whole_type(run):
    x = run(lambda low, high: random.integers(KEY, 999, low, high))(np.int64(-(2**63)), np.int64(2**63 - 1))
    assert stats.kstest(np.asarray(x) / 2.0**63, stats.uniform(-1, 2).cdf).pvalue > UNLIKELY


def test_bounds_that_only_the_run_knows_are_checked(run):
    draw = run(plait.vmap(lambda high: random.integers(KEY, 99, 5, high, "uint8")))
    assert_array_equal(np.asarray(draw(np.array([6, 7]))).max(1), [5, 6])
    for high in (5, -1, 257):
        with pytest.raises(plait.ArgumentError, match="0 <= minval < maxval <= 256"):
            np.asarray(draw(np.array([6, high])))


def test_categorical_needs_a_distribution(run):
    draw = run(lambda logits: random.categorical(KEY, logits, shape=999))
    assert_counts(draw(np.float32([-3e38, -3e38])), [0.5, 0.5])
    assert_array_equal(draw(np.float32([0, np.inf])), 1)
    for logits in ([0, np.nan], [-np.inf, -np.inf]):
        with pytest.raises(plait.ArgumentError, match="logits without NaN"):
            np.asarray(draw(np.float32(logits)))


def test_seeds_and_sizes_stay_variables_of_compiled_code():
    traces = []

    def noisy(seed, x):
        traces.append(x.shape)
        return x + random.uniform(random.key(seed), x.shape)

    compiled = plait.jit(noisy)
    for n in range(2, 7):
        assert_array_equal(compiled(n, np.zeros(n, np.float32)), random.uniform(random.key(n), n))
    assert len(traces) == 2


@pytest.mark.parametrize("a", [0.02, 0.3, 1, 2.5, 40, 1e4])
def test_the_derivative_of_gamma_is_that_of_its_quantile(a):
    chances = np.array([1e-6, 0.01, 0.3, 0.5, 0.6, 0.9, 0.99, 0.9999])
    behind, here, ahead = np.log(special.gammaincinv(a * np.array([[1 - 1e-5], [1], [1 + 1e-5]]), chances))
    assert_allclose(_slope(plait.asarray(np.float64(a)), plait.asarray(here)), (ahead - behind) / (2e-5 * a), rtol=1e-6)


def test_gradients_of_gamma_estimate_those_of_its_moments(run):
    def second_moment(key, a):
        return ops.mean(random.gamma(key, a, 5000) ** 2)

    a = np.array([0.7, 3])
    assert_allclose(run(plait.vmap(plait.grad(second_moment, 1)))(random.split(KEY), a), 2 * a + 1, rtol=0.1)


def test_the_second_derivative_of_gamma():
    x, curvature = (
        plait.value_and_grad(lambda a: random.gamma(KEY, a))(np.float64(2))[0],
        plait.hessian(lambda a: random.gamma(KEY, a))(np.float64(2)),
    )
    quantiles = special.gammaincinv([1.999, 2, 2.001], special.gammainc(2, float(x)))
    assert_allclose(curvature, np.diff(quantiles, 2)[0] / 1e-6, rtol=1e-5)


def test_finite_differences():
    check_grads(
        lambda x: random.uniform(KEY, 3, x.dtype, x, 2 * x) * random.lognormal(KEY, x, 3, x.dtype), [np.float64(0.7)]
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: random.key(1.5), "one integer"),
        (lambda: random.normal(0), "one key"),
        (lambda: random.normal(random.split(KEY)), "one key"),
        (lambda: random.normal(KEY, (2, -1)), "at least 0"),
        (lambda: random.normal(KEY, 2.5), "an integer"),
        (lambda: random.normal(KEY, 2, "int32"), "a float type"),
        (lambda: random.bernoulli(KEY, [0.1, 0.2], 3), "broadcast to the shape"),
        (lambda: random.integers(KEY, 2, 5, 5), "minval < maxval"),
        (lambda: random.integers(KEY, 2, 0, 257, "uint8"), "maxval <= 256"),
        (lambda: random.integers(KEY, 2, 0, 2.5), "integer bounds"),
        (lambda: random.categorical(KEY, np.ones(0)), "a category"),
        (lambda: random.permutation(KEY, 2.5), "one integer"),
    ],
)
def test_errors(function, message):
    with pytest.raises(plait.Error, match=message):
        function()
