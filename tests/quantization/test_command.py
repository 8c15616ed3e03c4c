"""`plait quantize`."""

import json

import numpy as np
import pytest
from onnx import helper
from onnx_helpers import graph_of, info, model_of, noise

import plait
from plait.cli import main

X = noise(12, 1, 40)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"], "dense\x1b[2J"),
        helper.make_node("Mul", ["h", "gain"], ["y"]),
    ]
    graph = graph_of(nodes, [info("x", [1, 40]), info("gain", [])], stored={"w": noise(40, 64)})
    (tmp_path / "model.onnx").write_bytes(model_of(graph).SerializeToString())


def command(samples, *more, output="small.onnx"):
    np.savez("data.npz", **samples)
    return main(["quantize", "model.onnx", "--samples", "data.npz", "-o", output, "--threads", "1", *more])


def test_it_prints_the_report_and_saves_the_model(capsys):
    assert command({"x": X[:, 0], "gain": np.float32(2)}) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split()[:3] == [r'"dense\x1b[2J"', "matmul", "static"] and "on 6 held-out samples" in lines[3]
    found, expected = plait.load("small.onnx").interpret({"x": X[0], "gain": 1})["y"], X[0] @ noise(40, 64)
    assert 0 < np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


def test_a_trainable_copy_still_knows_its_weights_by_their_nodes():
    tunable, _ = plait.quantize(plait.load("model.onnx"), {"x": X, "gain": 1}, method="int8", trainable=True, threads=1)
    assert list(tunable.trainable_parameters()) == ["w"] and not tunable.freeze("dense*").trainable_parameters()


def test_json(capsys):
    assert command({"x": X, "gain": np.arange(12.0)}, "--json", "--method", "int4", "--max-error", "inf") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["file"], report["max_error"], report["layers"][0]["choice"]) == ("small.onnx", None, "int4")


def test_decisions(capsys):
    samples = {"x": X, "gain": 1.0}
    assert command(samples, "--json", "--max-changed", "0.5", "--classes", "y=-1") == 0
    report = json.loads(capsys.readouterr().out)
    (decisions,) = report["decisions"]
    assert (report["changed"], report["max_changed"]) == (decisions["changes"] / 6, 0.5)
    assert (decisions["output"], decisions["axis"], decisions["count"]) == ("y", 1, 6) and decisions["bound"] > 0.3
    assert command(samples, "--classes", "y=none") == 0 and "not counted" in capsys.readouterr().out
    assert command(samples, "--classes", "y") == 1 and "OUTPUT=AXIS" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("samples", "output", "message"),
    [
        ({}, "small.onnx", 'input "x" is missing'),
        ({"x": X[:0], "gain": 1.0}, "small.onnx", "at least 2 samples"),
        ({"x": X, "gain": np.ones(5)}, "small.onnx", 'got 12 of "x", 5 of "gain"'),
        ({"x": X[..., 1:], "gain": 1.0}, "small.onnx", 'sample 0 has "x" float32[1, 39]'),
        ({"x": X, "gain": np.nan}, "small.onnx", 'sample 0 has NaN in input "gain"'),
        ({"x": X, "gain": 1.0}, "model.onnx", "would destroy"),
        ({"x": X, "gain": 1.0}, "data.npz", "would destroy"),
    ],
)
def test_nothing_is_written_after_a_mistake(samples, output, message, capsys, tmp_path):
    before = (tmp_path / "model.onnx").read_bytes()
    assert command(samples, output=output) == 1
    assert message in capsys.readouterr().err
    assert (tmp_path / "model.onnx").read_bytes() == before and not (tmp_path / "small.onnx").exists()
