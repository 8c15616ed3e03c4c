"""`plait.load` with `inputs`, `outputs` and `sizes`."""

import numpy as np
import pytest
from onnx_helpers import assert_close, floats, from_text, info, noise, run_onnxruntime

import plait


def spelt(ports):
    return {name: str(type) for name, type in ports.items()}


def test_two_parts_make_the_whole(proto, feeds):
    head, tail = plait.load(proto, outputs=["biased"]), plait.load(proto, inputs=["biased"])
    assert spelt(tail.inputs) == {"biased": "float32[batch, x_1, 400]", "scale": "float32[]"}
    assert (list(head.parameters()), list(tail.parameters())) == (["layer.w", "layer.b"], [])
    got = tail.run(head.run(feeds) | {"scale": feeds["scale"]})
    assert_close(list(got.values()), run_onnxruntime(proto, feeds), 1e-4)


def test_a_weight_can_become_an_input(proto):
    part = plait.load(proto, inputs=["layer.b", "product"], outputs=["biased"])
    assert spelt(part.inputs) == {"layer.b": "float32[400]", "product": "float32[batch, x_1, 400]"}
    got = part.interpret({"layer.b": np.ones(400), "product": noise(1, 2, 400)})
    assert_close([got["biased"]], [noise(1, 2, 400) + 1])


def test_sizes_are_pinned_by_label(proto, feeds):
    assert spelt(plait.load(proto, sizes={"batch": 1, "x_1": 5}).outputs)["sums"] == "float32[1, 5]"
    part = plait.load(proto, inputs=["hidden"], sizes={"batch": 1})
    assert spelt(part.inputs)["hidden"] == "float32[1, x_1, 400]"
    with pytest.raises(plait.ShapeError, match=r"float32\[1, x_1, 3\]"):
        plait.load(proto, sizes={"batch": 1}).interpret(feeds)


def test_inner_types_follow_from_the_whole_graph():
    text = """g (float[n, m] x) => (y) <float[2, 1] w = {1, 2}> {
        twice = Concat<axis = 0>(x, x)  a = Neg(twice)  y = MatMul(a, w) }"""
    part = plait.load(from_text(text), inputs=["twice"], outputs=["a"])
    assert spelt(part.inputs) == {"twice": "float32[2*n, 2]"}
    assert plait.load(from_text(text), inputs=["a"], sizes={"n": 3}).outputs["y"].shape == (6, 1)


def test_unsupported_operators_outside_the_cut_do_not_matter():
    proto = from_text("g (float[n] x) => (y) {a = Neg(x) b = local.Odd(a) c = Abs(b) y = local.Odd(c)}")
    assert spelt(plait.load(proto, inputs=["a"], outputs=["a"]).inputs) == {"a": "float32[n]"}
    middle = plait.load(proto, inputs=["b"], outputs=["c"])
    assert_close([middle.interpret({"b": floats(-1, 2)})["c"]], [floats(1, 2)])
    proto.graph.value_info.append(info("b", ["k", 2]))
    assert spelt(plait.load(proto, inputs=["b"], outputs=["c"]).outputs) == {"c": "float32[k, 2]"}
    with pytest.raises(plait.UnsupportedError, match="Odd"):
        plait.load(proto, outputs=["c"])


def test_a_cut_reaches_into_branches_and_splits_a_node():
    text = """g (float[4] x, bool flag) => (y) {
        a, b = Split<num_outputs = 2>(x)
        y = If(flag) <then_branch = t () => (r) {r = Add(a, b)}, else_branch = e () => (s) {s = Neg(a)}> }"""
    part = plait.load(from_text(text), inputs=["a"])
    got = part.interpret({"a": floats(10, 20), "x": floats(1, 2, 3, 4), "flag": True})
    assert_close([got["y"]], [floats(13, 24)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["hiden"]}, 'no tensor "hiden".\n  Is it "hidden"'),
        ({"inputs": ["/layer/Add"]}, 'Is it "biased"'),
        ({"outputs": []}, "at least one"),
        ({"inputs": [3]}, "list of names"),
        ({"sizes": {"bach": 1}}, 'They have "batch", "x_1"'),
        ({"sizes": {"batch": -1}}, "whole number"),
        ({"sizes": {"batch": 1.5}}, "whole number"),
        ({"sizes": [1]}, "dict from label"),
    ],
)
def test_bad_options_are_named(proto, options, message):
    with pytest.raises(plait.Error, match=message):
        plait.load(proto, **options)
