"""Weights that are stored in few bits stay so, and kernels decode them."""

import numpy as np
import pytest
from compiling import assert_same, check, executables_of, traced

import plait
from plait import ops
from plait.backends.cpu import building
from plait.backends.cpu.building import lower
from plait.ir import dtypes
from plait.kernel.target import host, runnable
from plait.ops.sources import CONSTANT

RANDOM, N, K = np.random.default_rng(0), 133, 160
FLOATS = RANDOM.standard_normal((N, K), np.float32)
NIBBLES, SCALES = RANDOM.integers(0, 256, (N, K // 32, 16), np.uint8), RANDOM.random((N, K // 32, 1), np.float32)


def unpacked(codes, scales, interleaved):
    shifts = ops.asarray([0, 4], "uint8")
    nibbles = codes[..., None] >> shifts if interleaved else codes[..., None, :] >> shifts[:, None]
    return ops.reshape((ops.reshape(nibbles & 15, (len(codes), -1, 32)).astype("float32") - 8) * scales, (-1, K))


FORMATS = {
    "float16": (lambda w: w.astype("float32"), [FLOATS.astype(np.float16)]),
    "bfloat16": (lambda w: w.astype("float32"), [FLOATS.astype(dtypes.bfloat16())]),
    "int8": (lambda w, s: w.astype("float32") * s, [(FLOATS * 20).astype(np.int8), SCALES[:, 0].copy()]),
    "int4 in halves": (lambda w, s: unpacked(w, s, False), [NIBBLES, SCALES]),
    "int4 interleaved": (lambda w, s: unpacked(w, s, True), [NIBBLES, SCALES]),
}
USES = {
    "one row": (lambda x, w: ops.tanh(x @ w.mT / 50), FLOATS[:1]),
    "one row, down the columns": (lambda x, w: x @ w, FLOATS[:1, :N].copy()),
    "many rows": (lambda x, w: x @ w.mT, FLOATS[:29]),
    "a table that is a matrix too": (lambda x, w: ops.take(w, x) @ w.mT, np.array([3])),
    "a table": (lambda x, w: ops.take(w, x), np.array([3, 132, 0])),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("format", FORMATS)
def test_narrow_weights_are_decoded_by_kernels(format, use):
    (decode, weights), (apply, x) = FORMATS[format], USES[use]
    frozen = range(1, 1 + len(weights))

    def function(x, *weights):
        return apply(x, decode(*weights))

    lowered = lower(traced(function, [x, *weights]), dict(zip(frozen, weights, strict=True)), host())
    kept = sum(node.result.type.nbytes for node in lowered.nodes if node.op is CONSTANT)
    assert kept <= sum(weight.nbytes for weight in weights) + 2
    if use != "many rows":
        assert all(node.result.type.size < 1000 for node in lowered.nodes if node.op.name == "fused")
    for target in runnable().values() if use == "one row" else [host()]:
        check(function, x, *weights, frozen=frozen, target=target)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("shape", [(64, 16), (3, 77, 50), (70, 5000)])
def test_sums_of_many_rows(shape, symbolic):
    check(lambda x: ops.exp(ops.mean(x, -1)), RANDOM.standard_normal(shape, np.float32), symbolic=symbolic)


def test_a_model_with_free_rows_gets_code_for_a_single_one():
    codes = plait.Variable(FLOATS.astype(np.float16))
    model = plait.trace(lambda x: x @ codes.astype("float32").mT, x=plait.spec("float32", "batch", "length", K))
    for length, count in ((3, 1), (1, 2), (5, 2), (1, 2)):
        inputs = {"x": FLOATS[None, :length]}
        np.testing.assert_allclose(model.run(inputs)["output"], model.interpret(inputs)["output"], atol=1e-4)
        assert len(executables_of(model._compiled[1])) == count
    assert len(executables_of(model.compile())) == 2


@pytest.mark.parametrize("format", FORMATS)
def test_a_model_keeps_its_narrow_weights_in_the_order_of_the_panels(format):
    (decode, weights), rows = FORMATS[format], FLOATS[:29]
    variables = [plait.Variable(np.concatenate([weight, weight[:59]])) for weight in weights]
    model = plait.trace(lambda x: x @ decode(*(v.value for v in variables)).mT, x=plait.spec("float32", "rows", K))
    fast = model.compile(checked=True)
    assert_same(list(fast.run({"x": rows}).values()), list(model.interpret({"x": rows}).values()))
    executable, _for_one_row = executables_of(fast)
    stored, packed = np.asarray(variables[0]), executable._image.storage.tobytes()
    assert not executable._image.borrowed and stored.tobytes() not in packed and len(packed) < 2.1 * stored.nbytes


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "uint64"])
@pytest.mark.parametrize("shift", [0, 4, 9])
def test_a_function_of_four_bits_is_the_same_from_a_table(dtype, shift):
    def decoded(codes, scales):
        return ((codes >> shift & 15) - 3).astype("float32") * scales

    codes = RANDOM.integers(0, 1 << 16, (4, 37)).astype(dtype)
    check(decoded, codes, np.float32([[0.3], [-2], [np.inf], [0]]), exact=True)
    check(decoded, codes, FLOATS[:4, :37].copy(), exact=True)


def test_every_way_of_compiling_repacks_and_has_code_for_one_row(monkeypatch):
    lowered, lower_really = [], building.lower
    monkeypatch.setattr(building, "lower", lambda *a, **k: lowered.append(lower_really(*a, **k)) or lowered[-1])
    codes, rows = plait.Variable(np.concatenate([FLOATS, FLOATS[:59]]).astype(np.float16)), FLOATS[:29]

    def layer(x):
        return x @ codes.astype("float32").mT

    def is_repacked(run):
        lowered.clear()
        np.testing.assert_allclose(run(), layer(rows), atol=1e-4)
        constants = (node.attrs["payload"].array for node in lowered[0].nodes if "payload" in node.attrs)
        return all(array.tobytes() != np.asarray(codes).tobytes() for array in constants)

    model = plait.trace(layer, x=plait.spec("float32", "T", K))
    assert is_repacked(lambda: model.run({"x": rows})["output"])
    assert is_repacked(lambda: plait.jit(layer)(rows))
    assert not is_repacked(lambda: plait.jit(layer, repack=False)(rows))
    assert is_repacked(lambda: plait.stream(model, "T").push({"x": rows})["output"])
    np.testing.assert_allclose(plait.stream(model, "T").push({"x": rows[:1]})["output"], layer(rows[:1]), atol=1e-4)
    assert lowered[-1].input_types[1].shape == (1, K)
