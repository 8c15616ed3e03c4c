"""A program that runs again on its folder: unchanged it resumes, and a change takes effect or is refused."""

import os
import random
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
import training_job as job

import plait
from plait import nn, optim

pytestmark = pytest.mark.usefixtures("cache")
XS = np.linspace(1, 2, 8, dtype=np.float32).reshape(8, 1)


def squares(net, x):
    return plait.mean(net(x) ** 2)


def network(activation=nn.Tanh, seed=0):
    plait.random.seed(seed)
    return nn.Sequential(nn.Linear(1, 1), activation())


def batches(xs=XS, size=4, **options):
    return plait.data.batches(xs, size, **{"shuffle": True} | options)


def run(folder, net=network, loss=squares, opt=None, data=None, **options):
    """`net` makes the network. Returns its weights and the history."""
    net = net()
    options = {"epochs": 2, "checkpoint": folder, "threads": 1} | options
    history = plait.fit(net, loss, opt or optim.SGD(0.1), batches() if data is None else data, **options)
    return job.bits(net), history


def epochs(result):
    return len(result[1].epochs["step"])


def stop_after(epoch):
    return lambda history: len(history.epochs["step"]) == epoch


def test_a_stopped_run_stays_stopped(tmp_path):
    stopped = run(tmp_path, epochs=5, after_epoch=stop_after(2))
    for asked in (5, 9, 2, 0):
        assert run(tmp_path, epochs=asked, after_epoch=stop_after(2)) == stopped and epochs(stopped) == 2
    with pytest.raises(plait.ArgumentError, match=r"differs from it in plait\.random\.seed"):
        run(tmp_path, lambda: network(seed=1), epochs=5, after_epoch=stop_after(2))
    assert run(tmp_path, epochs=5) == run(None, epochs=5)


def test_a_stopped_run_goes_on_with_another_rate(tmp_path):
    run(tmp_path, epochs=5, after_epoch=stop_after(2))
    assert epochs(run(tmp_path, opt=optim.SGD(0.01), epochs=5, after_epoch=stop_after(3))) == 3


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"opt": optim.SGD(0.5)}, r"lr \(was 0.1, is 0.5\)"),
        ({"opt": optim.SGD(0.1, weight_decay=0.5, clip_norm=1)}, "clip_norm .* and weight_decay"),
        ({"opt": optim.SGD(0.1, schedule=lambda lr, step: lr / 2)}, "the schedule"),
        ({"net": lambda: network().freeze("0.bias")}, "the frozen parameters"),
        ({"net": lambda: network(seed=1)}, "plait.random.seed"),
        ({"net": lambda: network(nn.Sigmoid)}, "the network's layers"),
        ({"loss": lambda net, x: plait.mean(net(x) ** 3)}, "the loss"),
        ({"data": batches(np.where(XS == 2, 3, XS))}, "the data"),
        ({"data": batches(size=2)}, "the data"),
        ({"data": batches(seed=1)}, "the data"),
        ({"data": [XS[:4], -XS[4:]]}, "the data"),
        ({"data": [XS]}, "the data"),
        ({"validation": [XS]}, "the validation data"),
        ({"epochs": 1}, "gone past epoch 1"),
    ],
)
def test_a_finished_run_is_not_returned_for_another(change, words, tmp_path):
    finished = run(tmp_path)
    with pytest.raises(plait.ArgumentError, match=f"(?s){words}.*another folder.*epochs=0"):
        run(tmp_path, **change)
    assert run(tmp_path) == run(tmp_path, **change | {"epochs": 0}) == finished


