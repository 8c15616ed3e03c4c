"""Logging the compiler's steps, and stopping after some rewrites."""

import logging

import numpy as np
import pytest
from compiling import check

import plait
from plait import diagnostics, ops

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture
def limit():
    yield diagnostics.rewrite_limit.set
    diagnostics.rewrite_limit.set(None)


def several_rewrites(x):
    return ops.softmax((x.mT**2 / 4).mT.reshape((6, 4)).reshape((2, 12)) * 1, -1) @ x.reshape((12, 2))


@pytest.mark.parametrize(
    ("level", "steps"), [(logging.WARNING, 0), (logging.INFO, 1), (logging.DEBUG, 2), (5, 3), (1, 4)]
)
def test_one_level_climbs_to_assembly_whatever_the_cache_holds(level, steps, caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("plait.cache.store.SECONDS_WORTH_KEEPING", 0)
    plait.jit(several_rewrites, threads=1)(X)
    assert list(tmp_path.iterdir())
    caplog.set_level(level, "plait")
    plait.jit(several_rewrites, threads=1)(X)
    said = [words in caplog.text for words in ("fusing took", "small_power rewrote a pow at", "define ", ".globl")]
    assert said == [True] * steps + [False] * (4 - steps)


def test_a_program_that_logs_everything_keeps_its_cache(caplog):
    caplog.set_level(logging.DEBUG)
    assert not diagnostics.is_watched()


def test_the_code_is_right_after_any_number_of_rewrites(limit, caplog):
    caplog.set_level(logging.DEBUG, "plait.rewrite")

    def numbered():
        caplog.clear()
        check(several_rewrites, X, threads=1)
        return {message for message in caplog.messages if "(number" in message}

    every = numbered()
    assert len(every) > 4 and f"made {len(every)} optional rewrites" in caplog.text
    for count in range(len(every)):
        limit(count)
        made = numbered()
        assert len(made) == count and made < every
