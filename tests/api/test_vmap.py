import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait
from plait import ops
from plait.nn import Module

A = np.arange(12.0).reshape(3, 4)


def test_axes(run):
    function = plait.vmap(lambda d, s, *, k: (d["a"] * d["b"][0] + s + k, s), ({"a": 1, "b": 0}, None), (-1, None))
    product, shared = run(function)({"a": A, "b": [A.T]}, np.ones(3), k=2)
    assert_array_equal(product, A * A + 3)
    assert_array_equal(shared, np.ones(3))


def test_none_is_an_argument_like_any_other(run):
    assert_array_equal(run(plait.vmap(lambda nothing, x: x + 1))(None, A), A + 1)


def test_nests_with_itself_and_with_derivatives(run):
    outer = plait.vmap(plait.vmap(lambda a, b: a * b, (None, 0)), (0, None))
    assert_array_equal(run(outer)(A[0], A[1]), np.outer(A[0], A[1]))
    each = plait.vmap(plait.grad(lambda w, x: ops.sum(ops.sin(w * x))), (None, 0))
    assert_allclose(run(each)(A[1], A), A * np.cos(A[1] * A))
    assert_allclose(run(plait.grad(lambda x: ops.sum(plait.vmap(plait.jit(lambda r: r @ r))(x))))(A), 2 * A)


def test_maps_over_the_parameters_of_a_module(run):
    class Ensemble(Module):
        def __init__(self):
            self.w = plait.Parameter(A)

        def forward(self, x):
            return self.w.value @ x

    assert_array_equal(run(plait.vmap(Ensemble.forward, (0, None)))(Ensemble(), A[0]), A @ A[0])


def test_an_empty_batch(run):
    assert run(plait.vmap(ops.sum))(A[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: plait.vmap(ops.add)(A, A.T), "one size along all"),
        (lambda: plait.vmap(ops.exp, 2)(A), "axis 2"),
        (lambda: plait.vmap(ops.exp, (0, 0))(A), "in_axes with the structure"),
        (lambda: plait.vmap(ops.exp, None)(A), "an argument to map over"),
        (lambda: plait.vmap(ops.exp, 0, None)(A), "one value for the whole batch"),
    ],
)
def test_errors(function, message):
    with pytest.raises(plait.Error, match=message):
        function()


def test_each_member_draws_for_itself_in_a_models_random_operator(run):
    header = '<ir_version: 8, opset_import: ["": 17]>'
    model = plait.load(onnx.parser.parse_model(header + "g (float[8] x) => (float[8] y) { y = RandomNormalLike(x) }"))
    noise = run(plait.vmap(plait.vmap(model)))(np.ones((3, 3, 8), np.float32))
    assert len(np.unique(np.asarray(noise).reshape(9, 8), axis=0)) == 9
