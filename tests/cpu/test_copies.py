"""Concatenation and element-wise kernels use no more memory than they must."""

import numpy as np
import pytest
from compiling import assert_same, check, traced

from plait import ops
from plait.backends.cpu.building import lower
from plait.backends.cpu.executable import Executable
from plait.backends.cpu.fusion.joining import CONCAT_IN_PLACE
from plait.backends.cpu.image import Options
from plait.kernel.target import host
from plait.lowering.planning import Plan
from plait.ops.interpreter import interpret

X, W = np.random.default_rng(0).standard_normal((2, 70, 70), np.float32) / 8


def made_in_place(function):
    placed = [node for node in lower(traced(function, [X, W]), {}, host()).nodes if node.op is CONCAT_IN_PLACE]
    return sum(inner.op.name == "fused" for node in placed for inner in node.attrs["body"].nodes[:-1])


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x, w: ops.concat([ops.relu(x @ w), x, ops.softmax(w), -x], 1), 2),
        (lambda x, w: ops.concat([ops.max(x, 0, True), x @ w]), 2),
        (lambda x, w: ops.concat([y := x @ w, y]), 0),
        (lambda x, w: ops.concat([y := x @ w, -y]), 0),
        (lambda x, w: [ops.concat([y := x @ w, x]), y], 0),
    ],
)
def test_pieces_are_made_in_their_places(function, count, symbolic):
    assert made_in_place(function) == count
    check(function, X, W, symbolic=symbolic)


@pytest.mark.parametrize(
    ("step", "overwrites"),
    [(lambda y, x, w: x @ w + y, True), (lambda y, x, w: x @ w + y.mT, False), (lambda y, x, w: y @ w + y, False)],
)
def test_a_result_replaces_an_operand_only_if_read_in_step(step, overwrites):
    def function(x, w):
        return ops.cumulative_sum(step(ops.cumulative_sum(x, 0), x, w), 0)

    graph = traced(function, [X, W])
    (stage,) = Plan(lower(graph, {1: W}, host()), 2).stages
    assert any(set(step.results) & set(step.operands) for step in stage.steps) == overwrites
    executable = Executable(graph, {1: W}, Options(host(), 2))
    assert_same(executable.run(executable.prepare([X.shape]), [X]), interpret(graph, X, W))
