import logging

import pytest


@pytest.fixture
def compilations(caplog):
    caplog.set_level(logging.INFO, "plait.compile")
    return lambda: sum(record.getMessage().startswith("compiled ") for record in caplog.records)


@pytest.fixture(scope="session")
def cache_folder(tmp_path_factory):
    return str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cache(cache_folder, monkeypatch):
    """Many runs, and the processes that they start, compile the same step."""
    monkeypatch.setenv("PLAIT_CACHE_DIR", cache_folder)
