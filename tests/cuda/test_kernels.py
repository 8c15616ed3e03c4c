"""The edges of tiles and blocks, the limits of a GPU, and the simulation's power to show a race."""

import re

import numpy as np
import pytest
from compiling import traced
from on_gpu import IS_SIMULATED, assemble, check, device, each_run, ptxas

import plait
from plait import nn, ops
from plait.backends.cuda.driver import ARCHITECTURES
from plait.backends.cuda.executable import Executable
from plait.backends.cuda.kernels import reduction
from plait.kernel import memory
from plait.lowering.scalar_code import CODE

needs_ptxas = pytest.mark.skipif(not ptxas(), reason="needs ptxas, from the package nvidia-cuda-nvcc-cu12")


def noise(*shapes, dtype="float32"):
    random = np.random.default_rng(0)
    return [random.normal(0, 3, shape).astype(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_products_of_any_size(dtype):
    sizes = [(0, 5, 3), (4, 0, 3), (4, 5, 0), (1, 1, 1), (63, 15, 65), (64, 16, 64), (65, 17, 63), (193, 33, 130)]
    first, *others = (noise((m, k), (k, n), (n,), dtype=dtype) for m, k, n in [(70, 20, 90), *sizes])
    check(lambda a, b, c: ops.maximum(a @ b + c, 0), *first, symbolic=True, others=others)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 5, 7), (7, 0, 5), (1, 70, 65), (65, 70, 1), (3, 17, 3), (65, 1, 65)])
def test_products_of_fixed_size(m, k, n):
    check(lambda a, b: a.mT @ b.mT, *noise((2, k, m), (n, k)))


def test_what_lies_beside_a_tile_does_not_leak_into_it():
    a, b = noise((5, 17), (17, 6))
    a[-1, -1], b[-1, -1] = np.inf, np.nan
    check(ops.matmul, a, b)


def test_long_sums_and_deep_products_stay_accurate():
    """One running float32 total would be off by a part in a thousand, or more."""
    depth = (1 << 17) + 5
    a, b = np.full((3, depth), 0.1, np.float32), np.ones((depth, 3), np.float32)
    for result in plait.jit(lambda a, b: [a @ b, a.sum(1), (b / 10).sum(0)], device=device().name)(a, b):
        np.testing.assert_allclose(result, 0.1 * depth, rtol=1e-4)


def test_reductions_of_any_size():
    shapes = [(0, 3), (3, 0), (1, 1), (255, 2), (257, 3), (2, 255), (3, 256), (7, 257), (2, 1025), (1300, 5)]
    first, *others = (noise(shape) for shape in [(9, 70), *shapes])
    check(lambda x: [x * 2, x.sum(0), x.sum(1), ops.max(x > 5, 0)], *first, symbolic=True, others=others)


@pytest.mark.parametrize("length", [1, 7, 8, 33, 1024, 1030])
def test_rows_that_are_reduced_several_times(length):
    check(lambda x: [nn.softmax(x, -1), x - x.mean(-1, keepdims=True), x.max(0)], *noise((11, length)))


def test_lines_of_any_size():
    def by_line(x):
        return [ops.cumulative_sum(x, 1), plait.argsort(x, axis=1), ops.concat([x, -x], 1), x.at[::2].add(1)]

    first, *others = (noise(shape) for shape in [(5, 9), (0, 3), (3, 0), (1, 1), (257, 2), (2, 257)])
    check(by_line, *first, symbolic=True, others=others)


def test_a_strided_convolution_in_groups_and_its_gradient():
    def both(x, w):
        y, back = plait.vjp(lambda x, w: nn.conv2d(x, w, stride=2, padding=1, groups=2), x, w)
        return [y, *back(y)]

    check(both, *noise((2, 6, 13, 11), (10, 3, 3, 3)))


@needs_ptxas
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_product_keeps_its_sums_in_registers(architecture):
    def products(a, b, *wide):
        return [ops.gelu(a @ b + 1), ops.matmul(*wide)]

    arrays = [*noise((70, 80), (80, 90)), *noise((70, 80), (80, 90), dtype="float64")]
    report = assemble(traced(products, arrays, symbolic=True), architecture)
    assert re.findall(r"(\d+) bytes (?:stack frame|spill)", report) == ["0"] * 6


@needs_ptxas
def test_the_largest_kernels_fit_the_limits_on_arguments_and_shared_memory():
    def normalized_often(x):
        for _ in range(6):
            x = x * (
                (x.sum(1, keepdims=True) + x.prod(1, keepdims=True)) * x.max(1, keepdims=True) + x.min(1, keepdims=True)
            )
        return x

    assert "smem" in assemble(traced(normalized_often, noise((3, 8))), 75)
    assert "Used" in assemble(traced(lambda *xs: sum(xs), noise(*[(3,)] * 520)), 75)


@pytest.mark.skipif(not IS_SIMULATED, reason="a real race need not show")
def test_a_missing_barrier_shows(monkeypatch):
    def join_without_waiting(self, fold, shared):
        with self._kernel.phase() as thread, self._kernel.below((self._split(thread)[1], self._group - 1)):
            own, other = (self._kernel.arithmetic.address(shared, thread + n, 8) for n in (0, 1))
            memory.store(CODE[ops.add](*(memory.load(self._type(fold), place) for place in (own, other))), own)

    monkeypatch.setattr(reduction._Reductions, "_join", join_without_waiting)
    x = np.ones((2, 64), np.float32)
    forwards, backwards = each_run(Executable(traced(lambda x: x.sum(1), [x]), {}, device()), [x])
    assert backwards[0].tolist() == [64, 64] != forwards[0].tolist()
