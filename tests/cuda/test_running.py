"""Control flow, failures, and what stays on the device between calls."""

import copy
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from on_gpu import DEVICE, check, device

import plait
from plait import nn

X = np.random.default_rng(0).standard_normal((6, 5), np.float32)
LABELS = np.arange(6) % 3


on_device = partial(plait.jit, device=DEVICE)


@pytest.fixture
def traffic(monkeypatch):
    """The bytes of each upload, download, copy and new allocation, counted by kind and size."""
    seen = Counter()

    def count(name, size_of):
        original = getattr(device(), name)
        monkeypatch.setattr(device(), name, lambda *args: seen.update([(name, size_of(*args))]) or original(*args))

    count("upload", lambda address, array: array.nbytes)
    count("download", lambda array, address: array.nbytes)
    count("copy", lambda destination, source, size: size)
    count("_allocate", lambda size: size)
    return seen


def learner():
    plait.random.seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)), plait.optim.AdamW(1e-2)


def step(net, opt, x, labels):
    value, grads = plait.value_and_grad(lambda net: nn.cross_entropy(net(x), labels))(net)
    opt.update(net, grads)
    return value


def test_branches_and_loops():
    def function(x):
        def turn(carry, row):
            new = plait.cond(row[0] > 0, lambda: carry + row, lambda: carry * 0.5)
            return new, new.sum()

        doubled = plait.while_loop(lambda y: abs(y).sum() < 100, lambda y: y * 2 + 1, x[0])
        return [*plait.scan(turn, x[0], x[1:], reverse=True), doubled]

    check(function, X, symbolic=True, others=[[X[:1]], [X[:2] * 99], [np.tile(X, (2, 60))]])


def test_sizes_that_depend_on_data():
    def function(x):
        _, totals = plait.scan(lambda carry, row: (carry, plait.exp(row[row > 0]).sum()), x[0, 0], x)
        return [x[x > 0] * 2, *plait.nonzero(x < -1), totals]

    check(function, X, symbolic=True, others=[[X * 0], [np.tril(np.ones((9, 300), np.float32))]])


def test_callbacks_see_and_give_elements():
    assert_array_equal(on_device(lambda x: plait.callback(np.sort, x, x * 2) + 1)(X), np.sort(X * 2) + 1)


def test_the_first_bad_index_is_named_and_changes_nothing():
    total, calls = plait.Variable(np.zeros(4, np.float32)), plait.Variable(0)

    @on_device
    def count(indices):
        calls.value += 1
        total.value = total.at[indices].add(1)

    indices = np.arange(3000) % 4
    count(indices)
    with pytest.raises(IndexError, match="got 77"):
        count(np.concatenate([indices[:900], [77], indices[:99] - 9, indices[:2000] + 4]))
    count(indices)
    assert (int(calls), total.tolist()) == (2, [1500] * 4)


def test_sizes_that_disagree_are_refused():
    model = plait.trace(lambda a, b: a @ b, a=plait.spec("float32", 6, "k"), b=plait.spec("float32", "k", 6))
    with pytest.raises(plait.ShapeError):
        model.compile(device=DEVICE).run({"a": X, "b": X.T[:4]})


def test_too_little_memory_is_an_error_from_which_a_function_recovers():
    ones = on_device(lambda x: plait.ones(x.shape[1]), dynamic=True)
    with pytest.raises(plait.OutOfMemoryError, match=f"4,503,599,627,370,496 bytes, which {device().name} does not"):
        ones(np.empty((0, 1 << 50), np.int8))
    assert ones(np.empty((0, 3), np.int8)).tolist() == [1, 1, 1]


def test_a_steady_step_moves_only_its_batch_and_its_loss(traffic):
    compiled, (net, opt) = on_device(step), learner()
    for _ in range(4):
        traffic.clear()
        float(compiled(net, opt, X, LABELS))
    # The 8 bytes say that the labels are in range.
    assert traffic == {("upload", X.nbytes): 1, ("upload", LABELS.nbytes): 1, ("download", 8): 1, ("download", 4): 1}


def test_a_result_is_the_next_argument_where_it_lies(traffic):
    double = on_device(lambda x: x * 2)
    y = double(X)
    traffic.clear()
    y = double(double(y))
    assert {kind for kind, _ in traffic} <= {"_allocate"}
    assert_array_equal(y, X * 8)


def test_a_model_uploads_its_weights_once(traffic):
    net, _ = learner()
    model = plait.trace(net, x=plait.spec("float32", "batch", 5))
    compiled = model.compile(device=DEVICE)
    for _ in range(2):
        traffic.clear()
        output = compiled.run({"x": X})["output"]
    assert traffic == {("upload", X.nbytes): 1, ("download", output.nbytes): 1}
    assert_allclose(output, net(X), atol=1e-6)
    assert_allclose(on_device(model)(X), net(X), atol=1e-6)


def test_training_moves_between_the_cpu_and_the_device():
    here, there = plait.jit(step, threads=1), on_device(step)
    losses = [
        [float(each(*state, X, LABELS)) for each in steps]
        for state, steps in ((learner(), [step] * 7), (learner(), [there, there, here, there, step, there, here]))
    ]
    assert_allclose(*losses, rtol=1e-5)


def test_a_value_that_was_read_does_not_change_with_its_variable():
    counter = plait.Variable(np.zeros(3, np.float32))

    @on_device
    def advance():
        counter.value += 1

    values = [advance() or counter.value for _ in range(3)]
    assert [value.tolist() for value in values] == [[1] * 3, [2] * 3, [3] * 3]


def test_a_tensor_on_the_device_can_be_pickled_and_copied():
    y = on_device(lambda x: x * 2)(X)
    for twin in (pickle.loads(pickle.dumps(y)), copy.deepcopy(y)):
        assert_array_equal(twin, X * 2)


def test_threads_share_one_function():
    function = on_device(lambda x: nn.softmax(x @ x.T, -1) @ x)
    inputs = [X + n for n in np.arange(24, dtype=np.float32)]
    wanted = [np.asarray(function(x)) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(lambda x: np.asarray(function(x)), inputs)), wanted)


def test_bad_options_are_refused():
    with pytest.raises(plait.ArgumentError, match="but got 'gpu'"):
        plait.jit(abs, device="gpu")
    with pytest.raises(plait.ArgumentError, match="threads is for the CPU"):
        plait.jit(abs, device=DEVICE, threads=2)(X)
