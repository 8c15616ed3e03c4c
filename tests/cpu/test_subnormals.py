import numpy as np
import pytest
from compiling import run_compiled, traced

from plait import ops
from plait.backends.cpu.building import lower
from plait.kernel.target import host
from plait.ops.sources import CONSTANT

TINY = np.float32(1e-40)


def dense(x, weights, bias):
    return x @ weights + bias


def convolved(x, weights, bias):
    return (ops.conv(x[..., None], weights.T[..., None], [ops.Slide()]) + bias[:, None])[..., 0]


def last_column(layer, peak, frozen):
    """Its weights and its bias are all subnormal."""
    arrays = [np.ones((9, 3), np.float32), np.full((3, 20), peak, np.float32), np.full(20, peak, np.float32)]
    arrays[1][:, -1] = arrays[2][-1] = TINY
    (y,) = run_compiled(traced(layer, arrays), arrays, frozen=frozen)
    np.testing.assert_allclose(y[:, :-1], 4 * peak, rtol=1e-6)
    return set(y[:, -1])


@pytest.mark.parametrize("layer", [dense, convolved])
def test_frozen_subnormal_weights_and_biases_are_zeros(layer):
    assert last_column(layer, 0.5, frozen=(1, 2)) == {0}


@pytest.mark.parametrize(("peak", "frozen"), [(0.5, ()), (1e-30, (1, 2))])
def test_they_count_if_they_come_at_run_time_or_all_are_tiny(peak, frozen):
    assert last_column(dense, peak, frozen) == {4 * TINY}


def test_other_constants_keep_their_subnormals():
    arrays = [np.zeros(2, np.float32), np.array([1, TINY], np.float32)]
    assert run_compiled(traced(ops.add, arrays), arrays, frozen=(1,))[0].tolist() == [1, TINY]


def test_the_uses_of_a_weight_share_one_copy():
    weights = np.ones((128, 128), np.float32)
    weights[0, 0] = TINY
    graph = traced(lambda x, w: ops.tanh(ops.tanh(x @ w) @ w) @ w, [weights[:9], weights])
    constants = [node for node in lower(graph, {1: weights}, host()).nodes if node.op is CONSTANT]
    assert sum(node.result.type.nbytes for node in constants) == weights.nbytes
