import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_helpers import PATHS, from_text, one_node, run

import plait


def pair(op_type, *, takes_input=True, **attrs):
    """A model of two equal nodes."""
    nodes = [helper.make_node(op_type, ["x"] * takes_input, [name], **attrs) for name in "ab"]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 2])
    graph = helper.make_graph(nodes, "g", [x], [helper.make_empty_tensor_value_info(name) for name in "ab"])
    return plait.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)]))


FEEDS = {"x": np.tile(np.float32([0.25, 0.25]), (20_000, 1))}


@pytest.mark.parametrize("path", ["run", "interpret"])
@pytest.mark.parametrize(
    ("op_type", "attrs", "mean", "deviation"),
    [
        ("RandomNormalLike", {"mean": 3.0, "scale": 2.0}, 3, 2),
        ("RandomNormal", {"shape": [40_000], "dtype": TensorProto.DOUBLE, "takes_input": False}, 0, 1),
        ("RandomUniformLike", {"low": 1.0, "high": 3.0}, 2, 3**-0.5),
        ("RandomUniform", {"shape": [40_000], "takes_input": False}, 0.5, 12**-0.5),
        ("Bernoulli", {}, 0.25, 3**0.5 / 4),
        ("Multinomial", {"sample_size": 2}, 0.5, 0.5),
    ],
)
def test_distribution_and_seeding(op_type, attrs, mean, deviation, path):
    seeded, free = (getattr(pair(op_type, **attrs, **seed), path) for seed in ({"seed": 1.5}, {}))
    draws = seeded(FEEDS)["a"]
    assert (draws.mean(), draws.std()) == pytest.approx((mean, deviation), abs=0.02 * deviation)
    assert np.array_equal(draws, seeded(FEEDS)["a"])
    first, second = free(FEEDS), free(FEEDS)
    assert not np.array_equal(first["a"], first["b"])
    assert not np.array_equal(first["a"], second["a"])


def test_a_seed_gives_the_same_numbers_in_another_process(tmp_path):
    proto, _ = one_node("RandomNormal", shape=[4], seed=3.0)
    onnx.save(proto, tmp_path / "noise.onnx")
    program = "import plait, sys; print(plait.load(sys.argv[1]).interpret({})['y0'].tolist())"
    other = subprocess.run([sys.executable, "-c", program, tmp_path / "noise.onnx"], capture_output=True, check=True)
    assert json.loads(other.stdout) == pytest.approx(plait.load(proto).run({})["y0"].tolist(), abs=1e-6)


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("seed", ["", "<seed = 1.0>"])
@pytest.mark.parametrize(
    "loop",
    [
        'y, z = Loop(n, "") <body = b (int64 i, bool c) => (c, r, s) {r = DRAW(x) s = RandomUniformLike(x)}>',
        "y, z = Scan(x) <num_scan_inputs = 1, body = b (float a) => (r, s) {r = DRAW(a) s = RandomUniformLike(a)}>",
    ],
)
def test_each_iteration_draws_afresh(path, loop, seed):
    body = loop.replace("DRAW", f"RandomUniformLike{seed}")
    proto = from_text(f"g (float[3] x) => (y, z) <int64 n = {{3}}> {{{body}}}")
    y, z = run(path, proto, {"x": np.zeros(3, np.float32)})
    assert len({*y.flat, *z.flat}) == 2 * y.size
    assert np.array_equal(y, run(path, proto, {"x": np.zeros(3, np.float32)})[0]) == bool(seed)


def test_a_loop_collects_the_draws_that_ended_it(path):
    text = """g () => (y) <bool go = {1}, float most = {0.8}> {
        y = Loop(, go) <body = b (int64 i, bool c) => (more, r) {r = RandomUniform<shape = [1]>() more = Less(r, most)}>
    }"""
    sample = PATHS[path](plait.load(from_text(text)))
    for _ in range(10):
        *before, last = sample({})["y"].flat
        assert max(before, default=0) < 0.8 <= last


def test_the_derivative_of_a_branch_has_the_draws_of_its_value():
    text = """g (bool c, float[8] x) => (y) {y = If(c) <
        then_branch = t () => (a) {r = RandomUniformLike(x) a = Mul(r, x)}, else_branch = e () => (b) {b = Neg(x)}>}"""
    model, ones = plait.load(from_text(text)), np.ones(8, np.float32)
    value, slope = plait.jit(lambda c: plait.jvp(lambda x: model(c, x), (ones,), (ones,)))(np.array(True))
    np.testing.assert_array_equal(value, slope)
