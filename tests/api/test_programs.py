"""A sample of the random programs. `python tests/support/programs.py` runs them all."""

import programs
import pytest


@pytest.mark.parametrize("seed", range(48))
def test_a_program_gives_what_plain_python_does_or_an_error(seed):
    assert programs.check_seed(seed) in ("agreed", "refused")


def test_a_lost_derivative_is_noticed(monkeypatch):
    monkeypatch.setattr(programs, "source_of", lambda seed: LOSING)
    with pytest.raises(AssertionError, match="the slope"):
        programs.check_seed(programs.MODES.index(("grad",)))


LOSING = """
def f(x, s, n):
    return x * plait.stop_gradient(x)
def between(i):
    pass
"""
