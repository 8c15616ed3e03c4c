"""Graphs that dequantise, compute and quantise run on codes, with the same results on every instruction set."""

import numpy as np
import pytest
from compiling import assert_same, run_compiled, traced
from onnx import helper
from onnx_helpers import PATHS, floats, graph_of, info, model_of

import plait
from plait import ops
from plait.backends.cpu.building import lower
from plait.ir import dtypes
from plait.ir.verifier import verify
from plait.kernel.target import STANDARD, host, runnable
from plait.lowering.contraction import Dot
from plait.ops.interpreter import interpret
from plait.passes.integers import keep_integers

SAME = [ops.Slide(low=1, high=1)] * 2
WINDOWS = {2: ops.Window(3, 2, low=1, high=1), 3: ops.Window(2, 2)}


def codes(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def every_code(dtype):
    return np.arange(256).astype(dtype)


def dq(x, scale=0.05, zero=0, axis=None):
    x = ops.asarray(x)
    return ops.dequantize(x, ops.asarray(scale, "float32"), ops.asarray(zero, x.dtype), axis)


def q(x, scale=0.05, zero=0, dtype=dtypes.uint8):
    return ops.quantize(x, ops.asarray(scale, "float32"), ops.asarray(zero, dtype), np.dtype(dtype))


def by_channel(weights, axis):
    count = weights.shape[axis]
    return dq(weights, np.linspace(0.001, 0.003, count), np.zeros(count), axis)


def rewritten(function, *arrays):
    graph = traced(function, arrays)
    changed, _ = keep_integers(graph, {})
    verify(changed)
    return graph, changed


def types_of(graph, name):
    return [node.operands[0].type.dtype.name for node in graph.nodes if node.op.name == name]


def kernels(graph, target=None):
    return [node for node in lower(graph, {}, target or host()).nodes if "body" in node.attrs]


def is_of_bytes(kernel):
    return any(node.attrs.get("dot") is Dot.INT8 for node in kernel.attrs["body"].nodes)


def on_every_target(graph, *arrays):
    first, *others = (run_compiled(graph, arrays, target=target) for target in runnable().values())
    for other in others:
        assert_same(other, first, exact=True)
    return first[0]


def assert_same_codes(got, want):
    """Exact sums and sums of floats may fall on two sides of a tie."""
    difference = abs(got.astype(int) - want)
    assert difference.max() <= 1 and difference.mean() < 0.01 and len(np.unique(want)) > 8


def chain(op_types, x, **stored):
    """A model of operators in a row, each given the result before it and the named constants."""
    names = ["x", *(f"t{i}" for i in range(len(op_types) - 1)), "y"]
    nodes = [
        helper.make_node(op, [a, *more], [b]) for (op, *more), a, b in zip(op_types, names, names[1:], strict=False)
    ]
    return plait.load(model_of(graph_of(nodes, [info("x", x.shape, x.dtype)], stored=stored)))


@pytest.mark.parametrize("path", PATHS)
def test_known_answers(path):
    def answer(op_types, x, **stored):
        return PATHS[path](chain(op_types, x, **stored))({"x": x})["y"].tolist()

    def between(op_type):
        return [("DequantizeLinear", "s", "z"), (op_type,), ("QuantizeLinear", "s", "z")]

    assert answer([("QuantizeLinear", "s")], floats(0.25, 0.75, 1.25, 1.75), s=np.float32(0.5)) == [0, 2, 2, 4]
    assert answer([("MatMulInteger", "w")], np.uint8([[255, 255]]), w=np.int8([[127], [127]])) == [[64770]]
    assert answer(between("Sqrt"), np.uint8([3]), s=np.float32(1), z=np.uint8(0)) == [2]
    assert answer(between("Abs"), every_code("uint8"), s=np.float32(0.02), z=np.uint8(0)) == list(range(256))


def long_polynomial(x):
    total = x
    for _ in range(8):
        total = total * (x * 0.1) + 0.3
    return total


#: With how many lookups each becomes.
CHAINS = {
    "sigmoid": (ops.sigmoid, 1),
    "gelu": (ops.gelu, 1),
    "softplus": (ops.softplus, 1),
    "log of negatives": (ops.log, 1),
    "a where": (lambda x: ops.where(x > 0, x, ops.expm1(x)), 1),
    "requantised halfway": (lambda x: x * dq(q(ops.sigmoid(x), 1 / 255), 1 / 255), 1),
    "long": (long_polynomial, 1),
    "relu": (ops.relu, 0),
    "hard swish": (lambda x: x * ops.clip(x + 3, 0, 6) / 6, 0),
    "nothing": (lambda x: x, 0),
}


@pytest.mark.parametrize("types", [("uint8", "int8"), ("int8", "uint8")])
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_one_table_that_is_right_for_every_code(name, types):
    (function, lookups), x = CHAINS[name], every_code(types[0]).reshape(2, 128)
    graph, changed = rewritten(lambda x: q(function(dq(x, 0.03, 100)), 0.011, 3, types[1]), x)
    assert len(types_of(changed, "take")) == lookups and len(kernels(graph)) == 1
    with np.errstate(all="ignore"):
        values = np.asarray(function(ops.asarray((x.astype(np.float32) - 100) * np.float32(0.03))))
        steps = np.nan_to_num(np.rint(values / np.float32(0.011)) + 3, nan=0)
    np.testing.assert_array_equal(on_every_target(graph, x), steps.clip(*dtypes.limits(np.dtype(types[1]))))


def test_what_differs_from_place_to_place_has_no_table():
    a, b = codes("uint8", 4, 20), codes("uint8", 20)
    for function in (lambda a, b: q(ops.tanh(dq(a) - dq(b))), lambda a, b: q(ops.tanh(by_channel(a, 1)), 0.001)):
        graph, changed = rewritten(function, a, b)
        assert not types_of(changed, "take")
        assert_same_codes(run_compiled(graph, [a, b])[0], *interpret(graph, a, b))


MOVES = {
    "transpose": lambda x: x.mT,
    "reshape": lambda x: ops.reshape(x, (6, -1)),
    "slice": lambda x: x[:, 1:, ::2],
    "take": lambda x: ops.take(x, [2, 0], 1),
    "pad": lambda x: ops.pad(x, {2: ops.Padding(1, 2)}),
    "concat": lambda x: ops.concat([x, x[:, :1]], 1),
    "max_pool": lambda x: ops.max_pool(x, WINDOWS),
}


@pytest.mark.parametrize("name", MOVES)
def test_codes_are_passed_on(name):
    x = codes("uint8", 2, 3, 7, 8)
    graph, changed = rewritten(lambda x: q(MOVES[name](dq(x, 0.1, 9)), 0.1, 9), x)
    assert not any(dtypes.is_float(type.dtype) for node in changed.nodes for type in node.types)
    assert_same(run_compiled(graph, [x]), interpret(graph, x))


def test_pieces_with_other_scales_are_joined_as_codes():
    a, b = codes("uint8", 2, 30), codes("int8", 2, 40)
    graph, changed = rewritten(lambda a, b: q(ops.concat([dq(a, 0.1, 9), dq(b, 0.07), -dq(a)], 1), 0.1, 9), a, b)
    assert types_of(changed, "concat") == ["uint8"]
    assert_same(run_compiled(graph, [a, b]), interpret(graph, a, b))


@pytest.mark.parametrize("pool", [lambda x: ops.average_pool(x, WINDOWS), lambda x: ops.mean(x, (2, 3))])
def test_averages_sum_integers(pool):
    x = codes("uint8", 2, 30, 7, 8)
    graph, changed = rewritten(lambda x: q(pool(dq(x, 0.1, 9)), 0.1013), x)
    assert types_of(changed, "sum") == ["int32"]
    assert_same_codes(on_every_target(graph, x), *interpret(graph, x))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("zero", [0, 77])
def test_a_residual_block_is_two_byte_kernels(zero, dtype):
    """The second convolution takes its channels last from the first, and must still find the bytes."""

    def block(x):
        x = dq(ops.moveaxis(x, -1, 1), 0.02, zero)
        inner = q(ops.relu(ops.conv(x, by_channel(codes("int8", 64, 64, 3, 3), 0), SAME) + 0.3), 0.1, zero, dtype)
        y = ops.conv(dq(inner, 0.1, zero), by_channel(codes("int8", 64, 64, 1, 1), 0), [ops.Slide()] * 2) + x
        return ops.moveaxis(q(ops.relu(y), 0.2), 1, -1)

    x = codes(dtype, 2, 5, 6, 64)
    graph = traced(block, [x])
    # Without a dot product of bytes, the codes are widened: by a kernel more for the first, and in its epilogue.
    for target, itemsize, count in [("x86-64-v4+vnni", 1, 2), ("x86-64-v3", 2, 3)]:
        found = kernels(graph, STANDARD[target])
        assert sum(map(is_of_bytes, found)) == 2 and all(k.result.type.dtype.itemsize <= itemsize for k in found)
        assert len(found) == count or (zero, dtype) != (0, "uint8")
    assert_same_codes(on_every_target(graph, x), *interpret(graph, x))


@pytest.mark.parametrize("groups", [2, 8])
def test_grouped_convolutions_are_exact(groups):
    x, kernel = codes("uint8", 2, 8, 5, 6), codes("int8", 16, 8 // groups, 3, 3)
    graph, changed = rewritten(lambda x: q(ops.conv(dq(x, 0.1, 99), by_channel(kernel, 0), SAME, groups), 0.1, 128), x)
    assert types_of(changed, "conv") == ["int32"]
    assert_same_codes(on_every_target(graph, x), *interpret(graph, x))


@pytest.mark.parametrize(
    "right",
    [
        lambda b: by_channel(codes("int8", 40, 24), 1),
        lambda b: by_channel(codes("int8", 24, 40), 0).mT,
        lambda b: dq(codes("uint8", 40, 24), 0.002, 130),
        lambda b: dq(b, 0.002, 130).mT,
    ],
    ids=["by column", "transposed", "unsigned", "an activation"],
)
def test_products_take_the_byte_kernel(right):
    a, b = codes("uint8", 3, 5, 40), codes("uint8", 3, 24, 40)
    graph = traced(lambda a, b: q(dq(a, 0.1, 120) @ right(b), 0.2, 128), [a, b])
    assert sum(map(is_of_bytes, kernels(graph))) == 1
    assert_same_codes(on_every_target(graph, a, b), *interpret(graph, a, b))


def test_products_that_integers_cannot_do_stay_in_float():
    a, b = np.full((1, 70000), 255, np.uint8), np.full((70000, 2), 127, np.int8)
    for function, arrays in (
        (lambda a, b: dq(a, 1) @ dq(b, 1), (a, b)),
        (lambda a, b: dq(a) @ by_channel(b, 0), (a[:, :9].copy(), b[:9])),
    ):
        graph, changed = rewritten(function, *arrays)
        assert types_of(changed, "matmul") == ["float32"]
        np.testing.assert_allclose(run_compiled(graph, arrays)[0], interpret(graph, *arrays)[0], rtol=1e-3)


def test_products_inside_a_branch_are_found():
    def function(x, flag):
        weights = codes("int8", 40, 24)
        return plait.cond(flag, lambda: dq(x) @ by_channel(weights, 1), lambda: dq(x)[:, :24])

    arrays = [codes("uint8", 5, 40), np.array(True)]
    graph, changed = rewritten(function, *arrays)
    assert types_of(changed.nodes[-1].attrs["branches"][0], "matmul") == ["int32"]
    assert_same(run_compiled(graph, arrays), interpret(graph, *arrays))


def test_a_graph_without_codes_is_left_alone():
    graph, constants = traced(ops.relu, [floats(1)]), {0: floats(1)}
    assert keep_integers(graph, constants) == (graph, constants)
