import pytest

import plait


@pytest.fixture(params=["interpreted", "compiled"])
def run(request):
    """Wraps a function in `jit`, or leaves it to the interpreter."""
    return plait.jit if request.param == "compiled" else lambda function: function
