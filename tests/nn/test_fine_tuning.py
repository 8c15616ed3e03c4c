"""Which tensors of a file are parameters, freezing and adapting them, and saving the result."""

import pickle
from collections import Counter

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper
from onnx_helpers import assert_close, floats, from_text, graph_of, info, model_of, noise, run_onnxruntime

import plait
from plait import nn

node = helper.make_node
X = noise(2, 5, 4)
ANGLES = np.arange(4)[:, None] / 100 ** (np.arange(4) / 4)


def encoder(opset=11):
    """Two layers with anonymous matrices: one in a Constant node, and one that a Gemm transposes."""
    nodes = [
        node("Constant", [], ["m1"], name="/one/Constant", value=numpy_helper.from_array(noise(4, 6))),
        node("MatMul", ["x", "m1"], ["p"], name="/layer.0/query/MatMul"),
        node("Add", ["p", "query.bias"], ["q"], name="/layer.0/query/Add"),
        node("Tanh", ["q"], ["hidden"], name="/layer.0/Tanh"),
        node("Flatten", ["hidden"], ["rows"], name="/layer.1/Flatten", axis=2),
        node("Gemm", ["rows", "m2", "out.bias"], ["y"], name="/layer.1/out/Gemm", transB=1),
    ]
    stored = {"query.bias": noise(6), "m2": noise(3, 6), "out.bias": noise(3)}
    model = model_of(graph_of(nodes, [info("x", ["n", "t", 4])], (), stored), opset)
    model.graph.output.append(info("y", ["rows", 3]))
    return model


class Classifier(nn.Module):
    def __init__(self, opset=11, pool=lambda hidden: hidden[:, 0]):
        self.encoder, self.pool, self.head = plait.load(encoder(opset), outputs=["hidden"]), pool, nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.pool(self.encoder(x)))


def energy(net):
    return plait.sum(net(X) ** 2)


def train(net, steps=2):
    for _ in range(steps):
        for name, gradient in plait.grad(energy)(net).items():
            net.parameters()[name].value -= 0.01 * gradient


