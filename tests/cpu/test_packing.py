"""A product packs large weights a panel at a time, where they change or are narrow."""

from dataclasses import replace

import numpy as np
import pytest
from compiling import check, run_compiled, traced

import plait
from plait import ops
from plait.backends.cpu.building import lower
from plait.backends.cpu.fusion.joining import PACKING
from plait.backends.cpu.tiles import choose_tile
from plait.inspection.costs import _traffic
from plait.kernel.target import host, runnable

RANDOM = np.random.default_rng(0)
DEPTH, COLUMNS = 130, 333
WEIGHTS = RANDOM.standard_normal((COLUMNS, DEPTH), np.float32)
PRODUCTS = {
    "turned": (lambda x, w: ops.relu(x @ w.mT + 1), WEIGHTS),
    "straight": (lambda x, w: x @ w, WEIGHTS.T.copy()),
    "decoded": (lambda x, w: x @ (w.astype("float32") * 0.5).mT, (WEIGHTS * 9).astype(np.int8)),
    "gathered": (lambda x, w: x @ w[np.arange(COLUMNS)[::-1] % 300].mT, WEIGHTS),
    "convolved": (lambda x, w: ops.conv(x.mT[None], w, [ops.Slide(low=1)]), np.stack([WEIGHTS, -WEIGHTS / 2], -1)),
}


def small_cache(target):
    return replace(target, level2=256 << 10)


def packings(function, *arrays):
    return sum(node.op is PACKING for node in lower(traced(function, arrays), {}, small_cache(host())).nodes)


def rows(count):
    return RANDOM.standard_normal((count, DEPTH), np.float32)


@pytest.mark.parametrize("name", PRODUCTS)
def test_each_kind_of_packing_is_joined(name):
    function, weights = PRODUCTS[name]
    assert packings(function, rows(29), weights) == 1
    check(function, rows(29), weights, target=small_cache(host()), threads=3, roundings=64)


@pytest.mark.parametrize("target", runnable())
def test_free_rows_may_be_many(target):
    function, weights = PRODUCTS["turned"]
    model = plait.trace(lambda x, w: function(x, w), x=plait.spec("float32", "rows", DEPTH), w=weights)
    graph, x = model._variants.general.graph, rows(1100)
    assert any(node.op is PACKING for node in lower(graph, {}, small_cache(runnable()[target])).nodes)
    (y,) = run_compiled(graph, [x, weights], target=small_cache(runnable()[target]))
    np.testing.assert_allclose(y, np.maximum(x @ weights.T + 1, 0), atol=1e-4)


@pytest.mark.parametrize(
    ("function", "count"), [(lambda x, w: (x @ w.mT, (x * x) @ w.mT), 29), (lambda x, w: x @ w.mT, 1100)]
)
def test_what_is_much_used_is_packed_once(function, count):
    assert packings(function, rows(count), WEIGHTS) == 0


def test_an_update_does_not_overwrite_what_is_still_to_be_packed():
    start = RANDOM.standard_normal((500, 500), np.float32)
    x, w = start[::-1] / 20, plait.Variable(start)

    def step(x):
        w.value = w.value + x @ w.value.mT

    plait.jit(step)(x)
    np.testing.assert_allclose(w.value, start + x @ start.T, atol=1e-4)


def test_what_the_epilogue_reads_too_is_packed_whole():
    def function(x, w):
        return ops.reshape(x @ w, (960 // width, 128, width)) + ops.moveaxis(ops.reshape(w, (128, -1, width)), 1, 0)

    width = choose_tile(960, np.dtype("float32"), host()).columns
    arrays = [RANDOM.standard_normal(shape, np.float32) for shape in ((128, 128), (128, 960))]
    check(function, *arrays, target=small_cache(host()), roundings=64)


def test_its_traffic_is_that_of_its_operands_and_result():
    function, weights = PRODUCTS["decoded"]
    *_, node = (
        n for n in lower(traced(function, [rows(29), weights]), {}, small_cache(host())).nodes if n.op is PACKING
    )
    assert _traffic([node], node.results) == 4 * 29 * (DEPTH + COLUMNS) + weights.nbytes
