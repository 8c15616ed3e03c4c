import runpy
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from onnx_helpers import graph_of, info, model_of, noise

import plait

pytest.importorskip("tokenizers")
EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sentiment.py"))


def test_fine_tuning_finds_what_the_frozen_embeddings_have_lost(tmp_path):
    """The label is in the tokens, but the top layer starts as zeros, so that no head alone can see it."""
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["words"], name="/embeddings/Gather"),
        helper.make_node("MatMul", ["words", "low"], ["mixed"], name="/encoder/layer.0/MatMul"),
        helper.make_node("MatMul", ["mixed", "high"], ["y"], name="/encoder/layer.5/MatMul"),
    ]
    inputs = [info(name, ["n", "t"], np.int64) for name in ("ids", "mask", "types")]
    stored = {"table": noise(3, 8), "low": 30 * noise(8, 8), "high": np.zeros((8, 8), "f")}
    plait.random.seed(0)
    net = EXAMPLE["Classifier"](plait.load(model_of(graph_of(nodes, inputs, stored=stored), 11)))
    examples = [([1 + i % 2] * (2 + i // 2 % 3), i % 2) for i in range(128)]
    assert EXAMPLE["compare"](net, examples, examples[:12], str(tmp_path / "out.onnx"), 4, 1) == (0.5, 1)
    assert net.trainable_parameters().keys() == {"encoder.high", "head.weight", "head.bias"}
