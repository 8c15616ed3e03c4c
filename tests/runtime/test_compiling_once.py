"""After `compile()` no call compiles, and threads that need the same code share one compilation."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from onnx import numpy_helper
from onnx_helpers import floats, from_text, noise

import plait


def with_weights(text, **weights):
    proto = from_text(text)
    proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return plait.load(proto)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_whole_generation_of_a_merged_decoder(dtype, compilations):
    """Without a cache, it is given a placeholder for one, whose length is not that of the label."""
    text = """g (float[B,T,128] x, float[B,S,128] encoded, float[B,S,128] past, bool[1] cached) => (y, present) {
        y, present = If(cached) <
            then_branch = t () => (a, k) { q = MatMul(x, w) kt = Transpose<perm=[0,2,1]>(past) a = MatMul(q, kt)
                k = Identity(past) },
            else_branch = e () => (b, m) { r = MatMul(x, w) m = Neg(encoded) mt = Transpose<perm=[0,2,1]>(m)
                b = MatMul(r, mt) }> }"""
    w, encoded = noise(128, 128) / 8, noise(1, 5, 128)
    compiled = with_weights(text, w=w).astype(dtype).compile()
    ahead, past = compilations(), encoded[:, :0]
    for step in range(4):
        x = noise(1, 1 if step else 3, 128)
        y, past = compiled.run({"x": x, "encoded": encoded, "past": past, "cached": [step > 0]}).values()
        np.testing.assert_allclose(y, x @ w @ -encoded.mT, atol=0.1)
    assert compilations() == ahead == (2 if dtype == "float16" else 1)


def test_batches_of_a_quantised_model(compilations):
    text = "g (float[B,128] x) => (y) <float scale = {0.5}> { w = DequantizeLinear(codes, scale) y = MatMul(x, w) }"
    codes = (noise(128, 128) * 20).astype(np.int8)
    compiled = with_weights(text, codes=codes).compile()
    ahead = compilations()
    for batch in range(1, 9):
        x = noise(batch, 128)
        np.testing.assert_allclose(compiled.run({"x": x})["y"], x @ (codes / 2), atol=1e-3)
    assert compilations() == ahead == 2


def at_once(call):
    barrier = Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda _: (barrier.wait(), call())[1], range(4)))


def test_threads_share_the_code_of_a_model_and_of_its_variants(compilations):
    model = plait.load(from_text("g (float[N] a, float[N] b) => (y) { y = Add(a, b) }"))
    results = at_once(lambda: model.run({"a": floats(1, 2), "b": floats(5)})["y"].tolist())
    assert (results, compilations()) == ([[6, 7]] * 4, 2)


def test_threads_share_the_code_of_a_function(compilations):
    function = plait.jit(lambda x: plait.tanh(x).sum())
    assert (at_once(lambda: float(function(floats(0, 0)))), compilations()) == ([0] * 4, 1)
