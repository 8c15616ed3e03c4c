import gc
import logging
import os

import pytest

import plait

# Tests neither use nor fill the user's cache. Those of the cache give it a folder of their own.
os.environ["PLAIT_CACHE_DIR"] = ""


def pytest_collection_finish():
    """Else each full collection would go through all the thousands of tests."""
    gc.freeze()


@pytest.fixture(params=["interpreted", "compiled"])
def run(request):
    """Wraps a function in `jit`, or leaves it to the interpreter."""
    return plait.jit if request.param == "compiled" else lambda function: function


@pytest.fixture
def compilations(caplog):
    """A function that counts them so far. `caplog` also gets the reasons for which `jit` traced."""
    caplog.set_level(logging.INFO, "plait.compile")
    caplog.set_level(logging.DEBUG, "plait.jit")
    return lambda: sum(record.getMessage().startswith("compiled ") for record in caplog.records)


@pytest.fixture(autouse=True)
def seeded():
    """Initial weights and dropout do not depend on which tests ran before."""
    plait.random.seed(0)
