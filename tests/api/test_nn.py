import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait
from plait import nn

ROW = np.float32([[1, 2, 3, 4, 5]])
GRID = np.float32([[[0, 1, 2], [5, 4, 3], [6, 7, 8]]])


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: nn.max_pool1d(x, 3, padding=1, ceil_mode=True), ROW, [[2, 5]]),
        (lambda x: nn.max_pool1d(x, 2, 1, dilation=3), ROW, [[4, 5]]),
        (lambda x: nn.max_pool2d(x, 2, stride=1), GRID, [[[5, 4], [7, 8]]]),
        (lambda x: nn.max_pool2d(x, 2, stride=1, return_indices=True)[1], GRID, [[[3, 4], [7, 8]]]),
        (lambda x: nn.max_pool3d(x[None], (1, 3, 1)), GRID, [[[[6, 7, 8]]]]),
        (lambda x: nn.avg_pool1d(x, 2, ceil_mode=True), ROW, [[1.5, 3.5, 5]]),
        (lambda x: nn.avg_pool1d(x, 2, padding=1), ROW, [[0.5, 2.5, 4.5]]),
        (lambda x: nn.avg_pool1d(x, 2, padding=1, count_include_pad=False), ROW, [[1, 2.5, 4.5]]),
        (lambda x: nn.avg_pool2d(x, 3, divisor_override=2), GRID, [[[18]]]),
        (lambda x: nn.conv1d(x, [[[1, 10]]], [0.5], stride=2, padding=1), ROW, [[10.5, 32.5, 54.5]]),
        (lambda x: nn.conv1d(x[None], [[[1, 10]]], padding="same"), ROW, [[[21, 32, 43, 54, 5]]]),
        (lambda x: nn.conv2d(x, np.ones((2, 1, 2, 2), "f"), dilation=2, padding="valid"), GRID, [[[16]], [[16]]]),
        (lambda x: nn.conv_transpose1d(x[:, :2], [[[1, 10]]], None, 3, 1, 2), ROW, [[10, 0, 2, 20, 0]]),
        (lambda x: nn.linear(x, np.ones((1, 5), "f"), 1), ROW, [[16]]),
        (lambda x: nn.layer_norm(x + 40_000, 5, 2**0.5, 1, eps=0), ROW, [[-1, 0, 1, 2, 3]]),
        (lambda x: nn.relu(x - 3) + nn.leaky_relu(-x, 0.5), ROW, [[-0.5, -1, -1.5, -1, -0.5]]),
        (lambda x: nn.softplus(x, 2), ROW, np.log1p(np.exp(2 * ROW)) / 2),
        (lambda x: nn.silu(x) + nn.sigmoid(x), ROW, (ROW + 1) / (1 + np.exp(-ROW))),
        (lambda x: nn.gelu(x[0, :1]) - nn.gelu(-x[0, :1], "tanh"), ROW, [0.8413447 + 0.158808]),
        (lambda x: nn.softmax(x, 0) + plait.exp(nn.log_softmax(x * 0)), ROW, np.full((1, 5), 1.2)),
    ],
)
def test_values(run, function, x, expected):
    assert_allclose(run(function)(x), expected, rtol=1e-6, atol=1e-6)


def test_gradient_of_padded_average_pooling(run):
    def pull(x):
        return plait.vjp(lambda x: nn.avg_pool1d(x, 2, 2, 1), x)[1](np.float32([[2, 20, 200]]))[0]

    assert_array_equal(run(pull)(ROW[:, :4]), [[1, 10, 10, 100]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.max_pool2d(ROW, 2), "max_pool2d at .* needs an input of rank 3 or 4"),
        (lambda: nn.max_pool1d(ROW, 9), "no larger than the padded input"),
        (lambda: nn.max_pool1d(ROW, 2, 0), "stride as a whole number of at least 1"),
        (lambda: nn.avg_pool1d(ROW, 2, padding=2), "at most half the window"),
        (lambda: nn.conv1d(ROW, np.ones((1, 2, 1))), "as many input channels"),
        (lambda: nn.conv1d(ROW, np.ones((1, 1, 1)), [1, 2]), "one bias for each"),
        (lambda: nn.conv1d(ROW, np.ones((1, 1, 1)), stride=2, padding="same"), "a stride of 1"),
        (lambda: nn.layer_norm(ROW, 4), "ends in normalized_shape"),
        (lambda: nn.gelu(ROW, "fast"), "approximate"),
    ],
)
def test_errors(call, message):
    with pytest.raises(plait.Error, match=message):
        call()
