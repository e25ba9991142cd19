import logging
from datetime import UTC, datetime

import pytest
from freezegun import freeze_time
from hypothesis import HealthCheck, settings

from tests.support import handlers, trail
from tests.support.processes import Workers

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

START = datetime(2030, 1, 1, tzinfo=UTC)


def pytest_itemcollected(item):
    if "workers" in item.fixturenames:
        item.add_marker("processes")


@pytest.fixture(autouse=True)
def _trail_folder(tmp_path, monkeypatch):
    monkeypatch.setenv(trail.FOLDER, str(tmp_path))


@pytest.fixture(autouse=True)
def _queuety_logger(monkeypatch):
    monkeypatch.setattr(logging.getLogger("queuety"), "handlers", [])


@pytest.fixture
def clock():
    """A frozen clock that stands at START until `clock.tick(...)` moves it."""
    with freeze_time(START, real_asyncio=True, ignore=["_pytest.timing"]) as frozen:
        yield frozen


@pytest.fixture
def script(monkeypatch):
    """A decorator that makes a function the body of `handlers.scripted`."""
    return lambda function: monkeypatch.setattr(handlers, "script", function)


@pytest.fixture
def workers(transactional_db):
    workers = Workers()
    yield workers
    workers.end_all()
