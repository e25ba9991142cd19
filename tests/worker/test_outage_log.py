"""What two threads of one process log about the same outage."""

import logging
from types import SimpleNamespace

import pytest
from django.db import InterfaceError

from queuety.db import database
from queuety.engine.outage import Outage

LOST = InterfaceError("connection already closed")


@pytest.fixture
def pair(transactional_db, caplog):
    caplog.set_level(logging.INFO, "queuety.worker")
    reported = set()
    return [Outage(database(), reported=reported) for _ in range(2)]


def test_the_thread_that_noticed_first_reports_the_whole_outage(pair, monkeypatch, caplog):
    monkeypatch.setattr("queuety.engine.outage.time", time := SimpleNamespace(monotonic=lambda: 0))
    first, second = pair
    first.note_failure(LOST)
    time.monotonic = lambda: 60
    second.note_failure(LOST)
    first.end()
    second.end()
    assert caplog.messages[1:] == ["The database is back after 60.0 s."]


def test_a_thread_that_stays_disconnected_alone_says_so(pair, caplog):
    first, second = pair
    first.note_failure(LOST)
    second.note_failure(LOST)
    first.end()
    second.note_failure(LOST)
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO", "WARNING"]
