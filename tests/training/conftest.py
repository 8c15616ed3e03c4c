import pytest


@pytest.fixture(scope="session")
def cache_folder(tmp_path_factory):
    return str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cache(cache_folder, monkeypatch):
    """Many runs, and the processes that they start, compile the same step."""
    monkeypatch.setenv("PLAIT_CACHE_DIR", cache_folder)
