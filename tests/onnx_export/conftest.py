import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_helpers import graph_of, info, model_of, noise


@pytest.fixture
def proto():
    """y = tanh(x @ w + b) * scale, and its row sums, with names and metadata."""
    nodes = [
        helper.make_node("MatMul", ["x", "layer.w"], ["product"], name="/layer/MatMul"),
        helper.make_node("Add", ["product", "layer.b"], ["biased"], name="/layer/Add"),
        helper.make_node("Tanh", ["biased"], ["hidden"], name="squash é"),
        helper.make_node("Mul", ["hidden", "scale"], ["y"], name="scaling"),
        helper.make_node("ReduceSum", ["y", "last"], ["sums"], name="summing", keepdims=0),
    ]
    stored = {"layer.w": noise(3, 400), "layer.b": noise(400), "last": np.array([-1])}
    model = model_of(graph_of(nodes, [info("x", ["batch", None, 3]), info("scale", [])], (), stored))
    model.graph.output.extend([info("y", ["batch", "steps", 400]), info("sums", ["batch", "steps"])])
    model.MergeFrom(onnx.ModelProto(producer_name="tests", domain="org.example", model_version=7, doc_string="Doc"))
    helper.set_model_props(model, {"character": "a\nb\n字"})
    return model


@pytest.fixture
def feeds():
    return {"x": noise(2, 5, 3), "scale": np.array(2, np.float32)}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.onnx"
