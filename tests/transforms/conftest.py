import logging

import pytest

import plait


@pytest.fixture(params=["interpreted", "compiled"])
def run(request):
    """Wraps a function in `jit`, or leaves it to the interpreter."""
    return plait.jit if request.param == "compiled" else lambda function: function


@pytest.fixture
def compilations(caplog):
    caplog.set_level(logging.INFO, "plait.compile")
    caplog.set_level(logging.DEBUG, "plait.jit")
    return lambda: sum(record.name == "plait.compile" for record in caplog.records)
