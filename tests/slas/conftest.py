from datetime import timedelta

import pytest

import queuety
from queuety.worker.functions.cache import cache
from tests.functions.conftest import start, write  # noqa: F401


@pytest.fixture
def down(db, clock):
    """Lets hours pass while every worker is down."""
    yield lambda hours=0, **parts: clock.tick(timedelta(hours=hours, **parts))
    cache.clear()


def standing(run, name="reply"):
    """Its status, and the hours that it has used."""
    found = queuety.workflow_status(run).slas[name]
    return found.status.value, round(found.used / timedelta(hours=1), 3)
