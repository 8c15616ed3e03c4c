"""Compiled models from the user's side: inputs, errors, compilations, state and threads."""

import gc
import itertools
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
from compiling import executables_of
from onnx import numpy_helper

import plait
from plait.backends.cpu.backend import resolved
from plait.model.variants import MOST_VARIANTS
from plait.ops.primitive import REGISTRY
from plait.options import CompileOptions
from plait.state.module import Module
from plait.state.variable import Parameter, Variable

WEIGHT = np.random.default_rng(0).normal(size=(64, 96)).astype(np.float32)


def load(text, **weights):
    """A model from ONNX's text form. Each node is named after its output."""
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> model {text}')
    proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    for node in proto.graph.node:
        node.name = f"make_{node.output[0]}"
    return plait.load(proto)


def dense():
    return load("(float[n, 64] x) => (float[n, 96] y) { h = MatMul(x, w) y = Relu(h) }", w=WEIGHT)


def rows(count):
    return np.random.default_rng(count).normal(size=(count, 64)).astype(np.float32)


def assert_dense(model, x, weight=WEIGHT):
    want = np.maximum(np.asarray(x, np.float64) @ weight, 0)
    np.testing.assert_allclose(model.run({"x": x})["y"], want, atol=1e-4)


@pytest.fixture(scope="module")
def compiled():
    return dense().compile(threads=2)


@pytest.mark.parametrize("index", [5, -6, 2**63 - 1, -(2**63)])
def test_an_index_out_of_range_raises_and_the_model_lives(index):
    model = load("(float[n] x, int64[k] i) => (float[k] y) { y = Gather(x, i) }")
    x = np.float32([1, 2, 3, 4, 5])
    for _ in range(2):
        with pytest.raises(IndexError, match=rf'(?s)"make_y".* {index} and a length of 5') as caught:
            model.run({"x": x, "i": [0, index, 1]})
        assert isinstance(caught.value, plait.Error)
        assert model.run({"x": x, "i": [-1, -3, 0]})["y"].tolist() == [5, 3, 1]


@pytest.mark.parametrize(
    ("inputs", "kind", "message"),
    [
        ({}, ValueError, 'input "x" is missing'),
        ({"xx": rows(2)}, ValueError, 'no input "xx" .is it "x"'),
        ({"x": rows(2), "z": 1}, ValueError, 'no input "z"'),
        ([rows(2)], TypeError, "must be a dict"),
        ({"x": rows(2)[:, 1:]}, ValueError, r'"x" needs float32\[n, 64\], but got float32\[2, 63\]'),
        ({"x": rows(2)[0]}, ValueError, r"but got float32\[64\]"),
        ({"x": rows(2).astype(np.int64)}, TypeError, r'"x" needs float32\[n, 64\], but got int64'),
        ({"x": rows(2).astype(np.complex64)}, TypeError, '"x" needs float32'),
        ({"x": [[1.0], [1.0, 2.0]]}, TypeError, '"x" needs float32'),
        ({"x": None}, TypeError, '"x" needs float32'),
    ],
)
def test_wrong_inputs(compiled, inputs, kind, message):
    with pytest.raises(kind, match=message) as caught:
        compiled.run(inputs)
    assert isinstance(caught.value, plait.Error)


def test_integers_that_do_not_fit_are_refused():
    model = load("(int32[n] x) => (int32[n] y) { y = Neg(x) }")
    assert model.run({"x": np.int64([7])})["y"].tolist() == [-7]
    with pytest.raises(plait.DTypeError, match="2147483648, which does not fit"):
        model.run({"x": np.int64([2**31])})


AWKWARD = {
    "strided": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "reversed": lambda x: x[::-1],
    "by columns": np.asfortranarray,
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "float64": lambda x: x.astype(np.float64),
    "list": np.ndarray.tolist,
    "list of integers": lambda x: x.astype(int).tolist(),
    "subclass": np.ma.asarray,
}


@pytest.mark.parametrize("convert", AWKWARD.values(), ids=AWKWARD)
def test_awkward_inputs(compiled, convert):
    assert_dense(compiled, convert(rows(5)))


