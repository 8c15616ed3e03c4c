import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import plait
from plait import nn

X = np.float32([[1, 2, 3], [4, 0, -2]])


class Net(nn.Module):
    def __init__(self):
        self.body = nn.Sequential(nn.Linear(3, 400), nn.Dropout())
        self.heads = {"main": [nn.Linear(400, 2, bias=False)]}
        self.again = self.body

    def forward(self, x):
        return self.heads["main"][0](self.body(x))


def loss(net, x):
    return plait.sum(net(x) ** 2)


def test_names():
    net = Net()
    assert list(net.parameters()) == ["body.0.weight", "body.0.bias", "heads.main.0.weight"]
    assert list(net.modules()) == ["", "body", "body.0", "body.1", "heads.main.0"]
    stack = nn.Sequential({"first": nn.PReLU(), "1": nn.PReLU()}).append(nn.PReLU())
    stack[0] = nn.LayerNorm(2)
    assert list(stack.parameters()) == ["first.weight", "first.bias", "1.weight", "2.weight"]
    assert list(stack[1:].parameters()) == ["1.weight", "2.weight"] and stack.first is stack[-3]


def test_summary():
    assert Net().freeze("*.bias").summary().splitlines() == [
        "module                                                   parameters  trainable",
        "Net()                                                         2,400      2,000",
        "  body: Sequential()                                          1,600      1,200",
        "    0: Linear(in_features=3, out_features=400)                1,600      1,200",
        "    1: Dropout(p=0.5)                                             0          0",
        "  heads.main.0: Linear(in_features=400, out_features=2)         800        800",
    ]


def test_freezing_belongs_to_the_parameter_whoever_asks():
    net = Net().freeze()
    assert not net.body.trainable_parameters() and not copy.deepcopy(net).trainable_parameters()
    net.body[0].unfreeze("bias")
    assert list(net.trainable_parameters()) == ["body.0.bias"] and len(net.parameters()) == 3
    assert list(net.unfreeze().freeze("again").trainable_parameters()) == ["heads.main.0.weight"]


def test_a_frozen_parameter_costs_no_gradient():
    def products(net):
        graph = plait.trace(lambda x: plait.grad(loss)(net, x), x=X)._variants.general.graph
        return sum(node.op.name == "matmul" for node in graph.nodes)

    assert (products(Net()), products(Net().freeze("body"))) == (5, 3)


@pytest.mark.parametrize("captured", [False, True])
def test_jit_follows_modes_and_freezing(captured):
    net, traces = Net(), []

    def gradients(x, *given):
        traces.append(net.training)
        return plait.grad(loss)(net, x)

    compiled = plait.jit(gradients, threads=1)

    def run():
        return {name: np.asarray(g) for name, g in compiled(X, *() if captured else (net,)).items()}

    assert not np.allclose(run()["body.0.bias"], run()["body.0.bias"])
    net.eval()
    assert_allclose(run()["body.0.bias"], plait.grad(loss)(net, X)["body.0.bias"], rtol=1e-4, atol=1e-5)
    net.freeze("body")
    assert list(run()) == ["heads.main.0.weight"]
    net.unfreeze().train()
    assert len(run()) == 3 and traces == [True, False, False]


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.body.__setitem__(0, nn.Linear(3, 400)),
        lambda net: net.body.__setitem__(1, nn.relu),
        lambda net: net.body.append(nn.Tanh()),
        lambda net: setattr(net.body[0], "bias", None),
        lambda net: setattr(net.heads["main"][0], "bias", plait.Parameter([1.0, 2.0])),
    ],
)
def test_jit_follows_a_replaced_layer_of_a_captured_module(change, compilations):
    net = Net().eval()
    predict = plait.jit(lambda x: net(x), threads=1)
    before = np.asarray(predict(X))
    Net()  # Another module's layers do not count.
    assert np.array_equal(predict(X), before) and compilations() == 1
    change(net)
    assert not np.allclose(predict(X), before)
    assert_allclose(predict(X), net(X), rtol=1e-4, atol=1e-5)
