"""Neighbouring element-wise kernels go through their elements together, where that changes no result."""

import numpy as np
import pytest
from compiling import assert_same, traced

from plait import ops
from plait.backends.cpu.building import plan_of
from plait.backends.cpu.executable import Executable
from plait.backends.cpu.fusion.horizontal import fused_groups
from plait.backends.cpu.image import Options
from plait.kernel.target import host
from plait.ops.interpreter import interpret

X = np.random.default_rng(0).standard_normal((301, 301), np.float32)
OPTIONS = Options(host(), 3)


def moments(x, rate):
    return (mean := x * 0.5), (square := x * x), x - rate * mean / (square + 1)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("function", "longest"),
    [
        (moments, 3),
        (lambda x, rate: ((y := x * rate), y.mT + 1), 1),
        (lambda x, rate: ((y := x * rate), y[::-1] + 1), 1),
        (lambda x, rate: ((y := x * rate), y - y[0]), 1),
        (lambda x, rate: ((y := x * rate), y - y[-1, -1]), 1),
        (lambda x, rate: ((y := x * rate), y.astype("float64")), 1),
    ],
)
def test_only_kernels_that_read_in_order_are_fused(function, longest, symbolic):
    arrays = [X, np.array(0.1, np.float32)]
    graph = traced(function, arrays, symbolic=symbolic)
    (stage,) = plan_of(graph, {}, OPTIONS, 2).stages
    assert max(map(len, fused_groups(stage.steps))) == longest
    executable = Executable(graph, {}, OPTIONS)
    assert_same(executable.run(executable.prepare([x.shape for x in arrays]), arrays), interpret(graph, *arrays))


def test_a_number_outlasts_the_sweep_that_reads_it():
    """The sum dies at the first kernel, so the second is given its memory."""

    def function(x):
        first = x / ops.sum(x * x)
        second = first + x
        return first, second @ second

    executable = Executable(graph := traced(function, [X]), {}, OPTIONS)
    assert_same(executable.run(executable.prepare([X.shape]), [X]), interpret(graph, X), roundings=64)
