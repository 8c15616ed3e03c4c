"""Attention is one kernel, however it is spelt."""

import numpy as np
import pytest
from compiling import assert_same, check, largest_stored, run_compiled, traced

from plait import nn, ops
from plait.backends.cpu.building import lower
from plait.backends.cpu.fusion.joining import ATTENTION
from plait.kernel.target import host, runnable
from plait.ops.interpreter import interpret


def by_hand(scores):
    powers = ops.exp(scores - ops.max(scores, -1, keepdims=True))
    return powers / ops.sum(powers, -1, keepdims=True)


def guarded(q, k, v, mask):
    weights = ops.softmax((q * 0.5) @ (k * 0.5).mT + mask)
    return ops.where(ops.isnan(weights), 0, weights) @ v


SPELLINGS = [
    lambda q, k, v, mask: ops.softmax(q @ k.mT / 3 + mask) @ v,
    lambda q, k, v, mask: by_hand(ops.where(mask > 0, q @ k.mT, -1e9)) @ v,
    lambda q, k, v, mask: ops.moveaxis(ops.softmax((q @ k.mT).astype("float64")).astype(v.dtype) @ v, 1, 2),
    guarded,
]


def operands(queries, keys):
    random = np.random.default_rng(0)
    shapes = [(2, 3, queries, 8), (2, 3, keys, 8), (2, 3, keys, 20), (2, 1, 1, keys)]
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def fused_attentions(function, arrays, symbolic=False):
    return sum(node.op is ATTENTION for node in lower(traced(function, arrays, symbolic=symbolic), {}, host()).nodes)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("attention", SPELLINGS)
def test_each_spelling_is_joined(attention, symbolic):
    arrays = operands(53, 70)
    assert fused_attentions(attention, arrays, symbolic) == 1
    check(attention, *arrays, symbolic=symbolic, roundings=64)


@pytest.mark.parametrize("target", runnable())
@pytest.mark.parametrize(("queries", "keys"), [(1, 5), (24, 64), (25, 4500)])
def test_sizes_and_instruction_sets(queries, keys, target):
    check(SPELLINGS[0], *operands(queries, keys), target=runnable()[target], threads=3, roundings=64)


def test_attending_to_no_keys_gives_zeros():
    graph = traced(SPELLINGS[0], operands(53, 70), symbolic=True)
    (result,) = run_compiled(graph, operands(53, 0))
    np.testing.assert_array_equal(result, np.zeros((2, 3, 53, 20)))


def test_huge_powers_are_scaled_before_the_second_product():
    def attention(q, k, v, mask):
        powers = ops.exp(q @ k.mT * 0.01 + 80)
        return powers * (1 / ops.sum(powers, -1, keepdims=True)) @ (v * 1e6)

    assert fused_attentions(attention, operands(5, 70)) == 1
    assert np.isfinite(check(attention, *operands(5, 70), roundings=256)).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, mask: ((weights := ops.softmax(q @ k.mT)) @ v, weights),
        lambda q, k, v, mask: ops.softmax(q @ k.mT).mT @ v,
        lambda q, k, v, mask: ops.softmax((q @ k.mT).mT) @ v,
        lambda q, k, v, mask: (weights := ops.softmax(q @ k.mT)) @ v + weights,
        lambda q, k, v, mask: ops.softmax(q @ k.mT, (-2, -1)) @ v,
    ],
)
def test_rows_that_are_needed_elsewhere_are_not_joined(function):
    arrays = operands(20, 20)
    assert fused_attentions(function, arrays) == 0
    check(function, *arrays, roundings=64)


def test_a_row_of_nan_is_replaced_as_in_pytorchs_export():
    q, k, v, mask = operands(53, 70)
    mask[0] = -np.inf
    q[1, 2, 30] = np.nan
    (result,) = check(guarded, q, k, v, mask, roundings=64)
    assert not result[0].any() and not result[1, 2, 30].any() and result[1, 2, 31].all()


def banded(visible):
    def attention(q, k, v, mask):
        distance = ops.iota(q.shape[2])[:, None] - ops.iota(k.shape[2])
        return ops.softmax(ops.where(visible(distance), q @ k.mT, -np.inf) + mask) @ v

    return attention


#: Each with a key that is far from all that the first 24 queries see, or the last.
MASKED = {
    "causal": (lambda q, k, v, mask: nn.scaled_dot_product_attention(q, k, v, is_causal=True), 300, slice(24)),
    "and a bias": (lambda q, k, v, mask: nn.scaled_dot_product_attention(q, k, v, mask, is_causal=True), 30, slice(24)),
    "a window": (banded(lambda distance: (distance >= 0) & (distance < 37)), 100, slice(-24, None)),
    "both sides": (banded(lambda distance: ~((distance < -5) | (distance > 50))), 200, slice(24)),
}


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("name", MASKED)
def test_keys_hidden_by_position_are_skipped(name, symbolic):
    (attention, key, queries), arrays = MASKED[name], operands(370, 390)
    graph = traced(attention, arrays, symbolic=symbolic)
    assert_same(run_compiled(graph, arrays), wanted := interpret(graph, *arrays), roundings=64)
    arrays[2][:, :, key] = np.nan  # Multiplied by a weight of zero, it would show.
    assert_same([run_compiled(graph, arrays)[0][:, :, queries]], [wanted[0][:, :, queries]], roundings=64)


@pytest.mark.parametrize(("queries", "keys"), [(200, 30), (30, 0), (30, 3000)])
def test_queries_beyond_their_window_of_keys(queries, keys):
    graph, arrays = traced(MASKED["a window"][0], operands(53, 70), symbolic=True), operands(queries, keys)
    assert_same(run_compiled(graph, arrays), interpret(graph, *arrays), roundings=64)


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_that_can_be_computed_is_not_stored(name):
    assert largest_stored(traced(MASKED[name][0], operands(2000, 2000))) < 2000 * 2000 // 10
