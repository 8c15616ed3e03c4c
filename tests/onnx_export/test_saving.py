"""What a saved file holds, and how it is written."""

import errno
import os

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_helpers import Free, Stored, assert_close, from_text, noise, one_node, run_onnxruntime

import plait
from plait.cli import main
from plait.formats.onnx.export import saving


def saved(model, file):
    model.save(file)
    onnx.checker.check_model(file, full_check=True)
    return onnx.load(file)


def test_names_metadata_and_free_sizes_are_kept(proto, feeds, file):
    copy = saved(plait.load(proto), file)
    assert [x.name for x in (*copy.graph.input, *copy.graph.output)] == ["x", "scale", "y", "sums"]
    assert {(n.name, n.op_type) for n in proto.graph.node} <= {(n.name, n.op_type) for n in copy.graph.node}
    assert plait.load(file).parameters().keys() == {"layer.w", "layer.b"}
    assert (copy.domain, copy.model_version, copy.doc_string, copy.graph.name) == ("org.example", 7, "Doc", "graph")
    assert copy.metadata_props == proto.metadata_props
    assert copy.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    for x in (noise(1, 1, 3), noise(4, 7, 3), noise(0, 2, 3)):
        assert_close(
            run_onnxruntime(copy, feeds | {"x": x}), list(plait.load(proto).interpret(feeds | {"x": x}).values())
        )


def test_weights_are_saved_as_they_are_now(proto, file):
    model = plait.load(proto)
    model.parameters()["layer.b"].value = np.ones(400, np.float32)
    model.astype("float64").save(file)
    np.testing.assert_array_equal(plait.load(file).parameters()["layer.b"], np.ones(400), strict=True)
    assert onnx.load(file).metadata_props == proto.metadata_props


