import numpy as np
import pytest
from onnx import TensorProto, helper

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
