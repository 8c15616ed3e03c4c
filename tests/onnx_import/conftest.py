import pytest
from onnx_helpers import PATHS


@pytest.fixture(params=PATHS)
def path(request):
    """The name of each way to run a model."""
    return request.param
