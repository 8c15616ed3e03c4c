"""Small graphs at the corners of what is allowed, each of which needs care somewhere in the compiler."""

import numpy as np
import pytest
from compiling import check, run_compiled, traced

import plait
from plait import ops
from plait.kernel.target import runnable


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("length", [0, 1, 4])
def test_gradient_of_a_convolution_whose_padding_fills_a_window(length, stride, symbolic):
    def gradient(x):
        kernel = ops.full((1, 1, 2), 1, "float32")
        return plait.grad(lambda x: ops.sum(ops.conv(x[None, None], kernel, [ops.Slide(stride, 1, 2, 2)])))(x)

    x = np.ones(length, np.float32)
    (got,) = run_compiled(traced(gradient, [x], symbolic=symbolic), [x])
    assert got.tolist() == [2 / stride] * length


@pytest.mark.sweep(one_in=3)
@pytest.mark.parametrize("target", runnable())
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("above", [0, 1])
@pytest.mark.parametrize("rows", [3, 4, 5, 8])
def test_padding_a_transpose_of_few_rows_reads_only_its_operand(rows, above, dtype, target):
    x = np.arange(137 * rows).reshape(137, rows).astype(dtype)
    paddings = {0: ops.Padding(above, 0), 1: ops.Padding(3, 0)}
    check(lambda x: ops.pad(x.mT, paddings), x, exact=True, target=runnable()[target])


def test_a_convolution_by_each_of_no_kernels():
    convolve = plait.vmap(lambda kernel: ops.conv(plait.ones((1, 2, 8)), kernel, [ops.Slide()]))
    assert plait.jit(convolve)(np.zeros((0, 4, 2, 3), np.float32)).shape == (0, 1, 4, 6)


def test_a_sum_over_an_axis_that_is_short_but_not_fixed():
    x = np.random.default_rng(0).standard_normal((5, 70), np.float32)
    check(lambda x: ops.sum(ops.exp(x[:3, 1:])), x, symbolic=True)
    check(lambda x: ops.log_softmax(x[:3, 1:], (0, 1)), x, symbolic=True)
