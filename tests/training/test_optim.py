import math

import numpy as np
import pytest

import plait
from plait import optim

START = np.array([1.0, -2.0, 0.5])


def path(opt, gradients, run=plait.jit, start=START):
    """The parameter after each update."""
    p = plait.Parameter(start)
    step = run(lambda opt, g: opt.update(p, g))
    return np.array([(step(opt, np.asarray(g, start.dtype)), np.array(p))[1] for g in gradients])


def rates(schedule, steps):
    return -np.diff(path(optim.SGD(2.0, schedule=schedule), np.ones((steps, 1)), start=np.zeros(1))[:, 0], prepend=0)


# By hand, for a parameter of 1 with gradients 2 and then -1.
ADAM_SECOND = (0.08 / 0.19) / math.sqrt(0.004996 / 0.001999)
BY_HAND = [
    (lambda: optim.SGD(0.1), [0.8, 0.9]),
    (lambda: optim.SGD(0.1, weight_decay=0.5), [0.75, 0.8125]),
    (lambda: optim.SGD(0.1, momentum=0.9), [0.8, 0.72]),
    (lambda: optim.SGD(0.1, momentum=0.9, dampening=0.5), [0.8, 0.67]),
    (lambda: optim.SGD(0.1, momentum=0.9, nesterov=True), [0.62, 0.648]),
    (lambda: optim.Adagrad(0.1, lr_decay=1), [0.9, 0.9 + 0.05 / 5**0.5]),
    (lambda: optim.RMSprop(0.1, alpha=0.75), [0.8, 0.9]),
    (lambda: optim.RMSprop(0.1, alpha=0.5, momentum=0.5, centered=True), [0.8, 0.7 + 0.1 / 1.5**0.5]),
    (lambda: optim.Adam(0.1), [0.9, 0.9 - 0.1 * ADAM_SECOND]),
    (lambda: optim.Adam(0.1, (0, 0.5), amsgrad=True), [0.9, 0.9 + 0.1 / (2 / 0.75) ** 0.5]),
    (lambda: optim.AdamW(0.1, weight_decay=1), [0.8, 0.72 - 0.1 * ADAM_SECOND]),
]


@pytest.mark.parametrize("run", [plait.jit, lambda f: f], ids=["compiled", "interpreted"])
@pytest.mark.parametrize(("make", "expected"), BY_HAND)
def test_two_steps_by_hand(make, expected, run):
    np.testing.assert_allclose(path(make(), [[2], [-1]], run, np.ones(1))[:, 0], expected, rtol=1e-7)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (optim.StepLR(2, 0.5), [2, 2, 1, 1, 0.5]),
        (optim.MultiStepLR([3, 1], 0.5), [2, 1, 1, 0.5, 0.5]),
        (optim.ExponentialLR(0.5), [2, 1, 0.5, 0.25, 0.125]),
        (optim.LinearLR(0.5, 1, 2), [1, 1.5, 2, 2, 2]),
        (optim.CosineAnnealingLR(3, 1), [2, 1.75, 1.25, 1, 1.25]),
        (optim.SequentialLR([optim.LinearLR(0, 1, 2), optim.ExponentialLR(0.5)], [2]), [0, 1, 2, 1, 0.5]),
        (lambda lr, step: lr / (step + 1), [2, 1, 2 / 3, 0.5, 0.4]),
    ],
)
def test_schedules(schedule, expected):
    np.testing.assert_allclose(rates(schedule, 5), expected, atol=1e-12)


def test_a_step_is_compiled_once_whatever_the_rate(compilations):
    p, opt = plait.Parameter(START), optim.SGD(1.0, momentum=0.5)
    step = plait.jit(lambda opt: opt.update(p, plait.grad(plait.sum)(p)))
    for rate in (1.0, 0.5, 0.25):
        opt.lr = rate
        step(opt)
    opt.lr *= 0
    step(opt)
    assert compilations() == 1 and int(opt.steps) == 4
    np.testing.assert_allclose(p, START - 1 - 0.5 * 1.5 - 0.25 * 1.75)


def test_a_changed_setting_is_obeyed():
    p, opt = plait.Parameter([1.0]), optim.SGD(1.0)
    step = plait.jit(lambda opt: opt.update(p, np.zeros(1)))
    step(opt)
    opt.weight_decay, opt.momentum = 0.25, 0.5
    step(opt)
    assert np.array(p) == [0.75]


def test_clipping():
    a, b = plait.Parameter([0.0]), plait.Parameter([0.0])
    optim.SGD(1.0, clip_norm=1).update((a, b), (np.array([3.0]), np.array([4.0])))
    np.testing.assert_allclose([np.array(a), np.array(b)], [[-0.6], [-0.8]], rtol=1e-6)
    np.testing.assert_allclose(path(optim.SGD(1.0, clip_norm=9), [[1, 2, 2]])[0], START - [1, 2, 2])
    np.testing.assert_allclose(path(optim.SGD(1.0, clip_value=1), [[3, -3, 0.5]])[0], START - [1, -1, 0.5])


@pytest.mark.parametrize("run", [plait.jit, lambda f: f], ids=["compiled", "interpreted"])
def test_accumulation_updates_by_the_mean(run):
    gradients = np.random.default_rng(0).normal(size=(2, 3, 3))
    options = {"schedule": optim.ExponentialLR(0.5), "clip_norm": 0.5}
    whole = path(optim.AdamW(0.1, **options), gradients.mean(1))
    parts = path(optim.AdamW(0.1, accumulate=3, **options), gradients.reshape(6, 3), run)
    np.testing.assert_allclose(parts, [START, START, whole[0], whole[0], whole[0], whole[1]], rtol=1e-12)


