import logging

import pytest


@pytest.fixture
def compilations(caplog):
    caplog.set_level(logging.INFO, "plait.compile")
    return lambda: sum(record.name == "plait.compile" for record in caplog.records)
