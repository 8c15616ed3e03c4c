"""Reverse mode agrees with forward mode through `where`, whatever lies between it and a NaN."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait
from plait import nn

X = np.array([-1.0, 4.0, 0.0, 9.0])
W = np.arange(1.0, 7.0).reshape(2, 3)


def chosen(x, y):
    return plait.where(x > 0, y, x)


def masked_sum(x):
    def step(total, pair):
        return total + chosen(*pair), None

    return plait.scan(step, x[0] * 0, (x, plait.sqrt(x)))[0]


def masked_convolution(x):
    """Only the window over the two positive numbers counts, for the filter as for the signal."""
    signal = plait.sqrt(x[plait.asarray([0, 2, 1, 3])])[None, None]
    return plait.where(plait.arange(3) == 2, nn.conv1d(signal, x[None, None, :2]), 0)


PROGRAMS = {
    "sqrt": lambda x: chosen(x, plait.sqrt(x)),
    "other side": lambda x: plait.where(x <= 0, x, plait.log(x)),
    "chain": lambda x: chosen(x, plait.tanh(plait.log(x) * x + 1 / x) ** 2),
    "nested": lambda x: plait.where(x > -5, chosen(x, plait.sqrt(x)), plait.log(x - 100)),
    "two wheres": lambda x: (lambda y: chosen(x, y) * plait.where(x > 5, y, 1))(plait.sqrt(x)),
    "at": lambda x: plait.sqrt(x).at[x <= 0].set(0),
    "moved": lambda x: chosen(x[::-1], plait.concat([plait.sqrt(x).reshape(2, 2).T.T.reshape(4), x])[3::-1]),
    "gathered": lambda x: chosen(x[[2, 1, 1, 0]], plait.sqrt(x)[[2, 1, 1, 0]]),
    "broadcast": lambda x: chosen(x[:, None], plait.sqrt(x)[:, None] * W[0]),
    "reduced": lambda x: chosen(x, plait.sum(plait.sqrt(x[:, None] * W[0]), 1)),
    "softmax": lambda x: chosen(x[:, None], nn.softmax(plait.log(x[:, None] * W[0])) * W[1]),
    "rows of a product": lambda x: chosen(x[:, None], plait.sqrt(x[:, None] * W[:, 0]) @ (W * x[1])),
    "columns of a product": lambda x: chosen(x, (W.T * x[1]) @ plait.sqrt(W[:, :1] * x)),
    "convolution": masked_convolution,
    "before a checkpoint": lambda x: plait.checkpoint(chosen)(x, plait.sqrt(x)),
    "after a checkpoint": lambda x: chosen(x, plait.checkpoint(plait.sqrt)(x)),
    "before a branch": lambda x: plait.cond(x[1] > 0, chosen, lambda x, y: y, x, plait.sqrt(x)),
    "after a branch": lambda x: chosen(x, plait.cond(x[1] > 0, plait.sqrt, plait.exp, x)),
    "before a scan": masked_sum,
    "after a scan": lambda x: chosen(x, plait.scan(lambda c, x: (c, plait.sqrt(x) * c), x[1], x)[1]),
    "carried": lambda x: chosen(x, plait.scan(lambda c, _: (plait.sqrt(c), None), x, length=2)[0]),
    "vmap": lambda x: plait.vmap(lambda x: chosen(x, plait.sqrt(x)))(x),
    "custom rule": lambda x: chosen(x, plait.elementwise(plait.sqrt, lambda x: 0.5 / plait.sqrt(x))(x)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_reverse_mode_agrees_with_forward_mode(name, run):
    def total(x):
        return plait.sum(PROGRAMS[name](x))

    forward = np.asarray(plait.jacfwd(total)(X))
    assert np.isfinite(forward).all()
    assert_allclose(run(plait.grad(total))(X), forward, rtol=1e-12, atol=1e-14)


def test_the_gradient_and_every_second_derivative(run):
    def total(x):
        return plait.sum(chosen(x, plait.sqrt(x)))

    assert_array_equal(run(plait.grad(total))(X[:2]), [1, 0.25])
    for outer in (plait.jacfwd, plait.jacrev):
        for inner in (plait.jacfwd, plait.jacrev):
            assert_array_equal(run(outer(inner(total)))(X[:2]), [[0, 0], [0, -1 / 32]])


@pytest.mark.parametrize(
    "program",
    [
        lambda x: plait.where(x < 5, plait.sqrt(x), x),
        lambda x: plait.where(x < 5, plait.sqrt(x), x) * 0,
        lambda x: (lambda y: chosen(x, y) + plait.where(x > 0, x, y))(plait.sqrt(x)),
        lambda x: (lambda y: chosen(x, y) + y)(plait.sqrt(x)),
    ],
)
def test_a_nan_that_is_chosen_still_shows(program, run):
    gradient = np.asarray(run(plait.grad(lambda x: plait.sum(program(x))))(X[:2]))
    assert_array_equal(np.isnan(gradient), [True, False])


def test_padding_of_nan_does_not_reach_a_layers_weights(run):
    layer, x = nn.Linear(2, 3), np.float32([[1, 2], [np.nan, np.inf]])
    real = np.array([[True], [False]])
    found = run(plait.grad(lambda layer: plait.sum(plait.where(real, layer(x) ** 2, 0))))(layer)
    wanted = plait.grad(lambda layer: plait.sum(layer(x[:1]) ** 2))(layer)
    for name in wanted:
        assert_allclose(found[name], wanted[name], rtol=1e-6)
