import logging

import pytest


@pytest.fixture
def compilations(caplog):
    caplog.set_level(logging.INFO, "plait.compile")
    return lambda: sum(record.getMessage().startswith("compiled ") for record in caplog.records)
