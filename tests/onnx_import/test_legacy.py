"""Operators and forms that the standard has dropped, and a corner where onnxruntime leaves it."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_helpers import (
    Free,
    Stored,
    agrees,
    assert_close,
    ints,
    noise,
    one_node,
    run,
    run_node,
    run_onnxruntime,
    texts,
)

import plait

IMAGE = Free(noise(2, 3, 6, 7))


@pytest.mark.parametrize(
    ("op_type", "attrs"),
    [
        ("Affine", {}),
        ("Affine", {"alpha": 0.3, "beta": -2.0}),
        ("Scale", {"scale": 1.5}),
        ("ScaledTanh", {"alpha": 1.7, "beta": 0.6}),
        ("ParametricSoftplus", {"alpha": 0.2, "beta": 50.0}),
        ("ImageScaler", {"scale": 0.25, "bias": [1.0, -2.0, 3.0]}),
        ("Crop", {"border": [1, 2, 3, 0]}),
        ("Crop", {"border": [1, 2, 0, 0], "scale": [3, 6]}),
    ],
)
def test_agrees_with_onnxruntime(path, op_type, attrs):
    agrees(path, op_type, IMAGE, opset=7, **attrs)


def test_dynamic_slice(path):
    agrees(path, "DynamicSlice", IMAGE, ints(1, -3), ints(99, -1), Stored(ints(2, 3)), opset=9)
    agrees(path, "DynamicSlice", texts("a", "b", "c"), ints(1), ints(3), opset=9)


@pytest.mark.parametrize(
    ("op_type", "attrs", "message"),
    [
        ("ImageScaler", {"bias": [1.0, 2.0]}, "a bias for each channel"),
        ("ScaledTanh", {"alpha": 1.0}, "beta"),
        ("Crop", {"border": [1, 1]}, "border of length 4"),
        ("Crop", {"border": [-1, 0, 0, 0]}, "at least 0"),
        ("Crop", {"border": [4, 0, 4, 0]}, "within the image"),
        ("Crop", {"border": [0, 2, 0, 0], "scale": [5, 1]}, "within the image"),
    ],
)
def test_bad_input(path, op_type, attrs, message):
    with pytest.raises(plait.Error, match=message):
        run_node(path, op_type, IMAGE, opset=7, **attrs)


@pytest.mark.parametrize("free", [(0,), (0, 1, 2, 3)])
def test_batch_normalization_with_statistics_for_each_activation(path, free):
    scale, bias, mean, root = noise(4, 3, 6, 7)
    statistics = map(Stored, (scale, bias, mean, root**2))
    agrees(path, "BatchNormalization", Free(IMAGE.array, *free), *statistics, spatial=0, opset=7)


@pytest.mark.parametrize("attrs", [{"opset": 6, "is_test": 1}, {"opset": 7}])
def test_batch_normalization_that_is_not_spatial_but_has_statistics_by_channel(path, attrs):
    operands = Free(IMAGE.array, 0, 2, 3), *map(Stored, abs(noise(4, 3)))
    expected = run_onnxruntime(*one_node("BatchNormalization", *operands, opset=7))
    assert_close([run_node(path, "BatchNormalization", *operands, spatial=0, **attrs)], expected)


def test_batch_normalization_that_learns_statistics_for_each_activation(path):
    x, (scale, bias, mean, variance) = noise(5, 3, 2), noise(4, 3, 2)
    got = run_node(path, "BatchNormalization", x, scale, bias, mean, variance, spatial=0, opset=7, outputs=5)
    y = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * scale + bias
    assert_close(got, [y, 0.9 * mean + 0.1 * x.mean(0), 0.9 * variance + 0.1 * x.var(0), x.mean(0), x.var(0)])


@pytest.mark.parametrize("opset", [23, 24])
def test_only_minus_infinity_hides_a_whole_row_from_attention(path, opset):
    """The standard adds a mask of floats to the scores. The least float swallows them, and leaves equal weights."""
    queries, keys, values = noise(3, 1, 2, 3, 4)
    mask = np.zeros((3, 3), np.float32)
    mask[0], mask[1] = np.finfo(np.float32).min, -np.inf
    proto, feeds = one_node("Attention", queries, keys, values, mask, opset=opset)
    (y,) = run(path, proto, feeds)
    assert_close([y], ReferenceEvaluator(proto).run(None, feeds))
    assert_close([y[:, :, 0], y[:, :, 1]], [values.mean(2), np.zeros((1, 2, 4), np.float32)])