def test_outputs_are_the_callers_own():
    model = load(
        "(float[n] x) => (float[n] a, float[n] b, float[2] c){ a = Identity(x) b = Identity(x) c = Identity(w) }",
        w=np.float32([1, 2]),
    )
    x = np.float32([3])
    first = model.run({"x": x})
    for output in first.values():
        output += 1
    assert [y.tolist() for y in (*first.values(), x)] == [[4], [4], [2, 3], [3]]
    assert [y.tolist() for y in model.run({"x": x}).values()] == [[3], [3], [1, 2]]


def test_one_compilation_serves_every_size(compilations):
    model = dense()
    for count in (3, 1, 0, 700, 2, *range(300)):
        assert_dense(model, rows(count))
    assert compilations() == 1


def test_a_size_of_one_broadcasts_by_specialising(compilations):
    model = load("(float[n, k] a, float[n, k] b) => (float[n, k] y) { y = Add(a, b) }")
    for first, second in [(4, 4), (4, 1), (7, 1), (5, 5), (1, 1), (9, 1)]:
        a, b = rows(first), rows(second)
        np.testing.assert_array_equal(model.run({"a": a, "b": b})["y"], a + b)
    assert compilations() == 2
    with pytest.raises(plait.ShapeError, match=r'(?s)"make_y".*float32\[4, 64\] and float32\[3, 64\]'):
        model.run({"a": rows(4), "b": rows(3)})


def test_axes_given_at_run_time_specialise_in_a_bounded_cache(compilations):
    model = load("(float[a, b] x, int64[1] axes) => (float[c] y) { y = ReduceMax<keepdims=0>(x, axes) }")

    def run(count, axis):
        np.testing.assert_array_equal(model.run({"x": rows(count), "axes": [axis]})["y"], rows(count).max(axis))

    for axis in (0, 1, 0, 1):
        run(2, axis)
    assert compilations() == 2
    for count in range(3, MOST_VARIANTS + 6):
        run(count, 0)
    assert len(executables_of(model._compiled[1])) <= MOST_VARIANTS


def test_run_sees_a_changed_parameter_and_a_compiled_model_does_not(compilations):
    model = dense()
    frozen = model.compile()
    assert_dense(model, rows(3))
    Variable(0.0).value = 1.0
    assert_dense(model, rows(3))
    assert compilations() == 2
    model.parameters()["w"].value = -WEIGHT
    assert_dense(model, rows(3), -WEIGHT)
    assert_dense(frozen, rows(3))


def test_a_variable_keeps_its_type_and_its_own_copy():
    given = np.float32([1, 2])
    variable = Variable(given)
    given[0] = 9
    assert np.asarray(variable).tolist() == [1, 2]
    variable.value = [3, 4]
    with pytest.raises(plait.ShapeError, match=r"float32\[2\]"):
        variable.value = [1, 2, 3]
    with pytest.raises(plait.DTypeError, match="int64"):
        variable.value = np.int64([1, 2])
    assert (variable.dtype, np.asarray(variable).tolist()) == (np.float32, [3, 4])


def test_a_module_lists_each_variable_once():
    class Layer(Module):
        def __init__(self):
            self.weight, self.count = Parameter([2.0]), Variable(0)

        def forward(self, x):
            return x * self.weight.value

    net = Module()
    net.layers, net.named, net.itself = [Layer(), Layer()], {"model": dense()}, net
    net.tied = net.layers[0].weight
    assert list(net.parameters()) == ["layers.0.weight", "layers.1.weight", "named.model.w"]
    assert net.variables().keys() - net.parameters().keys() == {"layers.0.count", "layers.1.count"}
    assert float(net.layers[0](3.0)) == 6


def test_eight_threads_at_once(compilations):
    model = load("(float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, w) y = Gemm<transB=1>(h, w) }", w=WEIGHT)

    def work(thread):
        for x in map(rows, range(thread, 900, 41)):
            np.testing.assert_allclose(model.run({"x": x})["y"], x @ WEIGHT @ WEIGHT.T, atol=1e-3)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert compilations() == 1


def test_threads_get_the_bits_of_a_single_thread_and_keep_them():
    text = """(float[n, 64] x) => (float[n, n] y, float[1, 1] total, int64[2, c] places) {
        h = MatMul(x, w) s = Gemm<transB=1>(h, h) y = Softmax(s)
        total = ReduceSum(s) r = Relu(x) places = NonZero(r) }"""
    model, inputs = load(text, w=WEIGHT), [{"x": rows(count)} for count in range(1, 500, 31)]
    alone, shared = model.compile(threads=1), model.compile(threads=3)

    def bits(results):
        return [[y.tobytes() for y in result.values()] for result in results]

    wanted = bits(map(alone.run, inputs))
    with ThreadPoolExecutor(8) as pool:
        # Nothing is looked at until every run is over.
        kept = list(pool.map(shared.run, inputs * 8))
    assert bits(kept) == wanted * 8


