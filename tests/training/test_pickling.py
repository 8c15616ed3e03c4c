"""Models travel to other processes with their current weights."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import dask
import numpy as np
import pytest
from onnx_helpers import from_text, noise

import plait

TEXT = """
net (float[n, t] x, float[n, t] mask) => (float[n, ?] y) <float[1, 1] w = {2.0}, int64[1] one = {1},
    int64[1] zero = {0}, int64[1] two = {2}, int64[1] end = {1000}> {
  masked = Mul(x, mask)
  half = Slice(masked, zero, end, one, two)
  y = Mul(half, w)
}"""


class Scale(plait.nn.Module):
    def __init__(self):
        self.w = plait.Parameter([[2.0]])

    def forward(self, x, mask):
        return (x * mask)[:, ::2] * self.w


def loaded():
    return plait.load(from_text(TEXT))


def traced():
    return plait.trace(Scale(), x=plait.spec("float32", "n", "t"), mask=plait.spec("float32", "n", "t"), outputs=["y"])


def tripled(model):
    """A model that has been compiled, and whose weight has changed since."""
    model.run(feeds(2))
    (weight,) = model.parameters().values()
    weight += 1
    return model


def feeds(rows):
    return {"x": noise(rows, 4 + rows), "mask": np.ones((rows, 4 + rows), np.float32)}


def check(outputs, rows):
    np.testing.assert_allclose(outputs["y"], 3 * feeds(rows)["x"][:, ::2], rtol=1e-6)


@pytest.mark.parametrize("duplicate", [lambda model: pickle.loads(pickle.dumps(model)), copy.deepcopy])
@pytest.mark.parametrize("make", [loaded, traced, lambda: loaded().astype("float64")])
def test_a_copy_has_the_current_weights_and_owns_them(make, duplicate, tmp_path):
    model = tripled(make())
    other = duplicate(model)
    tripled(model)
    assert repr(other) == repr(model)
    check(other.run(feeds(3)), 3)
    other.save(tmp_path / "copy.onnx")
    check(plait.load(tmp_path / "copy.onnx").run(feeds(4)), 4)


def test_a_copy_still_builds_special_graphs():
    other = pickle.loads(pickle.dumps(tripled(loaded())))
    check(other.run(feeds(3) | {"mask": np.ones((1, 7), np.float32)}), 3)


def test_a_process_pool_runs_shards():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for model in (tripled(loaded()), tripled(traced())):
            for rows, outputs in enumerate(pool.map(model.run, map(feeds, (1, 2, 3))), 1):
                check(outputs, rows)


def test_dask_runs_shards():
    model = dask.delayed(tripled(loaded()))
    shards = dask.compute(*(model.run(feeds(rows)) for rows in (1, 2, 3)), scheduler="processes", num_workers=2)
    for rows, outputs in enumerate(shards, 1):
        check(outputs, rows)


def test_a_module_and_its_optimiser_go_on_together():
    @plait.jit
    def step(net, opt):
        opt.update(net, plait.grad(lambda net: plait.sum(net(**feeds(2)) ** 2))(net))

    pair = Scale(), plait.optim.AdamW(0.1, schedule=plait.optim.StepLR(2))
    step(*pair)
    other = pickle.loads(pickle.dumps(pair))
    for _ in range(3):
        step(*pair), step(*other)
    assert np.array(pair[0].w) == np.array(other[0].w) != 2
