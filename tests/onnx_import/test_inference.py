"""Inputs of which the file says too little, or of which the user knows better."""

import numpy as np
import pytest
from onnx import helper
from onnx_helpers import PATHS, assert_close, floats, graph_of, info, model_of, noise

import plait
from plait.cache import store

STORED = {"kernel": noise(4, 3, 2, 2), "w3": noise(3, 5), "w4": noise(4, 5), "row": noise(1, 3)}


def model(*nodes, output=None, **inputs):
    """Each node is "Op a b", and is named after its place. The last makes "y"."""
    made = []
    for i, (op, *names) in enumerate(map(str.split, nodes)):
        attrs = {"axis": 0} if op == "Concat" else {}
        made.append(helper.make_node(op, names, ["y" if i == len(nodes) - 1 else f"t{i}"], f"n{i}", **attrs))
    graph = graph_of(made, [info(name, shape) for name, shape in inputs.items()], stored=STORED)
    graph.output[0].CopyFrom(info("y", output))
    return model_of(graph)


@pytest.mark.parametrize(
    ("proto", "expected"),
    [
        (model("Relu x", "MatMul t0 w3", x=[None, None]), ["float32[x_0, 3]"]),
        (model("Relu x", "Conv t0 kernel", x=None), ["float32[x_0, 3, x_2, x_3]"]),
        (model("Concat a row", "Concat b t0", b=None, a=None), ["float32[b_0, 3]", "float32[a_0, 3]"]),
        (model("MatMul x w3", x=None, output=[7, 5]), ["float32[7, 3]"]),
        (model("Gemm x w3", x=None, output=[7, 5, 1]), ["float32[x_0, 3]"]),
        (model("Relu x", x=["n"], output=[7]), ["float32[n]"]),
        (model("MatMul x w3", x=None), ["float32[...]"]),
        (model("Add x row", x=None, output=[1, 3]), ["float32[...]"]),
    ],
)
def test_inputs_show_what_their_uses_imply(proto, expected):
    assert list(map(repr, plait.load(proto).inputs.values())) == expected


def test_an_implied_shape_forbids_nothing_that_the_nodes_allow(path):
    run = PATHS[path](plait.load(model("MatMul x w3", x=None, output=[7, 5])))
    for x in (noise(7, 3), noise(2, 3), noise(2, 4, 3)):
        assert_close([run({"x": x})["y"]], [x @ STORED["w3"]])


@pytest.mark.parametrize(
    "proto",
    [
        model("MatMul x w3", "MatMul x w4", "Add t0 t1", x=[None, None]),
        model("MatMul x w3", "MatMul x w4", "Add t0 t1", x=None),
        model("Conv x kernel", "Gemm x w3", "Add t0 t1", x=None),
        model("MatMul a w3", "MatMul b w4", "Concat a b", "Concat t0 t1", a=[2, None], b=[2, None]),
    ],
)
def test_a_conflict_names_both_places(proto):
    with pytest.raises(plait.ShapeError) as caught:
        plait.load(proto)
    assert 'node "n0"' in str(caught.value) and 'node "n1"' in str(caught.value)


def test_a_given_type_replaces_the_declared_one(path):
    types = {"x": plait.spec("float64", "batch", "width")}
    loaded = plait.load(model("Relu x", x=[1, 2]), types=types, sizes={"width": 3})
    assert repr(loaded.inputs["x"]) == repr(loaded.outputs["y"]) == "float64[batch, 3]"
    x = noise(4, 3, dtype=np.float64)
    assert_close([PATHS[path](loaded)({"x": x})["y"]], [np.maximum(x, 0)])


def test_an_inner_tensor_can_be_given_a_type():
    part = plait.load(model("Mystery x", "Relu t0", x=[2]), inputs=["t0"], types={"t0": plait.spec("float32", "n")})
    assert repr(part.outputs["y"]) == "float32[n]"
    assert part.interpret({"t0": floats(-1, 2, 3)})["y"].tolist() == [0, 2, 3]


def test_the_cache_tells_types_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "SECONDS_WORTH_KEEPING", -1)
    (file := tmp_path / "model.onnx").write_bytes(model("Relu x", x=[2]).SerializeToString())
    for spec in (plait.spec("float32", 3), plait.spec("float32", 4), plait.spec("float64", 4)):
        assert repr(plait.load(file, types={"x": spec}).inputs["x"]) == f"{spec.dtype}[{spec.shape[0]}]"


@pytest.mark.parametrize(
    ("types", "message"),
    [({"z": plait.spec("float32")}, 'no input "z"'), ({"x": "float32"}, r"plait\.spec"), (["x"], "a dict")],
)
def test_bad_types_are_refused(types, message):
    with pytest.raises(plait.Error, match=message):
        plait.load(model("Relu x", x=[2]), types=types)
