"""A layer of MiniLM's shape and the network of `examples/digits.py`, against the interpreter."""

import runpy
from pathlib import Path

import numpy as np
from compiling import assert_same
from on_gpu import DEVICE, in_each_order

import plait
from plait import nn

DIGITS = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "digits.py"))


def test_an_encoder_layer_and_its_gradient():
    plait.random.seed(0)
    layer = nn.TransformerEncoderLayer(384, 12, 1536, 0, "gelu", 1e-12, batch_first=True)
    x, target = np.random.default_rng(0).standard_normal((2, 2, 19, 384), np.float32)
    padding = np.arange(19) >= np.array([[19], [11]])

    def forwards_and_back(x):
        def loss(layer):
            y = layer(x, src_key_padding_mask=padding)
            return (y * target).sum(), y

        (_, y), grads = plait.value_and_grad(loss, has_aux=True)(layer)
        return [y, *grads.values()]

    compiled, wanted = plait.jit(forwards_and_back, device=DEVICE), forwards_and_back(plait.asarray(x))
    for got in in_each_order(lambda: compiled(x)):
        assert_same(*([np.asarray(y) for y in ys] for ys in (got, wanted)), roundings=64)


def test_training_the_digit_network():
    def step(net, opt, pictures, labels):
        (value, _), grads = plait.value_and_grad(DIGITS["loss"], has_aux=True)(net, pictures, labels)
        opt.update(net, grads)
        return value

    def trained(step):
        plait.random.seed(0)
        # Adam would turn a rounding error in a gradient of almost zero into a whole step.
        net, opt, random = DIGITS["network"](), plait.optim.SGD(0.02, momentum=0.9), np.random.default_rng(0)
        batches = [(random.random((3, 1, 28, 28), np.float32), random.integers(0, 10, 3)) for _ in range(3)]
        losses = np.array([step(net, opt, *map(plait.asarray, batch)) for batch in batches])
        return [losses, *(np.asarray(parameter) for parameter in net.parameters().values())]

    assert_same(trained(plait.jit(step, device=DEVICE)), trained(step), roundings=64)