def test_a_function_is_known_by_what_it_computes(tmp_path):
    def weighted(factors):
        return lambda net, x: plait.mean(net(x) * factors)

    finished = run(tmp_path, loss=weighted(np.ones(99, np.float32)), opt=optim.SGD(schedule=optim.ExponentialLR(0.5)))
    same = {"loss": lambda m, x: plait.mean(m(x) * np.ones(99, np.float32))}
    assert run(tmp_path, opt=optim.SGD(schedule=lambda lr, step: lr * 0.5**step), **same) == finished
    with pytest.raises(plait.ArgumentError, match="the schedule and the loss"):
        run(tmp_path, loss=weighted(np.zeros(99, np.float32)), opt=optim.SGD(schedule=optim.ExponentialLR(0.9)))


@pytest.mark.parametrize("asked", [2, 3])
def test_another_rate_takes_effect_on_what_is_left(asked, tmp_path):
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, after_epoch=lambda history: not 1 / (2 - len(history.epochs["step"])))
    first = run(tmp_path, epochs=0)
    for _ in range(2):
        later = run(tmp_path, opt=optim.SGD(0), epochs=asked)
        assert later[0] == first[0] and (epochs(first), epochs(later)) == (1, asked)


def test_what_after_epoch_has_set_is_restored(tmp_path):
    def program(folder, asked, fatal_epoch=None):
        net, opt = network().freeze("0.bias"), optim.SGD(0.1)
        net.factor = 1.0

        def after_epoch(history):
            if (epoch := len(history.epochs["step"])) == fatal_epoch:
                raise KeyboardInterrupt
            opt.lr /= 2
            if epoch == 1:
                opt.weight_decay, net.factor = 0.5, 3.0
                net.unfreeze()

        options = {"epochs": asked, "after_epoch": after_epoch}
        first, again = (run(folder, lambda: net, scaled, opt, **options) for _ in range(2))
        assert first == again
        return first, float(opt.lr)

    def scaled(net, x):
        return net.factor * squares(net, x)

    with pytest.raises(KeyboardInterrupt):
        program(tmp_path, 3, fatal_epoch=2)
    assert program(tmp_path, 3) == program(tmp_path, 3) == program(tmp_path / "three", 3)
    assert program(tmp_path, 4) == program(tmp_path / "four", 4)


@pytest.mark.parametrize("fatal_call", [None, 2, 3, 4, 6])
def test_a_program_of_several_stages_resumes(fatal_call, tmp_path):
    def program(folder, fatal_call=None):
        net, opt, calls = network().freeze("0.bias"), optim.SGD(0.1), []

        def halve(history):
            calls.append(float(opt.lr))
            if len(calls) == fatal_call:
                raise KeyboardInterrupt
            opt.lr /= 2

        run(folder, lambda: net, opt=opt, after_epoch=halve)
        opt.lr /= 5
        run(folder, net.unfreeze, opt=opt, data=batches(-XS), epochs=4, after_epoch=halve)
        opt.lr = 0.1
        return run(folder, lambda: net, opt=opt, epochs=6, after_epoch=halve), calls

    whole, rates = program(tmp_path / "whole")
    assert rates == pytest.approx([0.1, 0.05, 0.005, 0.0025, 0.1, 0.05])
    with suppress(KeyboardInterrupt):
        program(tmp_path / "broken", fatal_call)
    assert program(tmp_path / "broken") == (whole, rates[fatal_call - 1 :] if fatal_call else [])


def test_the_same_objects_may_be_given_again(tmp_path):
    net, opt = network(), optim.SGD(0.1)

    def halve(history):
        opt.lr /= 2

    results = [run(tmp_path, lambda: net, opt=opt, epochs=asked, after_epoch=halve) for asked in (1, 1, 2, 2)]
    assert results[0] == results[1] != results[2] == results[3] and float(opt.lr) == 0.025
    opt = optim.SGD(0.1)
    run(tmp_path, opt=opt, epochs=3, after_epoch=halve)
    assert float(opt.lr) == 0.0125


