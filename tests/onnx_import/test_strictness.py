"""What the standard forbids is refused, and the corners of norms and powers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx_helpers import Stored, agrees, floats, from_text, ints, noise, one_node, run, run_node

import plait

X = noise(3, 2, 4)


def recurrent(op_type, lengths):
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[op_type]
    return op_type, X, noise(1, 5 * gates, 4), noise(1, 5 * gates, 5), None, lengths


@pytest.mark.parametrize("given", [np.asarray, Stored])
@pytest.mark.parametrize("length", [4, -1])
@pytest.mark.parametrize("op_type", ["RNN", "GRU", "LSTM", "ReverseSequence"])
def test_lengths_outside_the_sequence(path, op_type, length, given):
    lengths = given(np.int32([2, length]))
    node = (op_type, X, lengths) if op_type == "ReverseSequence" else recurrent(op_type, lengths)
    with pytest.raises(plait.OutOfRangeError, match=f"(?s){op_type}.*sequence_lens.*got {length}"):
        run_node(path, *node)


def test_lengths_may_be_batched_and_reach_the_end():
    proto, feeds = one_node(*recurrent("GRU", np.int32([3, 0])))
    model, lengths = plait.load(proto), np.int32([[3, 0], [1, 2]])
    each = [model(**feeds | {"x4": row}) for row in lengths]
    np.testing.assert_allclose(plait.vmap(lambda row: model(**feeds | {"x4": row}))(lengths), each, atol=1e-6)


HEADS = noise(1, 1, 2, 4)


@pytest.mark.parametrize(
    "node",
    [
        ("Attention", HEADS, HEADS, HEADS, None, None, None, ints(3)),
        ("Attention", HEADS, HEADS, HEADS, None, None, None, ints(-1)),
        ("TensorScatter", noise(1, 1, 5, 4), HEADS, ints(-1)),
        ("RotaryEmbedding", HEADS, noise(5, 2), noise(5, 2), ints([0, -1])),
        ("NegativeLogLikelihoodLoss", noise(2, 3), ints(0, -1)),
        ("SoftmaxCrossEntropyLoss", noise(2, 3), ints(0, -1)),
        ("MaxUnpool", noise(1, 1, 2), ints([[0, -1]]), {"kernel_shape": [2], "strides": [2]}),
        ("RoiAlign", noise(2, 1, 4, 4), floats([0, 0, 2, 2]), ints(-1)),
    ],
    ids=lambda node: node[0],
)
def test_positions_that_may_not_count_from_the_end(path, node):
    *operands, attrs = node if isinstance(node[-1], dict) else (*node, {})
    with pytest.raises(plait.OutOfRangeError, match="the node"):
        run_node(path, *operands, opset=24, **attrs)


def test_a_negative_length_of_a_scan(path):
    text = """g (int64[1] n, float[1, 3] x) => (y) {
        y = Scan<num_scan_inputs = 1, body = b (float a) => (float c) {c = Neg(a)}>(n, x)}"""
    with pytest.raises(plait.OutOfRangeError):
        run(path, from_text(text, 8), {"n": ints(-1), "x": noise(1, 3)})


@pytest.mark.parametrize("wide", [0, 1])
@pytest.mark.parametrize(
    ("op_type", "attrs"),
    [
        *((name, {}) for name in ("MatMul", "Gemm", "PRelu", "Mean", "Conv", "ConvTranspose")),
        ("Concat", {"axis": 0}),
        ("Einsum", {"equation": "ij,jk"}),
    ],
)
def test_mixed_element_types(op_type, attrs, wide):
    shape = (2, 2, 2) if "Conv" in op_type else (2, 2)
    operands = [noise(*shape, dtype=np.float64 if i == wide else np.float32) for i in range(2)]
    with pytest.raises(plait.DTypeError, match="one element type"):
        plait.load(one_node(op_type, *operands, **attrs)[0])


@pytest.mark.parametrize("given", [np.asarray, Stored])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_huge_integer_exponent_keeps_its_parity(path, dtype, given):
    base = np.array([-1, -1, -1, -2, -0.0, -2, 1], dtype)
    exponent = ints(2**24 + 1, 2**53 + 1, 2**53 + 2, 2**62 + 1, -(2**53) - 1, 3, 2**53 + 1)
    assert_array_equal(run_node(path, "Pow", base, given(exponent)), [-1, -1, 1, -np.inf, -np.inf, -8, 1])


def test_an_exponent_that_the_type_of_the_base_cannot_hold(path):
    assert_array_equal(run_node(path, "Pow", np.int32([0, -1, 3]), ints(2**32, 2**32 + 1, 4)), [0, -1, 81])
    agrees(path, "Pow", np.int32([2, -3]), ints(5, 3))


@pytest.mark.parametrize("transform", [lambda f: f, plait.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("op_type", "attrs"),
    [
        ("ReduceL2", {}),
        ("ReduceL1", {}),
        ("ReduceSumSquare", {}),
        ("LpNormalization", {"p": 1}),
        ("LpNormalization", {"p": 2}),
        ("MeanVarianceNormalization", {"axes": [2]}),
        *(("GlobalLpPool", {"p": p}) for p in (1, 2, 3)),
        *(("LpPool", {"p": p, "kernel_shape": [2]}) for p in (1, 2, 3)),
    ],
)
def test_norms_at_zero(op_type, attrs, transform):
    zeros = np.zeros((1, 2, 4), np.float32)
    model = plait.load(one_node(op_type, zeros, **attrs)[0])
    assert_array_equal(transform(plait.grad(lambda x: plait.sum(model(x))))(zeros), zeros)


def test_a_nan_still_shows_in_the_slope_of_a_norm():
    model = plait.load(one_node("ReduceL2", floats(0, 0), keepdims=0)[0])
    assert np.isnan(plait.grad(model.forward)(floats(np.nan, 0))).all()
