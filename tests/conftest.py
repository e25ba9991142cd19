import gc
import logging
import zlib
from contextlib import ExitStack
from unittest import mock

import freezegun.api
import pytest
from django.db import connection
from freezegun import freeze_time
from hypothesis import HealthCheck, settings

from queuety.schedules import declared
from queuety.testing import Simulator
from tests.support import handlers, servers, trail
from tests.support.driving import START
from tests.support.processes import Workers

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# At each freeze, freezegun looks for changes in thousands of modules by sorting and hashing the
# names in each. Counting the names finds a new import too, in a fraction of the time.
freezegun.api._get_module_attributes_hash = lambda module: (
    id(module),
    len(getattr(module, "__dict__", ())),
)


def pytest_addoption(parser):
    add = parser.addoption
    add("--pooler", action="store_true", help="Reach PostgreSQL through PgBouncer.")
    add("--long", action="store_true", help="Full-size chaos runs and outages.")
    add("--screenshots", metavar="FOLDER", help="Keep a picture of every admin page here.")
    add("--half", type=int, choices=(0, 1), help="Share most tests with a run on another server.")
    add("--seed", type=int, default=1, help="The seed of the chaos runs.")


#: These are about locks, plans, faults and the deadline rules, so `--half` keeps them all.
ON_EVERY_SERVER = (
    "tests/db/",
    "chaos",
    "test_upgrade.",
    "test_deadlines",
    "deadline_rules",
    "locked_deadlines",
    "outage",
    "race",
    "unique",
    "turns",
)


def pytest_collection_modifyitems(config, items):
    """With `--half`, leave to the other run every second test that is not about one database."""
    if (half := config.getoption("half")) is None:
        return
    items[:] = [
        item
        for item in items
        if item.get_closest_marker("skipif")
        or any(word in item.nodeid.partition("::")[0] for word in ON_EVERY_SERVER)
        or zlib.crc32(item.nodeid.encode()) % 2 == half
    ]


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection would visit all the modules and tests again.


def pytest_itemcollected(item):
    if {"workers", "browser"} & set(item.fixturenames):
        item.add_marker("slow")


@pytest.fixture(autouse=True)
def _trail_folder(tmp_path, monkeypatch):
    monkeypatch.setenv(trail.FOLDER, str(tmp_path))


@pytest.fixture(autouse=True)
def _queuety_logger(monkeypatch):
    monkeypatch.setattr(logging.getLogger("queuety"), "handlers", [])


@pytest.fixture(autouse=True)
def _own_schedules(request):
    keep = request.node.get_closest_marker("declared_schedules")
    with mock.patch.dict(declared.schedules, clear=not keep):
        yield


@pytest.fixture
def sim(db):
    with Simulator(START) as simulator:
        yield simulator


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


@pytest.fixture(scope="session")
def django_db_setup(django_db_setup, django_db_blocker, request):
    with ExitStack() as stack:
        if request.config.getoption("pooler"):
            with django_db_blocker.unblock():
                pooler = stack.enter_context(servers.PgBouncer())
                stack.enter_context(servers.connected_to(pooler.settings))
        yield


@pytest.fixture
def own_server(workers):
    """Moves the test and its workers to a server that it may kill."""
    kind = {"postgresql": servers.PostgreSQL, "mysql": servers.MySQL}[connection.vendor]
    with kind() as server, servers.connected_to(server.settings):
        migrate = workers.command("migrate", "--run-syncdb")
        assert migrate.wait() == 0
        yield server
        workers.end_all()
