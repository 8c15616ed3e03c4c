"""Under jit, variables are updated in their own memory, and nobody can tell."""

import copy
import logging
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait


def variables():
    return [plait.Variable(x) for x in np.random.default_rng(0).standard_normal((3, 40, 40), np.float32) / 4]


def momentum(a, b, c, i):
    b.value = 0.9 * b + a @ c
    c.value = c * c * 0.1 + b
    a.value = a - 0.1 * b / (1 + abs(c))


def old_values(a, b, c, i):
    first, second = a.value, b.value
    a.value = first + 1
    b.value = second + first.mT
    return first @ second


def cache(a, b, c, i):
    a.value = a.value.at[:, i].set(c.value[:, :2])
    b.value = b.value.at[i].add((a @ c)[:2])
    return b @ c


def late_check(a, b, c, i):
    a.value = a * 0.5
    return (a @ b)[0, 0] + plait.take(c.value, i, axis=0)


def swap(a, b, c, i):
    a.value, b.value, c.value = b.value, a.value, c.value


def turn(a, b, c, i):
    a.value = a.value.mT
    b.value = b @ b * 0.625  # This keeps its scale, and so that of its rounding errors.
    c.value = c.value.at[i].set(c.value[::20] + 1)


def checked_after(a, b, c, i):
    a.value = a * 0.5
    return plait.take(b.value, i + (plait.sum(a) > 1e9), axis=0)


def looped(a, b, c, i):
    a.value, _ = plait.scan(lambda carry, row: (carry * 0.5 + row, None), a.value, b.value)


@pytest.mark.parametrize(
    ("step", "copies"),
    [
        (momentum, 0),
        (old_values, 0),
        (cache, 0),
        (late_check, 0),
        (swap, 1),
        (turn, 3),
        (checked_after, 1),
        (looped, 1),
    ],
)
def test_updates_in_place_equal_those_of_the_interpreter(step, copies, caplog):
    caplog.set_level(logging.INFO, "plait.compile")
    fast, state, reference, addresses = plait.jit(step), variables(), variables(), set()
    for turn in range(4):
        i = np.array([turn, 7])
        got, want = fast(*state, i), step(*reference, plait.asarray(i))
        assert got is want or np.allclose(got, want, atol=1e-4)
        addresses.add(state[0]._buffer.ctypes.data)
    assert len(addresses) == 1
    for got, want in zip(state, reference, strict=True):
        assert_allclose(got.value, want.value, rtol=1e-4, atol=1e-4)
    assert sum(record.args[0] for record in caplog.records if "in place" in record.msg) == copies


@pytest.mark.parametrize("step", [cache, late_check, checked_after])
def test_a_failed_call_changes_nothing(step):
    fast, state, reference = plait.jit(step), variables(), variables()
    for each in (state, reference):
        fast(*each, np.array([0, 1]))
    with pytest.raises(IndexError):
        fast(*state, np.array([0, 40]))
    for got, want in zip(state, reference, strict=True):
        assert_array_equal(got.value, want.value)


@pytest.mark.parametrize(
    "look",
    [
        lambda v: v.value,
        np.asarray,
        lambda v: v * 1,
        copy.copy,
        lambda v: pickle.loads(pickle.dumps(v)),
        lambda v: plait.vjp(lambda x: x * v, np.ones(3, np.float32))[0],
    ],
)
def test_what_has_been_seen_never_changes(look):
    counter = plait.Variable(np.zeros(3, np.float32))
    count = plait.jit(lambda: counter.__iadd__(1).value)
    results = [count(), count()]
    seen = look(counter)
    results += [count(), count()]
    assert_array_equal(np.asarray(seen), [2, 2, 2])
    assert [float(result[0]) for result in results] == [1, 2, 3, 4]


def test_other_functions_see_each_update():
    counter = plait.Variable(np.zeros(3, np.float32))
    count, read = plait.jit(lambda: counter.__iadd__(1) is None), plait.jit(lambda: counter * 2)
    model = plait.trace(lambda x: x * counter, x=plait.spec("float32", 3))
    for turn in range(1, 5):
        count(), count()
        assert float(read()[0]) == 4 * turn
        assert model.run({"x": np.ones(3)})["output"][0] == 2 * turn