def test_sizes_are_computed_once_and_no_path_is_written(file):
    def halves(x):
        return [plait.reshape(f(x[: x.shape[0] // 2 * 2]), (-1, 2)) for f in (plait.sin, plait.cos)]

    copy = saved(plait.trace(halves, x=plait.spec("float32", "n")), file)
    kinds = [node.op_type for node in copy.graph.node]
    assert (kinds.count("Shape"), kinds.count("Div"), kinds.count("Slice")) == (1, 1, 1)
    assert os.path.basename(__file__).encode() not in file.read_bytes()


@pytest.mark.parametrize(
    ("op_type", "operands", "attrs"),
    [
        *((name, [], {}) for name in ("Relu", "Sigmoid", "Softplus", "Gelu", "Softmax", "LogSoftmax")),
        ("LayerNormalization", [Stored(noise(9))], {}),
        ("ReduceMean", [], {}),
        ("ReduceLogSumExp", [], {}),
        ("Gather", [np.array([[1, -1]])], {"axis": 2}),
        ("MaxPool", [], {"kernel_shape": [3], "strides": [2], "ceil_mode": 1}),
        ("AveragePool", [], {"kernel_shape": [3], "pads": [1, 1]}),
        ("Conv", [Stored(noise(4, 3, 3))], {"auto_pad": "SAME_UPPER", "strides": [2]}),
        ("ConvTranspose", [Stored(noise(3, 4, 3))], {"strides": [2], "output_padding": [1]}),
    ],
)
def test_standard_operators_stay_whole(file, op_type, operands, attrs):
    proto, feeds = one_node(op_type, Free(noise(2, 3, 9), 0, 2), *operands, **attrs)
    copy = saved(plait.load(proto).astype("float32"), file)
    assert op_type in [node.op_type for node in copy.graph.node]
    assert_close(run_onnxruntime(copy, feeds), run_onnxruntime(proto, feeds))


def test_outputs_that_are_inputs_weights_or_each_other(file):
    text = "g (float[n] x) => (x, w, a, b, c) <float[2] w = {1, 2}> {a = Neg(x) b = Identity(a) c = Identity(x)}"
    model, feeds = plait.load(from_text(text)), {"x": noise(3)}
    copy = saved(model, file)
    assert [x.name for x in copy.graph.output] == list("xwabc")
    assert_close(run_onnxruntime(copy, feeds), list(model.interpret(feeds).values()))


def test_an_output_cannot_take_the_name_of_an_input(file):
    with pytest.raises(plait.ArgumentError, match='"x"'):
        plait.trace(plait.sin, x=noise(2), outputs=["x"]).save(file)


def test_a_model_without_one_graph_keeps_its_own_operators(file):
    text = """g (float[a, 2] x, int64[1] axes, bool flag) => (float[n] y) {
        sums = ReduceSum<keepdims = 0>(x, axes)
        y = If(flag) <
            then_branch = t () => (float[n] r) <float[1] w = {1}> {r = Mul(sums, w)},
            else_branch = e () => (float[n] s) {s = LeakyRelu<alpha = 0.5>(sums)}> }"""
    model = plait.load(from_text(text))
    model.parameters()["w"].value = np.array([3], np.float32)
    copy = saved(model, file)
    for axis, flag in ((0, True), (1, False)):
        feeds = {"x": noise(3, 2), "axes": np.array([axis]), "flag": np.array(flag)}
        assert_close(run_onnxruntime(copy, feeds), list(model.interpret(feeds).values()))
    with pytest.raises(plait.UnsupportedError, match=r"plait\.trace"):
        model.astype("float64").save(file)


def test_large_weights_go_beside_the_model(proto, feeds, file, monkeypatch):
    monkeypatch.setattr(saving, "MOST_INLINE_BYTES", 4000)
    plait.load(proto).save(file)
    first = plait.load(file)
    changed = plait.load(file)
    changed.parameters()["layer.b"].value = np.zeros(400, np.float32)
    changed.save(file)  # Over the file that both have mapped.
    assert sorted(os.listdir(file.parent)) == ["model.onnx", "model.onnx.data"]
    assert file.stat().st_size < 4000
    onnx.checker.check_model(file)
    assert_close(list(first.interpret(feeds).values()), run_onnxruntime(proto, feeds), 1e-4)
    got = onnxruntime.InferenceSession(file).run(None, feeds)
    assert_close(got, list(changed.interpret(feeds).values()), 1e-4)


def test_nothing_is_written_where_the_model_or_a_link_points(proto, file, monkeypatch):
    monkeypatch.setattr(saving, "MOST_INLINE_BYTES", 0)
    onnx.save(proto, file, save_as_external_data=True, location="weights.bin")
    weights, out = file.with_name("weights.bin"), file.with_name("out.onnx")
    before = weights.read_bytes()
    file.with_name("out.onnx.data").symlink_to(weights)
    model = plait.load(file)
    model.parameters()["layer.b"].value = np.zeros(400, np.float32)
    model.save(out)
    assert weights.read_bytes() == before
    assert not np.asarray(plait.load(out).parameters()["layer.b"]).any()


def test_a_failed_save_leaves_the_old_files(proto, file, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    file.write_bytes(b"old")
    monkeypatch.setattr(saving, "MOST_INLINE_BYTES", 0)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(plait.Error, match="No space left"):
        plait.load(proto).save(file)
    assert (os.listdir(file.parent), file.read_bytes()) == (["model.onnx"], b"old")


def test_bad_destinations_are_named(proto, tmp_path):
    model = plait.load(proto)
    with pytest.raises(FileNotFoundError, match="no folder"):
        model.save(tmp_path / "absent" / "model.onnx")
    with pytest.raises(plait.ArgumentError, match="not a plain file"):
        model.save(tmp_path)
    with pytest.raises(plait.DTypeError, match="to a path"):
        model.save(3)


def test_grad_command(proto, feeds, file):
    onnx.save(proto, file)
    out = file.with_name("gradient.onnx")
    assert main(["grad", str(file), "--of", "y", "--wrt", "layer.b", "--wrt", "x", "-o", str(out)]) == 0
    gradient = plait.load(out)
    assert (list(gradient.inputs), list(gradient.outputs)) == (["x", "scale"], ["grad_layer.b", "grad_x"])
    assert gradient.parameters().keys() == {"layer.w", "layer.b"}
    slope = 2 * (1 - np.tanh(feeds["x"] @ noise(3, 400) + noise(400)) ** 2)
    assert_close(run_onnxruntime(onnx.load(out), feeds), [slope.sum((0, 1)), slope @ noise(3, 400).T], 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--wrt", "x"], 'choose one of "y", "sums"'),
        (["--of", "sum", "--wrt", "x"], 'Is it "sums"'),
        (["--of", "y", "--wrt", "scales"], 'Is it "scale"'),
        (["--of", "last", "--wrt", "x"], "holds int64"),
    ],
)
def test_grad_command_names_its_errors(proto, file, capsys, options, message):
    onnx.save(proto, file)
    assert main(["grad", str(file), *options, "-o", str(file.with_name("gradient.onnx"))]) == 1
    assert message in capsys.readouterr().err
    assert os.listdir(file.parent) == ["model.onnx"]


def test_an_empty_list_keeps_its_kind_without_a_schema(file):
    proto, feeds = one_node("FusedConv", noise(1, 1, 2), noise(1, 1, 2), domain="com.microsoft")
    proto.opset_import.add(domain="com.microsoft", version=1)
    proto.graph.node[0].attribute.add(name="activation_params", type=onnx.AttributeProto.FLOATS)
    plait.load(proto).save(file)
    assert_close(list(plait.load(file).interpret(feeds).values()), run_onnxruntime(proto, feeds))
