"""The stand-in against onnxruntime itself. Most tests run on both, so that what they expect is known to be right."""

import inspect
import json
import pickle
import queue
import sys
import threading
from importlib import import_module

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_helpers import floats

import plait
import plait.onnxruntime
from plait.onnxruntime.environment import process
from plait.onnxruntime.refused import REASONS

ours = plait.onnxruntime
X = floats(1, 2, 3)


def model(text, ir_version=9):
    return onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": 18, "local": 1]> {text}')


def data(text):
    return model(text).SerializeToString()


SCALING = """g (float[n] x, float[2] w) => (float[n] y, float[2] z) <float[2] w = {1, 2}, float[1] k = {3}>
    {y = Mul(x, k) z = Neg(w)}"""


@pytest.fixture(params=[onnxruntime, ours], ids=["onnxruntime", "plait"])
def ort(request):
    return request.param


@pytest.fixture
def session(ort):
    return ort.InferenceSession(data(SCALING))


def lists(arrays):
    return [np.asarray(array).tolist() for array in arrays]


def public(item):
    return [name for name in dir(item) if name[0] != "_" and not inspect.ismodule(getattr(item, name, None))]


# Names


@pytest.mark.parametrize("module", ["", ".capi._pybind_state", ".capi.onnxruntime_pybind11_state"])
def test_every_name_is_there(module):
    theirs, own = import_module(f"onnxruntime{module}"), import_module(f"plait.onnxruntime{module}")
    assert {name for name in public(theirs) if not hasattr(own, name)} <= {"import_capi_exception"}


@pytest.mark.parametrize("name", [n for n in public(onnxruntime) if inspect.isclass(getattr(onnxruntime, n))])
def test_every_class_has_every_member_or_is_refused(name):
    theirs, own = getattr(onnxruntime, name), getattr(ours, name)
    if name in REASONS:
        with pytest.raises(plait.UnsupportedError, match=name):
            own()
    elif hasattr(theirs, "__members__"):
        assert {key: int(member) for key, member in theirs.__members__.items()} == dict(own.__members__)
    else:
        assert set(public(theirs)) <= {*dir(own), *inspect.get_annotations(own)}
        for method in (m for m in public(theirs) if inspect.isfunction(getattr(theirs, m))):
            assert parameters(getattr(own, method)) == parameters(getattr(theirs, method)), method


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_defaults(name):
    theirs, own = getattr(onnxruntime, name)(), getattr(ours, name)()
    for member in public(theirs):
        if not callable(default := getattr(theirs, member)):
            assert getattr(own, member) == getattr(default, "value", default), member


def test_the_small_answers(ort, session):
    assert ort.get_version_string() == ort.__version__ == ort.capi.build_and_package_info.__version__
    assert ort.get_build_info().startswith("ORT Build Info") and ort.disable_telemetry_events() is None
    assert [info.name for info in session.get_input_memory_infos() + session.get_output_memory_infos()] == ["Cpu"] * 3
    assert [device.ep_name for device in session.get_input_epdevices()] == ["CPUExecutionProvider"]
    assert (session.get_tuning_results(), session.end_profiling(), session.get_profiling_start_time_ns()) == ([], "", 0)
    device = ort.OrtDevice.make("cuda", 1)
    assert (device.device_type(), device.device_id(), device.device_vendor_id()) == (1, 1, ort.OrtDeviceVendorId.NVIDIA)
    assert ort.OrtArenaCfg({"max_mem": 64}).max_mem == ort.OrtArenaCfg(64, 0, 8, 8).max_mem == 64


# Errors


def _run(text, **feeds):
    return lambda ort: ort.InferenceSession(data(text)).run(None, feeds)


def _terminated(ort):
    options = ort.RunOptions()
    options.terminate = True
    ort.InferenceSession(data(SCALING)).run(None, {"x": X}, options)


def _with(change):
    def call(ort):
        change(options := ort.SessionOptions())
        ort.InferenceSession(data(SCALING), options)

    return call


def _bound(**feeds):
    def call(ort):
        binding = (session := ort.InferenceSession(data(SCALING))).io_binding()
        for name, value in feeds.items():
            binding.bind_cpu_input(name, value)
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(floats(0, 0)))
        session.run_with_iobinding(binding)

    return call