@pytest.mark.parametrize(
    ("own", "files", "threads"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/job", {"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/unseen", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "500000", "cpu/job/cpu.cfs_period_us": "100000"}, 5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ("nonsense", {"cpu.max": ""}, 16),
    ],
)
def test_the_default_of_threads_follows_a_quota(own, files, threads, tmp_path, monkeypatch):
    for name, text in {**files, "own": own}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr("plait.backends.cpu.cores._CGROUPS", tmp_path)
    monkeypatch.setattr("plait.backends.cpu.cores._OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    assert resolved(CompileOptions()).threads == threads


def test_a_dropped_model_frees_its_code_and_weights():
    assert_dense(model := dense(), rows(3))
    (executable,) = executables_of(model._compiled[1])
    parts = [weakref.ref(part) for part in (executable._library, *executable._idle, model.parameters()["w"])]
    del model, executable
    gc.collect()
    assert [part() for part in parts] == [None] * 3


@pytest.mark.parametrize("shape", [[2**40, 2**5], [2**32, 2**32], [2**47, 2**47], [2**62, 2], [-1, 2]])
@pytest.mark.parametrize("last", ["Identity", "Softmax"])
def test_an_absurd_size_is_an_error(shape, last):
    model = load(f"(int64[2] s) => (float[a, b] y) {{ z = ConstantOfShape(s) y = {last}(z) }}")
    with pytest.raises(plait.Error):
        model.run({"s": shape})
    assert model.run({"s": [2, 3]})["y"].shape == (2, 3)


def test_an_absurd_output_is_an_error():
    model = load("(float[n, 0] x) => (float[n, n] y) { t = Transpose(x) y = MatMul(x, t) }")
    for run, count in itertools.product((model.run, model.compile(checked=True).run), (2**24, 2**32, 2**40)):
        with pytest.raises(plait.OutOfMemoryError):
            run({"x": np.empty((count, 0), np.float32)})


def test_a_compiled_run_does_no_arithmetic_in_numpy(monkeypatch):
    text = """(float[n, 64] x, int64[k] i) => (float[k, 96] y, int64[2, c] z) {
        h = MatMul(x, w) p = Softmax(h) y = Gather(p, i) r = Relu(h) z = NonZero(r) }"""
    model, inputs = load(text, w=WEIGHT), {"x": rows(5), "i": np.int64([4, 0])}
    wanted, fast = model.interpret(inputs), model.compile()
    for op in REGISTRY.values():
        monkeypatch.setattr(op, "reference", lambda *_, **__: pytest.fail("a reference ran"))
    for name, got in fast.run(inputs).items():
        np.testing.assert_allclose(got, wanted[name], atol=1e-5)


def test_compiled_code_says_that_it_does_not_pickle():
    with pytest.raises(plait.UnsupportedError, match="Pickle the Model"):
        pickle.dumps(plait.trace(plait.exp, x=np.ones(2)).compile())


def test_kernels_that_differ_only_in_their_symbols_are_made_once(caplog):
    types = {name: plait.spec("float32", name) for name in ("a", "b", "c")}
    with caplog.at_level("INFO", "plait"):
        fast = plait.trace(lambda *xs: [plait.exp(x) for x in xs], **types).compile()
    assert "compiled 1 kernels" in caplog.text
    inputs = {"a": np.ones(3, np.float32), "b": np.zeros(50_000, np.float32), "c": np.ones(0, np.float32)}
    for x, y in zip(inputs.values(), fast.run(inputs).values(), strict=True):
        np.testing.assert_allclose(y, np.exp(x), rtol=1e-6)


def test_a_fixed_size_beyond_64_bits_fails_to_allocate():
    def function(x):
        huge = plait.broadcast_to(x.sum(), (2**42, 1)) + plait.broadcast_to(x.max(), (2**20,))
        return plait.cumulative_sum(huge, axis=0)[5, 5]

    with pytest.raises(plait.OutOfMemoryError):
        plait.jit(function)(np.ones(3, np.float32))
