import pytest


@pytest.fixture(autouse=True)
def quick_limits(monkeypatch):
    """No test depends on how fast the machine is."""
    monkeypatch.setattr("plait.backends.cpu.profile._SHAPE_READ", (64, 64))
    monkeypatch.setattr("plait.backends.cpu.profile._CALLS", 1)
