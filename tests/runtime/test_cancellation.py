"""Another thread stops a run."""

import threading

import numpy as np
import pytest

import plait
from plait.runtime.cancellation import Cancellation


def count_to(end):
    return plait.while_loop(lambda i: i < end, lambda i: i + 1, plait.asarray(np.int64(0)))


@pytest.mark.parametrize("device", ["cpu", "cuda:simulated"])
def test_a_loop_is_cancelled_and_its_code_lives(device):
    count, cancellation = plait.jit(count_to, device=device), Cancellation()
    assert int(count(np.array(3))) == 3
    threading.Timer(0.05, cancellation.cancel).start()
    with pytest.raises(plait.CancelledError), cancellation:
        count(np.array(2**47))
    assert int(count(np.array(5))) == 5
    cancellation.reset()
    with cancellation:
        assert int(count(np.array(7))) == 7


def test_a_run_without_loops_stops_before_a_long_kernel():
    square, x, cancellation = plait.jit(lambda x: x @ x), np.ones((512, 512), np.float32), Cancellation()
    cancellation.cancel()
    with pytest.raises(plait.CancelledError), cancellation:
        square(x)
    assert float(square(x)[0, 0]) == 512


def test_updates_in_place_are_never_left_half_done():
    a, b = (plait.Variable(np.ones((512, 512), np.float32)) for _ in range(2))

    @plait.jit
    def step():
        a.value, b.value = a.value + 1, b.value @ b.value

    (cancellation := Cancellation()).cancel()
    with cancellation:
        step()
    assert (float(a.value[0, 0]), float(b.value[0, 0])) == (2, 512)