def saved(model, tmp_path):
    model.save(tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    return onnx.load(tmp_path / "out.onnx")


def traced(function):
    return plait.trace(function, x=plait.spec("float32", "n", "t", 4))


def outline(proto):
    return {(n.name, n.op_type, *n.input, *n.output) for n in proto.graph.node}


@pytest.mark.parametrize(
    ("body", "stored", "expected"),
    [
        ("y = BatchNormalization(x, a, c, d, e)", dict.fromkeys("acde", np.ones(4)), "ac"),
        ("s = Add(e, f) r = Sqrt(s) k = Sub(x, d) l = Div(k, r) y = Mul(l, a)",
         {"a": np.ones(4), "d": noise(4), "e": np.ones(4), "f": [1e-5]}, "a"),
        ("s = Mul(x, a) y = Add(s, c)", {"a": [0.125], "c": [1e-5]}, ""),
        ("t = Transpose(a) s = MatMul(x, t) y = Add(s, c)", {"a": noise(1, 4), "c": [0.5]}, "ac"),
        ("y = Mul(x, weight)", {"weight": [0.5]}, ["weight"]),
        ("y = PRelu(x, a)", {"a": [0.25]}, "a"),
        ("s = Add(x, a) y = Add(s, c)", {"a": np.triu(np.full((4, 4), -np.inf), 1), "c": np.zeros(4)}, "c"),
        ("s = Mul(x, a) y = MatMul(s, c)", {"a": np.tri(4), "c": np.eye(4)}, "c"),
        ("s = Add(x, a) y = Add(s, c)", {"a": np.sin(ANGLES), "c": noise(4, 4)}, "c"),
        ("t = Mul(x, a) s = Sin(t) k = Cos(t) y = Add(s, k)", {"a": noise(4)}, ""),
        ("y = Gemm<transB = 1>(x, a)", {"a": np.fft.fft(np.eye(4)).real * floats(1, 2, 2, 1)}, ""),
        ("y = Resize(x, , a)", {"a": [1, 2]}, ""),
        ("q, s, z = DynamicQuantizeLinear(x) y = Mul(s, a)", {"a": noise(4)}, ""),
        ("""f = Constant<value = bool {1}>() y = If(f) <then_branch = t () => (r) {r = MatMul(x, a)},
            else_branch = e () => (s) {s = Pow(x, c)}>""", {"a": noise(4, 4), "c": noise(4)}, "a"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("in_nodes", [False, True])
def test_only_learnt_tensors_are_parameters(body, stored, expected, in_nodes):
    proto = from_text(f"g (float[4, 4] x) => (y) {{{body}}}")
    for name, array in stored.items():
        tensor = numpy_helper.from_array(np.float32(array), name)
        if in_nodes:
            proto.graph.node.insert(0, node("Constant", [], [name], value=tensor))
        else:
            proto.graph.initializer.append(tensor)
    assert plait.load(proto).parameters().keys() == set(expected)


def test_patterns_match_the_nodes_that_use_a_weight():
    net = Classifier()
    assert net.freeze("*layer.[0-3]/*").trainable_parameters().keys() == {"head.weight", "head.bias"}
    assert net.unfreeze("/layer.0/query/MatMul").encoder.trainable_parameters().keys() == {"m1"}
    assert plait.load(encoder()).astype("float64").freeze("*Gemm").trainable_parameters().keys() == {"m1", "query.bias"}
    with pytest.raises(plait.ArgumentError, match="'\\*key\\*' matches no parameter"):
        net.freeze("head", "*key*")
    assert len(net.trainable_parameters()) == 3


def test_a_trained_model_is_saved_with_its_own_nodes(tmp_path):
    original = encoder()
    original.graph.value_info.append(info("hidden", ["n", "t", 6]))
    train(model := plait.load(original))
    copy = saved(model, tmp_path)
    assert copy.graph.value_info == original.graph.value_info
    assert outline(copy) == outline(encoder()) and [(o.domain, o.version) for o in copy.opset_import] == [("", 11)]
    assert not np.allclose(model.parameters()["m1"], noise(4, 6))
    assert_close(run_onnxruntime(copy, {"x": X}), [np.asarray(model(X))])


@pytest.mark.parametrize("opset", [9, 11, 13, 17, 21])
@pytest.mark.parametrize(
    "pool",
    [
        lambda h: h[:, 0],
        lambda h: nn.layer_norm(nn.gelu(plait.mean(h, axis=1)), 6),
        lambda h: plait.sum(h * nn.softmax(h, 1), axis=1) / h.shape[1],
        lambda h: plait.max(nn.avg_pool1d(plait.pad(h.mT, ((0, 0), (0, 0), (1, 1))), 2), axis=2),
    ],
)
def test_a_new_head_is_appended_in_the_files_opset(tmp_path, opset, pool, recwarn):
    net = Classifier(opset, pool)
    model = traced(net)
    train(net, 1)
    copy = saved(model, tmp_path)
    assert not recwarn.list and [o.version for o in copy.opset_import] == [opset]
    assert {row for row in outline(encoder()) if "/layer.1/" not in row[0]} <= outline(copy)
    assert Counter(n.op_type for n in copy.graph.node)["MatMul"] == 2
    for x in (X, noise(1, 3, 4)):
        assert_close(run_onnxruntime(copy, {"x": x}), [np.asarray(net(x))])


def test_a_model_called_twice_is_stored_once(tmp_path):
    model = plait.load(encoder())
    function = traced(lambda x: (model(x), model(x * 2)[::2], x))
    copy = saved(pickle.loads(pickle.dumps(function)), tmp_path)
    assert Counter(n.op_type for n in copy.graph.node)["Gemm"] == 2
    assert plait.load(copy).parameters().keys() == model.parameters().keys()
    assert_close(run_onnxruntime(copy, {"x": X}), list(function.interpret({"x": X}).values()))


def test_sizes_from_data_and_outputs_that_are_no_results(tmp_path):
    text = "g (float[n] x) => (y, x, w) <float[2] w = {1, 2}> {y = NonZero(x)}"
    model = plait.load(from_text(text, 13))

    def function(x):
        places, same, w = model(x)
        return plait.reshape(places, (-1, 1)), same, w

    copy, feeds = saved(plait.trace(function, x=plait.spec("float32", "n")), tmp_path), {"x": floats(0, 3, 4)}
    assert [n.op_type for n in copy.graph.node].count("NonZero") == 1
    assert_close(run_onnxruntime(copy, feeds), [np.int64([[1], [2]]), feeds["x"], floats(1, 2)])


def test_a_head_that_the_opset_cannot_express_is_saved_with_a_warning(tmp_path):
    net = Classifier(9, lambda hidden: plait.cumulative_sum(hidden, axis=1))
    with pytest.warns(UserWarning, match="opset 9, which lacks the CumSum"):
        copy = saved(traced(net), tmp_path)
    assert_close(run_onnxruntime(copy, {"x": X}), [np.asarray(net(X))])


def test_strings_and_sequences_are_saved(tmp_path):
    text = """g (seq(float[2]) s) => (seq(float[2]) y, string[1] t) <string[1] k = {"é"}>
        {y = Identity(s) t = Identity(k)}"""
    y, t = run_onnxruntime(saved(plait.load(from_text(text)), tmp_path), {"s": [floats(1, 2)]})
    assert (y[0].tolist(), t.tolist()) == ([1, 2], ["é"])


@pytest.mark.parametrize(
    ("make", "patterns", "shapes"),
    [
        (
            lambda: plait.load(encoder()),
            ["*query*", "*Gemm"],
            {"m1.lora.A": (2, 4), "m1.lora.B": (6, 2), "m2.lora.A": (2, 6), "m2.lora.B": (3, 2)},
        ),
        (
            Classifier,
            ["*"],
            {"encoder.m1.lora.A": (2, 4), "encoder.m1.lora.B": (6, 2), "head.lora.A": (2, 6), "head.lora.B": (2, 2)},
        ),
    ],
)
def test_lora_trains_only_its_factors_and_merges(tmp_path, make, patterns, shapes):
    net = make().freeze()
    before, first = {name: np.array(x) for name, x in net.parameters().items()}, np.asarray(net(X))
    nodes = outline(saved(plait.load(encoder()) if isinstance(net, plait.Model) else traced(net), tmp_path))
    for pattern in patterns:
        nn.lora(net, pattern, rank=2, alpha=1)
    assert {name: x.shape for name, x in net.trainable_parameters().items()} == shapes
    assert_array_equal(net(X), first)
    train(net)
    adapted, model = np.asarray(net(X)), net if isinstance(net, plait.Model) else traced(net)
    assert abs(adapted - first).max() > 1e-3
    assert all(np.array_equal(net.parameters()[name], old) for name, old in before.items())
    assert_close(list(pickle.loads(pickle.dumps(model)).run({"x": X}).values()), [adapted])
    assert_close(run_onnxruntime(saved(model, tmp_path), {"x": X}), [adapted])
    nn.merge_lora(net)
    assert net.parameters().keys() == before.keys()
    assert_close([np.asarray(net(X)), *model.run({"x": X}).values()], [adapted, adapted])
    assert outline(saved(net if isinstance(net, plait.Model) else traced(net), tmp_path)) == nodes


@pytest.mark.parametrize("make", [lambda: plait.load(encoder()), lambda: nn.Linear(4, 2)])
def test_compiled_code_follows_the_adapters_of_a_captured_module(make):
    net = make().freeze()
    predict = plait.jit(lambda x: net(x), threads=1)
    for change in (lambda: None, lambda: train(nn.lora(net, "*")), lambda: nn.merge_lora(net)):
        change()
        assert_allclose(predict(X), net(X), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "make", [lambda dtype: plait.load(encoder()).astype(dtype), lambda dtype: nn.Linear(4, 2, dtype=dtype)]
)
def test_adapters_of_narrow_weights_keep_small_steps(make, dtype):
    net, x = nn.lora(make(dtype).freeze(), "*"), plait.asarray(X, dtype=dtype)
    before = {name: np.array(factor) for name, factor in net.trainable_parameters().items()}
    gradients = plait.grad(lambda net: plait.sum(net(x)))(net)
    plait.optim.SGD(1e-6).update(net, {name: plait.ones_like(gradient) for name, gradient in gradients.items()})
    for name, factor in net.trainable_parameters().items():
        assert_allclose(before[name] - np.asarray(factor), 1e-6, rtol=0.1)
    assert net(x).dtype == x.dtype == nn.merge_lora(net)(x).dtype


def test_a_matrix_that_is_tied_to_an_embedding_is_not_merged():
    net = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    net[1].weight = net[0].weight
    with pytest.raises(plait.ArgumentError, match="'0' shares an adapted matrix"):
        nn.merge_lora(nn.lora(net, "1"))


def test_lora_has_the_gradient_of_the_sum_but_never_forms_it():
    model, plain = nn.lora(plait.load(encoder()).freeze(), "m1", rank=2, alpha=6), plait.load(encoder())
    a, b = model.parameters()["m1.lora.A"], model.parameters()["m1.lora.B"]
    b.value = noise(6, 2)
    plain.parameters()["m1"].value += 3 * (b @ a).T
    whole = np.asarray(plait.grad(energy)(plain)["m1"]).T
    assert_allclose(plait.grad(energy)(model)["m1.lora.A"], 3 * np.asarray(b).T @ whole, rtol=1e-4, atol=1e-4)
    graph = plait.trace(lambda: plait.grad(energy)(model))._variants.general.graph
    assert not [n for n in graph.nodes if n.op.name == "matmul" and n.types[0].shape in ((4, 6), (6, 4))]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: nn.lora(net, "head", "*key*"), "matches no parameter"),
        (lambda net: nn.lora(net, "head", "*.bias"), "matches no matrix"),
        (lambda net: nn.lora(net, "head", rank=0), "a rank of at least 1"),
        (nn.merge_lora, "no adapter"),
    ],
)
def test_a_refused_lora_changes_nothing(call, message):
    net = Classifier()
    with pytest.raises(plait.ArgumentError, match=message):
        call(net)
    assert len(net.trainable_parameters()) == len(net.parameters()) == 4