class Shuffled:
    """The rows of an identity matrix, in the order that `permutation` gives. Only `left` batches arrive."""

    def __init__(self, permutation, left=-1):
        self.permutation, self.left, self.generator = permutation, left, np.random.default_rng()

    def __iter__(self):
        for pair in np.reshape(self.permutation(self), (-1, 2)):
            if not self.left:
                raise KeyboardInterrupt
            self.left -= 1
            yield np.eye(16, dtype=np.float32)[pair]


def counted(folder, data, epochs=2):
    """How often each example has been learnt from."""
    net = nn.Module()
    net.counts = plait.Parameter(plait.zeros(16))
    options = {"epochs": epochs, "checkpoint": folder, "checkpoint_every": 1, "threads": 1}
    plait.fit(net, lambda net, x: -plait.mean(x @ net.counts), optim.SGD(2), data, **options)
    return np.asarray(net.counts).tolist()


def beyond_reach(data):
    return np.random.default_rng().permutation(16)


@pytest.mark.parametrize("left", [3, 11])
@pytest.mark.parametrize(
    "permutation",
    [
        lambda data: np.random.permutation(16),
        lambda data: random.sample(range(16), 16),
        lambda data: data.generator.permutation(16),
        lambda data: np.asarray(plait.argsort(plait.random.uniform(plait.random.default.reserve(16), (16,)))),
        beyond_reach,
    ],
    ids=["numpy", "python", "own", "plait", "beyond reach"],
)
def test_shuffled_data_gives_each_example_once_an_epoch(permutation, left, tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt):
        counted(tmp_path, Shuffled(permutation, left))
    for _ in range(2):
        assert counted(tmp_path, Shuffled(permutation)) == [2] * 16
    assert ("starts again" in capsys.readouterr().err) == (permutation is beyond_reach)
    assert os.listdir(tmp_path) == ["checkpoint.safetensors"]


def test_a_sole_pass_over_a_stream_is_not_thrown_away(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        counted(tmp_path, Shuffled(beyond_reach, 5), epochs=1)
    with pytest.raises(plait.ArgumentError, match=r"(?s)does not repeat the 5 batches.*epochs=0"):
        counted(tmp_path, Shuffled(beyond_reach), epochs=1)
    assert sum(counted(tmp_path, [], epochs=0)) == 10


class Augmented:
    """A dataset that adds noise to its examples. Only `left` of them arrive."""

    def __init__(self, noise, left=-1):
        self.noise, self.left = noise, left

    def __len__(self):
        return len(XS)

    def __getitem__(self, index):
        if not self.left:
            raise KeyboardInterrupt
        self.left -= 1
        return XS[index] + self.noise()


def test_random_augmentation_resumes_bit_for_bit(tmp_path):
    def program(folder, left=-1):
        np.random.seed(0)
        return run(folder, data=batches(Augmented(np.random.rand, left)), checkpoint_every=1)

    with pytest.raises(KeyboardInterrupt):
        program(tmp_path / "broken", 13)
    assert program(tmp_path / "broken") == program(tmp_path / "broken") == program(tmp_path / "whole")


def test_another_batch_size_starts_the_epoch_again(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, data=batches(Augmented(int, 13)), checkpoint_every=1)
    assert run(tmp_path, data=batches(size=2))[1].steps["size"] == [4, 4, 2, 2, 2, 2]


def test_a_folder_serves_one_run_at_a_time(tmp_path):
    program = (
        "import plait, sys; plait.fit(plait.nn.Linear(1, 1), print, plait.optim.SGD(), [], checkpoint=sys.argv[1])"
    )
    seen = []

    def meanwhile(history):
        if len(history.epochs["step"]) == 2:
            with pytest.raises(plait.ArgumentError, match="another run is using"):
                run(tmp_path)
            seen.append(epochs(run(tmp_path, epochs=0)))
            other = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
            seen.append(other.stderr)

    run(tmp_path, after_epoch=meanwhile)
    assert seen[0] == 1 and "another run is using" in seen[1]
    assert epochs(run(tmp_path, epochs=3)) == 3