_ADD = "g (float[a] x, float[b] y) => (float[a] z) {z = Add(x, y)}"
_GATHER = "g (float[a] x, int64[1] i) => (float[1] y) {y = Gather(x, i)}"
MISTAKES = {
    "no file": (plait.MissingFileError, lambda ort: ort.InferenceSession("absent.onnx")),
    "no model": (plait.FormatError, lambda ort: ort.InferenceSession(b"junk")),
    "empty": (plait.FormatError, lambda ort: ort.InferenceSession(b"")),
    "no source": (plait.DTypeError, lambda ort: ort.InferenceSession(3)),
    "custom operator": (plait.UnsupportedError, _run("g (float[2] x) => (float[2] y) {y = local.Odd(x)}")),
    "unknown operator": (plait.UnsupportedError, _run("g (float[2] x) => (float[2] y) {y = Odd(x)}")),
    "undefined": (plait.FormatError, _run("g (float[2] x) => (float[2] y) {y = Neg(q)}")),
    "sizes": (plait.ShapeError, _run("g (float[2] x, float[3] y) => (float[2] z) {z = Add(x, y)}")),
    "missing input": (plait.ArgumentError, _run(SCALING)),
    "unknown input": (plait.ArgumentError, _run(SCALING, x=X, k=X[:1])),
    "type": (plait.DTypeError, _run(SCALING, x=X.astype(int))),
    "rank": (plait.ShapeError, _run(SCALING, x=X[None])),
    "broadcast": (plait.ShapeError, _run(_ADD, x=X, y=X[:2])),
    "index": (plait.OutOfRangeError, _run(_GATHER, x=X, i=np.array([9]))),
    "terminated": (plait.errors.CancelledError, _terminated),
    "cancelled": (plait.errors.CancelledError, _with(lambda options: options.set_load_cancellation_flag(True))),
    "library": (plait.UnsupportedError, _with(lambda options: options.register_custom_ops_library("absent.so"))),
    "provider": (plait.UnsupportedError, _with(lambda options: options.add_provider("CUDAExecutionProvider", {}))),
    "entry": (plait.ArgumentError, lambda ort: ort.RunOptions().get_run_config_entry("absent")),
    "unbound": (plait.ArgumentError, _bound()),
    "bound to nothing": (plait.ArgumentError, _bound(q=X)),
    "too little room": (plait.ArgumentError, _bound(x=X)),
    "strings": (plait.ArgumentError, lambda ort: ort.OrtValue.ortvalue_from_numpy(np.array(["a"]))),
    "device": (plait.UnsupportedError, lambda ort: ort.OrtValue.ortvalue_from_numpy(X, "cuda")),
    "update": (plait.ArgumentError, lambda ort: ort.OrtValue.ortvalue_from_numpy(X.copy()).update_inplace(X[:2])),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_an_error_is_of_both_kinds(mistake):
    kind, call = MISTAKES[mistake]
    with pytest.raises(Exception) as theirs:
        call(onnxruntime)
    with pytest.raises(kind) as own:
        call(ours)
    capi = ours.capi.onnxruntime_pybind11_state
    for error in (own.value, pickle.loads(pickle.dumps(own.value))):
        assert isinstance(error, getattr(capi, theirs.typename, theirs.type)) and str(error) == str(own.value)
        assert isinstance(error, capi.InvalidProtobuf) == (mistake in ("no model", "empty"))


@pytest.mark.parametrize("key, value", [("ep.context_enable", "1"), ("session.gqa_value_layout", "BNHS")])
def test_an_entry_that_would_change_results_is_refused(key, value):
    with pytest.raises(plait.UnsupportedError, match=key):
        _with(lambda options: options.add_session_config_entry(key, value))(ours)


def test_a_seed_is_refused_only_where_it_would_matter(monkeypatch):
    monkeypatch.setattr(process, "is_seeded", False)
    ours.set_seed(1)
    ours.InferenceSession(data("g (float[2] x) => (float[2] y) {y = RandomNormalLike<seed = 1.0>(x)}"))
    with pytest.raises(plait.UnsupportedError, match="set_seed"):
        ours.InferenceSession(data("g (float[2] x) => (float[2] y) {y = RandomNormalLike(x)}"))


# Values and bindings


def test_a_value_shares_its_array(ort):
    value = ort.OrtValue.ortvalue_from_numpy(x := X.copy())
    assert (value.shape(), value.data_type(), value.element_type()) == ([3], "tensor(float)", 1)
    assert (value.device_name(), value.tensor_size_in_bytes(), value.data_ptr()) == ("cpu", 12, x.ctypes.data)
    assert value.is_tensor() and value.has_value() and not value.is_sparse_tensor() and not value.is_tensor_sequence()
    value.update_inplace(2 * X)
    views = [x, value, np.from_dlpack(value), *(ort.OrtValue.from_dlpack(source) for source in (x, x.__dlpack__()))]
    assert lists(views) == [[2, 4, 6]] * 5
    assert lists([ort.OrtValue.ortvalue_from_numpy(X[::-1])]) == [[3, 2, 1]]
    assert ort.OrtValue.ortvalue_from_numpy(np.array(1.0)).shape() == []


@pytest.mark.parametrize("type, name, nbytes", [(np.int16, "int16", 10), (16, "bfloat16", 10), (22, "int4", 3)])
def test_a_new_value(ort, type, name, nbytes):
    value = ort.OrtValue.ortvalue_from_shape_and_type([5], type)
    assert (value.shape(), value.data_type(), value.tensor_size_in_bytes()) == ([5], f"tensor({name})", nbytes)


def test_values_in_a_run(ort):
    session = ort.InferenceSession(
        data(
            "g (bfloat16[n] x) => (float[n] y, seq(float[n]) both) {y = Cast<to = 1>(x) both = SequenceConstruct(y, y)}"
        )
    )
    x = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(X.astype(ml_dtypes.bfloat16).view(np.uint16), 16)
    y, both = session.run_with_ort_values(None, {"x": x})
    assert lists([y, *session.run(["y"], {"x": x})]) == [[1, 2, 3]] * 2
    assert both.is_tensor_sequence() and both.data_type() == "seq(tensor(float))"


def test_a_binding_gives_outputs_in_its_own_order(session):
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("z")
    binding.bind_output("y", "cpu")
    assert [value.has_value() for value in binding.get_outputs()] == [False, False]
    session.run_with_iobinding(binding)
    assert lists(binding.get_outputs()) == lists(binding.copy_outputs_to_cpu()) == [[-1, -2], [3, 6, 9]]
    assert not np.shares_memory(binding.get_outputs()[0].numpy(), binding.copy_outputs_to_cpu()[0])
    binding.clear_binding_outputs()
    assert binding.get_outputs() == []


def test_a_binding_reads_and_writes_the_callers_memory_at_each_run(ort, session):
    binding, x, y, z = session.io_binding(), X.copy(), floats(0, 0, 0), floats(0, 0)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    binding.bind_ortvalue_output("z", ort.OrtValue.ortvalue_from_numpy(z))
    for _ in range(2):
        session.run_with_iobinding(binding)
        x[:] = y
    assert lists([y, z]) == [[9, 18, 27], [-1, -2]]


def test_vectors_and_copies():
    session, vector = ours.InferenceSession(data(SCALING)), ours.capi._pybind_state.OrtValueVector
    feeds, fetches = vector(), vector()
    feeds.push_back(X.__dlpack__())
    session.run_with_ortvaluevector(None, ["x"], feeds, ["y"], fetches, [ours.OrtDevice.make("cpu", 0)])
    ours.copy_tensors(fetches, [copy := session.create_ortvalue_from_shape_and_type([3], np.float32, "cpu")])
    assert lists([copy]) == [[3, 6, 9]]


@pytest.mark.parametrize("type, shape, address", [(np.float32, [3], 0), (np.float32, [-1], 8), (object, [3], 8)])
def test_what_cannot_be_memory_is_not_read(type, shape, address):
    with pytest.raises(plait.ArgumentError):
        ours.InferenceSession(data(SCALING)).io_binding().bind_input("x", "cpu", 0, type, shape, address)


# Other threads


def test_run_async(ort):
    options, answers = ort.SessionOptions(), queue.SimpleQueue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(data(SCALING), options)
    for x, want in ((X, [[3, 6, 9]]), (X[None], [])):
        session.run_async(["y"], {"x": x}, lambda *given: answers.put((*given, threading.get_ident())), "mine")
        outputs, user_data, complaint, thread = answers.get(timeout=60)
        assert (lists(outputs), user_data, bool(complaint)) == (want, "mine", not want)
        assert thread != threading.get_ident()
    with pytest.raises(ValueError, match="missing"):
        session.run_async(None, {}, print, None)


def test_an_error_in_a_callback_is_shown(monkeypatch):
    shown = queue.SimpleQueue()
    monkeypatch.setattr(sys, "excepthook", lambda kind, *_: shown.put(kind))
    ours.InferenceSession(data(SCALING)).run_async(None, {"x": X}, lambda *_: 1 / 0, None)
    assert shown.get(timeout=60) is ZeroDivisionError


def test_terminate_stops_a_run_that_has_begun(ort):
    session = ort.InferenceSession(
        data("""g (int64 n, float[3] x) => (float[3] y) {y = Loop(n, "", x) <body = b (int64 i, bool go, float[3] a)
            => (bool on, float[3] b) {on = Identity(go) b = Sin(a)}>}""")
    )
    options = ort.RunOptions()
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail):
        session.run(None, {"n": np.array(2**47), "x": X}, options)
    options.terminate = False
    np.testing.assert_allclose(session.run(None, {"n": np.array(1), "x": X}, options)[0], np.sin(X), 1e-5)


