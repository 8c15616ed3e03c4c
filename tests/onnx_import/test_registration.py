from collections.abc import Sequence

import onnx
import pytest
from onnx import helper
from onnx_helpers import PATHS, Free, assert_close, floats, noise, one_node, run, run_onnxruntime

import plait
from plait.cache import store
from plait.formats.source.converters import REGISTERED


@pytest.fixture(autouse=True)
def forgetting():
    yield
    REGISTERED.clear()


def own_node(*operands, version=1, **options):
    proto, feeds = one_node("Mine", *operands, **options)
    proto.graph.node[0].domain = "my.domain"
    proto.opset_import.append(helper.make_opsetid("my.domain", version))
    return proto, feeds


def test_an_operator_runs_with_attributes_optional_inputs_and_several_outputs(path):
    @plait.register_operator("my.domain", "Mine")
    def mine(x, left_out=None, *more, factor: float, axes: Sequence[int] = (0,), table=None):
        assert left_out is None
        return x * factor + sum(more), plait.sum(x, axis=axes) + table

    x, table = noise(2, 3), helper.make_tensor("", 1, [2], [1, 2])
    model = own_node(Free(x), None, floats(1), floats(2), outputs=2, factor=2.0, axes=[1], table=table)
    assert_close(run(path, *model), [2 * x + 3, x.sum(1) + floats(1, 2)])


def test_a_saved_model_keeps_the_node_and_a_saved_gradient_is_standard(tmp_path):
    plait.register_operator("my.domain", "Mine")(lambda x: x * x)
    proto, feeds = own_node(floats(1, 3))
    (model := plait.load(proto)).save(tmp_path / "saved.onnx")
    assert [node.op_type for node in onnx.load(tmp_path / "saved.onnx").graph.node] == ["Mine"]
    plait.trace(plait.grad(lambda x: plait.sum(model(x))), **model.inputs).save(tmp_path / "gradient.onnx")
    assert run_onnxruntime(onnx.load(tmp_path / "gradient.onnx"), feeds)[0].tolist() == [2, 6]


def test_each_version_has_its_own_meaning():
    plait.register_operator("my.domain", "Mine", since=2)(lambda x: x + 2)
    plait.register_operator("my.domain", "Mine", since=4)(lambda x: x + 4)
    assert [run("interpret", *own_node(floats(0), version=n))[0].item() for n in (2, 3, 4, 5)] == [2, 2, 4, 4]
    with pytest.raises(plait.UnsupportedError, match=r"plait\.register_operator"):
        plait.load(own_node(floats(0))[0])


def test_the_cache_never_serves_another_meaning(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "SECONDS_WORTH_KEEPING", -1)
    proto, feeds = one_node("Relu", floats(-1))
    (file := tmp_path / "model.onnx").write_bytes(proto.SerializeToString())

    def result():
        return PATHS["run"](plait.load(file))(feeds)["y0"].item()

    assert result() == 0
    for step in (2, 3):
        plait.register_operator("ai.onnx", "Relu")(lambda x, *, step=step: x + step)
        assert result() == step - 1
    REGISTERED.clear()
    assert result() == 0


@pytest.mark.parametrize(
    ("operands", "attrs", "message"),
    [
        (1, {}, 'the attribute "factor"'),
        (1, {"factor": "two"}, "of the kind float"),
        (1, {"factor": 2.0, "other": 1}, '"other"'),
        (2, {"factor": 2.0}, "at most 1 inputs"),
        (1, {"factor": 0.0}, "to return a Tensor"),
    ],
)
def test_a_node_that_does_not_fit_the_function_is_named(operands, attrs, message):
    @plait.register_operator("my.domain", "Mine")
    def mine(x, *, factor: float):
        return x if factor else None

    with pytest.raises(plait.Error, match=f'"the node".*{message}|"the node".*\n.*{message}'):
        plait.load(own_node(*[floats(1)] * operands, **attrs)[0])


@pytest.mark.parametrize("function", [lambda x, alpha=1.0: x, lambda x, **attrs: x])
def test_attributes_must_be_named_keywords(function):
    with pytest.raises(plait.ArgumentError, match="must name each attribute"):
        plait.register_operator("my.domain", "Mine")(function)
