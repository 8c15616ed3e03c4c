"""A 16-bit parameter takes the path of a float32 one, rounded."""

import pickle

import numpy as np
import pytest

import plait
from plait import nn, optim

HALVES = pytest.mark.parametrize("dtype", [plait.bfloat16, plait.float16], ids=str)


def weight(dtype, values=(1, 1)):
    return plait.Parameter(plait.asarray(values, dtype=dtype))


def descend(opt, p):
    opt.update(p, plait.ones(p.shape, dtype=p.dtype))


def take(steps, step, opt, p):
    for _ in range(steps):
        step(opt, p)
    return np.array(p)


@HALVES
def test_small_steps_add_up(dtype, run):
    np.testing.assert_array_equal(take(100, run(descend), optim.SGD(1e-3), weight(dtype)), np.array(0.9, dtype))


@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.SGD(1e-3, momentum=0.5, weight_decay=0.1),
        lambda: optim.SGD(1e-3, accumulate=2),
        lambda: optim.Adagrad(1e-3),
        lambda: optim.RMSprop(1e-4),
        lambda: optim.Adam(1e-3),
        lambda: optim.AdamW(1e-3, weight_decay=0.5, accumulate=3),
    ],
)
def test_every_optimiser_follows_float32(make, run):
    expected = take(12, descend, make(), weight(plait.float32))
    opt, p = make(), weight(plait.bfloat16)
    rounded = take(12, run(descend), opt, p)
    master = np.asarray(opt.state_dict(p)["state.master"])
    np.testing.assert_allclose(master, expected, rtol=1e-6)
    assert (rounded == master.astype(plait.bfloat16)).all() and (rounded < 1).all()


@HALVES
@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_assigned_element_replaces_its_master(dtype, accumulate, run):
    step, opt, p = run(descend), optim.SGD(1e-4, accumulate=accumulate), weight(dtype)
    take(accumulate, step, opt, p)
    p.value = [1, 0.5]
    np.testing.assert_allclose(opt.state_dict(p)["state.master"], [0.9999, 0.5], rtol=1e-6)
    take(accumulate, step, opt, p)
    np.testing.assert_allclose(opt.state_dict(p)["state.master"], [0.9998, 0.4999], rtol=1e-6)


def test_loaded_weights_replace_their_masters(run):
    net, opt = nn.Module(), optim.SGD(0.25)
    net.w = weight(plait.bfloat16)
    step = run(lambda: opt.update(net, plait.grad(lambda net: plait.sum(net.w))(net)))
    step()
    nn.load_weights(net, {"w": np.array([4, 8], plait.bfloat16)})
    step()
    assert np.array(net.w).tolist() == [3.75, 7.75]


@pytest.mark.parametrize("how", ["pickle", "state first", "weights first"])
def test_masters_are_saved(how, run):
    step, opt, p = run(descend), optim.SGD(1e-3), weight(plait.bfloat16)
    take(7, step, opt, p)
    if how == "pickle":
        other, q = pickle.loads(pickle.dumps((opt, p)))
    else:
        other, q = optim.SGD(), weight(plait.bfloat16, np.array(p) if how == "weights first" else (3, 3))
        other.load_state_dict(q, opt.state_dict(p))
        q.value = p.value
    take(1, step, other, q)
    np.testing.assert_allclose(other.state_dict(q)["state.master"], 0.992, rtol=1e-6)


def test_a_state_dict_without_masters_goes_on_from_the_weights(run):
    step, opt, p = run(descend), optim.SGD(1e-3), weight(plait.bfloat16)
    take(1, step, opt, p)
    opt.load_state_dict(p, {name: x for name, x in opt.state_dict(p).items() if name != "state.master"})
    take(1, step, opt, p)
    np.testing.assert_allclose(opt.state_dict(p)["state.master"], 0.999, rtol=1e-6)


def test_a_float32_parameter_needs_no_master():
    opt, p, wide = optim.Adam(), weight(plait.bfloat16), weight(plait.float32)
    descend(opt, p)
    opt.load_state_dict(wide, opt.state_dict(p))
    assert opt.state_dict(p).keys() - opt.state_dict(wide).keys() == {"state.master"}
