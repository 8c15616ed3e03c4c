"""`x[index]` and `x.at[index]` against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from plait.testing import check_grads

X = np.random.default_rng(0).uniform(-1, 1, (4, 5, 3))
MASK = X[:, :, 0] > 0
INDICES = [
    np.s_[1],
    np.s_[..., -1],
    np.s_[1:3, None, ::-2],
    np.s_[[3, 0, 0]],
    np.s_[:, [[1], [-1]], [0, 2]],
    np.s_[[1, 2], :, [0, -1]],
    np.s_[1, :, [0, 2]],
    np.s_[:, 1, [0, 2]],
    np.s_[:, [1, 2], ..., [0, 2]],
    np.s_[:, np.uint8([4, 1]), None, 0],
    np.s_[MASK],
    np.s_[MASK, 1:],
    np.s_[MASK, -1],
    np.s_[..., [True, False, True]],
    np.s_[:, True, [1, 2]],
    np.s_[False],
    np.s_[[]],
    np.s_[()],
]
UFUNCS = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}
every_index = pytest.mark.parametrize("index", INDICES, ids=lambda index: " ".join(str(index).split())[:40])


def changed(x, index, method, values):
    x = x.copy()
    if method == "set":
        x[index] = values
    else:
        UFUNCS[method].at(x, index, values)
    return x


def assert_same(got, want):
    np.testing.assert_allclose(np.asarray(got), want, rtol=1e-14, strict=True)


@every_index
def test_reading_and_changing(index, run):
    values = np.random.default_rng(1).uniform(-1, 1, X[index].shape)

    def function(x, values):
        x = plait.asarray(x)
        return x[index], x.at[index].set(values), x.at[index].add(values), x.at[index].max(0.25)

    read, set_, added, raised = run(function)(X, values)
    assert_same(read, X[index])
    assert_same(set_, changed(X, index, "set", values))
    assert_same(added, changed(X, index, "add", values))
    assert_same(raised, changed(X, index, "max", 0.25))


ITEMS = [0, -1, 2, None, ..., True, slice(None), slice(1, None), slice(None, None, -2), [0, 2], [[1], [0]]]
ITEMS += [np.array(1), MASK, MASK[0], MASK[:, 0], X[0] > 0]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(ITEMS), max_size=4).map(tuple), st.sampled_from(["set", *UFUNCS]))
def test_any_mixture_does_what_numpy_does(index, method):
    x = plait.asarray(X)
    try:
        want = X[index]
    except IndexError:
        with pytest.raises(plait.OutOfRangeError):
            x[index].compute()
        return
    assert_same(x[index], want)
    for values in (want * 2, 0.5):
        assert_same(getattr(x.at[index], method)(values), changed(X, index, method, values))


def test_traced_indices_serve_any_length():
    traces = []

    @plait.jit
    def function(x, i, rows):
        traces.append(x.shape)
        return x[i], x[rows, i], x[x > 0], x[i + plait.arange(2)], x.at[:, i].set(7), x.at[rows].multiply(2)

    for length, i in [(4, 1), (6, 0), (9, -2), (11, 2)]:
        x, rows = np.random.default_rng(length).normal(size=(length, 3)), np.array([1, -1, 1, 0, 2])
        want = [x[i], x[rows, i], x[x > 0], x[i + np.arange(2)]]
        want += [changed(x, np.s_[:, i], "set", 7), changed(x, rows, "multiply", 2)]
        for got, expected in zip(function(x, i, rows), want, strict=True):
            assert_same(got, expected)
    assert len(traces) == 2


def test_a_slice_bound_that_changes_is_compiled_in():
    function = plait.jit(lambda x, k: x[:k])
    assert [function(X, k).shape[0] for k in (1, 2, 3)] == [1, 2, 3]
    with pytest.raises(plait.TracingError, match="arange"):
        function(X, np.array(2))


def test_batched_indices_and_masks(run):
    rows = np.array([4, 0, 2, 2])
    picked, masked = run(plait.vmap(lambda x, i: (x.at[i].add(1)[i], x.at[x > 0].set(0))))(X, rows)
    assert_same(picked, X[np.arange(4), rows] + 1)
    assert_same(masked, np.minimum(X, 0))


@pytest.mark.parametrize("method", ["set", *UFUNCS])
def test_derivatives(method):
    def function(x, values):
        return getattr(x.at[[1, 1, 3], :, [0, 0, 2]], method)(values)[MASK] ** 2

    check_grads(function, (X, X[0].T * 0.9))


@pytest.mark.parametrize(
    "index", [4, [0, -5], (0, 0, 0, 0), (..., ...), 1.0, [0.5], "a", MASK.T, ([0, 1], [0, 1, 2])], ids=str
)
def test_a_bad_index_is_an_index_error(index, run):
    for function in (lambda x: x[index], lambda x: x.at[index].set(0)):
        with pytest.raises(plait.OutOfRangeError):
            run(function)(plait.asarray(X)).compute()


def test_assignment_points_to_at():
    with pytest.raises(plait.DTypeError, match=r"x\.at\[index\]\.set"):
        plait.zeros(3)[0] = 1


def test_a_fraction_is_not_cut_off_in_silence():
    with pytest.raises(plait.DTypeError, match="can hold the result"):
        plait.arange(3).at[1].multiply(0.5)