def test_a_parameter_that_joins_late_has_its_own_bias_correction():
    early, late, opt = plait.Parameter([0.0]), plait.Parameter([0.0]), optim.Adam(0.1)
    for _ in range(3):
        opt.update(early, np.ones(1))
    opt.update([early, late], [np.ones(1), np.ones(1)])
    np.testing.assert_allclose([np.array(early), np.array(late)], [[-0.4], [-0.1]], rtol=1e-5)


@pytest.mark.parametrize(("wrap", "key"), [(lambda x: x, "state.step"), (lambda x: {"w": [x]}, "state.w.0.step")])
def test_a_state_dict_is_for_whatever_update_takes(wrap, key):
    p, opt, other = plait.Parameter([1.0]), optim.SGD(1.0, momentum=0.5), optim.SGD(momentum=0.5)
    opt.update(wrap(p), wrap(np.ones(1)))
    other.load_state_dict(wrap(p), opt.state_dict(wrap(p)))
    other.update(wrap(p), wrap(np.ones(1)))
    assert np.array(p) == [-1.5] and int(other.state_dict(wrap(p))[key]) == 2


def test_frozen_parameters_stay_until_they_are_unfrozen():
    net, opt = plait.nn.Linear(1, 1).freeze("bias"), optim.AdamW(0.5, weight_decay=0)
    step = plait.jit(lambda net, opt: opt.update(net, plait.grad(lambda net: net(plait.ones(1))[0])(net)))
    weight, bias = float(net.weight), float(net.bias)
    step(net, opt)
    assert float(net.bias) == bias
    step(net.unfreeze(), opt)
    np.testing.assert_allclose([float(net.weight), float(net.bias)], [weight - 1, bias - 0.5], atol=1e-6)


def test_a_whole_run_inside_one_call_starts_afresh_each_time():
    @plait.jit
    def descend(start):
        p, opt = plait.Parameter(start), optim.Adam(0.1)
        plait.scan(lambda *_: (opt.update(p, 2 * p), None), None, length=5)
        return p.value

    p, opt = plait.Parameter(START), optim.Adam(0.1)
    for _ in range(5):
        opt.update(p, 2 * p)
    for _ in range(4):
        np.testing.assert_allclose(descend(START), p, rtol=1e-12)


def test_half_precision_parameters_have_wider_moments():
    # The square of this gradient, and Adam's epsilon, are both 0 in float16.
    got = path(optim.Adam(0.125), [[1e-4]], start=np.ones(1, np.float16))
    assert got.dtype == np.float16 and got[0] == [0.875]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: optim.AdamW({"w": plait.Parameter([1.0])}), "lr must be a number"),
        (lambda: optim.SGD(float("nan")), "lr must be a number"),
        (lambda: optim.Adam(betas=(0.9, 1)), "below 1"),
        (lambda: optim.SGD(nesterov=True), "needs momentum"),
        (lambda: optim.SGD(accumulate=0), "accumulate must be"),
        (lambda: optim.SequentialLR([optim.StepLR(1)], [2]), "one more schedule"),
        (lambda: optim.SGD().update({"w": np.ones(1)}, {"w": np.ones(1)}), "ndarray at 'w'"),
        (lambda: optim.SequentialLR(optim.StepLR(1), []), "a list of schedules"),
        (lambda: path(optim.SGD(schedule=lambda lr, _: lr * START), [START]), "one rate"),
        (lambda: optim.SGD().state_dict("net"), "modules and Parameters"),
        (lambda: optim.SGD().load_state_dict(plait.nn.ReLU(), "state.npz"), "what state_dict gave"),
        (lambda: optim.SGD().update({}, {}), "frozen"),
        (lambda: optim.SGD().update({"w": plait.Parameter([1.0])}, {"v": 1}), "(?s)'w' has no.*'v' is no"),
        (
            lambda: optim.SGD().update({"w": plait.Parameter([1.0, 2.0])}, {"w": np.ones(1)}),
            r"'w' must be a float32\[2",
        ),
    ],
)
def test_mistakes(mistake, words):
    with pytest.raises(plait.Error, match=words):
        mistake()


@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.Adam(betas=(0.5, 0.5)),
        lambda: optim.SGD(momentum=0.75),
        lambda: optim.RMSprop(alpha=0.75, momentum=0.75, centered=True),
    ],
)
def test_moments_fade_to_zero_and_not_to_subnormal_numbers(make):
    p, opt = plait.Parameter(np.ones(1, np.float32)), make()
    step = plait.jit(lambda g: opt.update(p, g))
    for gradient in [1, *[0] * 400]:
        step(np.array([gradient], np.float32))
    moments = [x for x in opt.state_dict(p).values() if x.shape == (1,)]
    assert moments and not np.any(moments)


def test_a_variance_that_has_faded_is_not_negative():
    steps = path(optim.RMSprop(alpha=0.5, centered=True), np.full((9, 1), 5e-20), start=np.ones(1, np.float32))
    assert (steps == 1).all()


def test_lowering_accumulate_still_gives_the_mean(run):
    p, opt = plait.Parameter([0.0]), optim.SGD(1.0, accumulate=4)
    step = run(lambda opt: opt.update(p, np.ones(1)))
    for opt.accumulate in (4, 4, 4, 2):
        step(opt)
    assert np.array(p) == [-1]


def test_a_parameter_in_two_modules_moves_by_its_whole_gradient(run):
    first, second, opt = plait.nn.Module(), plait.nn.Module(), optim.SGD(1.0)
    first.w = second.w = plait.Parameter([0.0])
    gradient = plait.grad(lambda pair: plait.sum(pair[0].w + 2 * pair[1].w))
    run(lambda: opt.update((first, second), gradient((first, second))))()
    assert np.array(first.w) == [-3]