# Initializers and sizes


def test_an_initializer_that_is_an_input_can_be_fed(ort, session):
    assert [(x.name, x.type, x.shape) for x in session.get_overridable_initializers()] == [("w", "tensor(float)", [2])]
    assert [x.name for x in session.get_inputs()] == ["x"]
    for w in ([5, 6], None, [7, 8]):
        feeds = {"x": X, "w": floats(*w)} if w else {"x": X}
        assert lists(session.run(["z"], feeds)) == lists([-np.array(w or [1, 2])])
    old = model("g (float[2] w) => (float[2] z) <float[2] w = {1, 2}> {z = Neg(w)}", ir_version=3)
    assert ort.InferenceSession(old.SerializeToString()).get_overridable_initializers() == []


def test_add_initializer(ort):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(floats(5))
    options.add_initializer("k", value)
    options.add_initializer("absent", value)
    assert lists(ort.InferenceSession(data(SCALING), options).run(["y"], {"x": X})) == [[5, 10, 15]]


def test_an_initializer_keeps_its_type_and_the_callers_model_its_own():
    options, proto = ours.SessionOptions(), model(SCALING)
    options.add_initializer("k", ours.OrtValue.ortvalue_from_numpy(floats(5)))
    ours.InferenceSession(proto, options)
    assert proto == model(SCALING)
    options.add_initializer("w", ours.OrtValue.ortvalue_from_numpy(X))
    with pytest.raises(plait.ArgumentError, match=r'"w" is float32\[2\]'):
        ours.InferenceSession(proto, options)


