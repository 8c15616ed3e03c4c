"""What a GPU computes without the C library."""

import numpy as np
import pytest
from compiling import traced
from kernel.test_maths import arguments, assert_same_bits, documented_bound, greatest_error, reference, special_values
from on_gpu import device, each_run

from plait import ops
from plait.backends.cuda.executable import Executable

both_widths = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def run(function, *arrays):
    results, *_ = each_run(Executable(traced(function, arrays), {}, device()), arrays)
    return results


def every_pair(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


@both_widths
def test_functions_are_within_the_bounds_that_the_cpu_has(dtype):
    names, x = ["exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"], arguments(dtype, 5000)
    for name, got in zip(names, run(lambda x: [getattr(ops, each)(x) for each in names], x), strict=True):
        assert greatest_error(got, reference(name, x)) <= documented_bound(name), name


@both_widths
def test_the_sine_of_any_angle_is_within_the_bound(dtype):
    random, most = np.random.default_rng(0), np.finfo(dtype).maxexp
    parts = [
        np.ldexp(random.uniform(-1, 1, 40_000), random.integers(20, most, 40_000)),
        random.integers(1 << 19, 1 << 50, 10_000) * (np.pi / 2),
        # Of all floats of each width, these lie nearest to a multiple of a quarter turn.
        np.array([6381956970095103 * 2.0**797 if dtype == np.float64 else 16367173 * 2.0**72]),
    ]
    x = np.concatenate(parts).astype(dtype)
    for name, got in zip(["sin", "cos"], run(lambda x: [ops.sin(x), ops.cos(x)], x), strict=True):
        assert greatest_error(got, reference(name, x)) <= documented_bound(name), name


@both_widths
def test_fmod_is_exact(dtype):
    many = arguments(dtype, 1000)
    a, b = map(np.concatenate, zip(every_pair(special_values(dtype)), (many, many[::-1]), strict=True))
    with np.errstate(all="ignore"):
        assert_same_bits(*run(ops.fmod, a, b), np.fmod(a, b))


@both_widths
def test_power_is_within_its_bound(dtype):
    random, count = np.random.default_rng(0), 20_000
    near_one, reach = random.uniform(0.5, 2, count), np.log(np.finfo(dtype).max)
    pairs = [
        every_pair(special_values(dtype)),
        (random.uniform(-3, 3, count), random.integers(-99, 99, count)),
        (near_one, random.uniform(-reach, reach, count) / np.log(near_one)),
    ]
    base, exponent = (np.concatenate(parts).astype(dtype) for parts in zip(*pairs, strict=True))
    (got,), exact = run(ops.pow, base, exponent), reference("power", base, exponent)
    if dtype == np.float32:
        assert greatest_error(got, exact) <= documented_bound("pow")
        return
    with np.errstate(all="ignore"):
        nearest = exact.astype(dtype)
    np.testing.assert_allclose(got, nearest, rtol=3e-13, atol=np.finfo(dtype).smallest_subnormal)
    is_moderate = (abs(exact) > 1e-10) & (abs(exact) < 1e10)
    np.testing.assert_allclose(got[is_moderate], nearest[is_moderate], rtol=1e-14)


def test_whole_powers_of_whole_numbers_are_exact():
    cases = [(b, n, b**n) for b in range(-3000, 3000) for n in range(44) if abs(b**n) <= 10**13]
    base, exponent, exact = np.array(list(zip(*cases, strict=True)), np.float64)
    np.testing.assert_array_equal(*run(ops.pow, base, exponent), exact)