@pytest.mark.parametrize("way", ["values", "files", "folder"])
def test_external_data_for_a_model_in_memory(ort, way, tmp_path):
    proto = model("g (float[3] x) => (float[3] y) {h = Mul(x, a) y = Add(h, b)}")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(X * i, name) for i, name in enumerate("ab", 1))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    options, stored = ort.SessionOptions(), (tmp_path / "m.data").read_bytes()
    values = [ort.OrtValue.ortvalue_from_numpy(X * i) for i in (1, 2)]
    if way == "values":
        options.add_external_initializers(["a", "b"], values)
    elif way == "files":
        options.add_external_initializers_from_files_in_memory(["m.data"], [stored], [len(stored)])
    else:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    session = ort.InferenceSession((tmp_path / "m.onnx").read_bytes(), options)
    assert lists(session.run(None, {"x": X})) == [[3, 8, 15]]


def test_a_size_by_its_denotation(ort):
    proto, options = model(SCALING), ort.SessionOptions()
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    options.add_free_dimension_override_by_denotation("data_batch", 3)
    assert ort.InferenceSession(proto.SerializeToString(), options).get_inputs()[0].shape == [3]


def test_a_profile_has_each_run(ort, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "times")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort.InferenceSession(data(SCALING), options)
    for _ in range(2):
        session.run(None, {"x": X})
    with open(session.end_profiling()) as file:
        names = [event["name"] for event in json.load(file) if event["name"].startswith(("model", "session"))]
    assert names == ["model_loading_array", "session_initialization", "model_run", "model_run"]
    nodes = [node for part in session.get_provider_graph_assignment_info() for node in part.get_nodes()]
    assert sorted(node.op_type for node in nodes) == ["Mul", "Neg"]
