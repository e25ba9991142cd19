"""Waits and streams on committed rows, which the shared watcher answers."""

import asyncio
import os
import threading
import warnings
from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import OperationalError, connection, transaction
from django.utils import timezone

import queuety
from queuety.db import chunks, database
from queuety.following import watcher, watches
from queuety.models import Workflow
from tests.support import jobs, servers
from tests.support.driving import drain, in_thread, only_on, wait_until, with_row_locks
from tests.support.handlers import count_out

pytestmark = pytest.mark.django_db(transaction=True)

LINES = [f"{n}\n" for n in range(6)]
parked = queuety.workflow("parked").wait_for_signal("go").then(count_out)


def until_watched(count):
    def watched():
        return [w for each in watcher._watchers.values() for w in each._watches]

    wait_until(lambda: sum(not watch.answer.done() for watch in watched()) == count)


def follow(run):
    """Start a waiter and a viewer, and return their futures once both are waiting."""
    waiter = in_thread(queuety.wait_workflow, run, 60)
    viewer = in_thread(lambda: list(queuety.stream(run)))
    until_watched(2)
    return waiter, viewer


def finish(*runs):
    for run in runs:
        queuety.signal(run, "go")
    drain()


def assert_hears_of_the_end(run, waiter, viewer):
    finish(run)
    assert (waiter.result(40).status, viewer.result(40)) == ("completed", LINES)


def test_a_wait_gives_the_run_as_it_stands_at_the_timeout_in_the_callers_zone():
    run = parked.dispatch()
    with timezone.override(ZoneInfo("Asia/Kathmandu")):
        snapshot = queuety.wait_workflow(run, timedelta(milliseconds=30))
        assert snapshot == queuety.workflow_status(run)
    assert snapshot.reason != queuety.workflow_status(run).reason


def test_many_waiters_and_viewers_each_get_their_own_answer(monkeypatch):
    monkeypatch.setattr(chunks, "PAGE", 4)
    monkeypatch.setattr(chunks, "CURSORS_AT_ONCE", 3)
    monkeypatch.setattr(watches, "SNAPSHOT_SECONDS", 0.001)
    runs = [parked.dispatch({"n": n}) for n in range(7)] * 2
    job = jobs.echo.dispatch("done")

    async def view(run, after):
        return [chunk async for chunk in queuety.astream(run, after)]

    async def everybody():
        waiters = asyncio.gather(*(queuety.await_workflow(run, 60) for run in runs))
        viewers = asyncio.gather(*(view(run, n % 3) for n, run in enumerate(runs)))
        together = asyncio.gather(waiters, viewers, queuety.await_job(job, 60))
        await asyncio.to_thread(until_watched, 29)
        await sync_to_async(finish)(*set(runs))
        return await together

    snapshots, streams, echoed = async_to_sync(everybody)()
    assert [(each.status, each.state["n"]) for each in snapshots] == [
        ("completed", n % 7) for n in range(14)
    ]
    assert snapshots[0].state is not snapshots[7].state
    assert (streams, echoed.result) == ([LINES[n % 3 :] for n in range(14)], "done")


def test_a_deleted_or_damaged_run_fails_only_those_who_follow_it():
    deleted, damaged, sound = (parked.dispatch() for _ in range(3))
    gone = follow(deleted)
    unreadable = in_thread(queuety.wait_workflow, damaged, 60)
    others = in_thread(queuety.wait_workflow, sound, 60)
    until_watched(4)
    Workflow.objects.filter(pk=deleted).delete()
    Workflow.objects.filter(pk=damaged).update(encoded_state="{", finished_at=timezone.now())
    assert [type(each.exception(40)) for each in gone] == [queuety.WorkflowNotFound] * 2
    assert isinstance(unreadable.exception(40), ValueError)
    queuety.cancel_workflow(sound)
    assert others.result(40).status == "cancelled"


def test_a_view_in_a_transaction_can_return_the_stream_of_what_it_has_dispatched():
    with transaction.atomic():
        chunks = queuety.stream(run := parked.dispatch())
    viewer = in_thread(list, chunks)
    until_watched(1)
    finish(run)
    assert viewer.result(40) == LINES


def test_the_thread_ends_when_nobody_waits_and_starts_again(monkeypatch):
    monkeypatch.setattr(watcher, "IDLE_SECONDS", 0.01)
    run = parked.dispatch()
    for _ in range(2):
        assert queuety.wait_workflow(run, 0).id == run
        wait_until(lambda: all(t.name != "queuety-watcher" for t in threading.enumerate()))
        assert watcher._watchers["default"]._db.connection.connection is None


@with_row_locks
def test_a_forked_process_has_its_own_watcher_and_leaves_its_parents_alone(caplog):
    run = parked.dispatch()
    waiter, viewer = follow(run)
    connection.close()
    with warnings.catch_warnings(action="ignore"):  # Python warns of a fork beside threads.
        child = os.fork()
    if not child:
        try:
            os._exit(int(queuety.wait_workflow(run, 0.03).id != run))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert_hears_of_the_end(run, waiter, viewer)
    assert "Waiting for the database" not in caplog.text


@pytest.mark.slow
@with_row_locks
def test_waits_last_through_an_outage_unless_their_timeout_comes_first(own_server, caplog):
    run = parked.dispatch()
    waiter, viewer = follow(run)
    own_server.crash()
    with pytest.raises(OperationalError):
        queuety.wait_workflow(run, 0.05)
    with pytest.raises(OperationalError):
        async_to_sync(queuety.astream(run).__anext__)()
    own_server.start()
    database().disconnect()
    assert_hears_of_the_end(run, waiter, viewer)
    assert caplog.text.count("Waiting for the database") == 1


@only_on("postgresql")
def test_a_wait_gives_up_if_the_database_does_not_answer(monkeypatch):
    monkeypatch.setattr(watcher, "MAX_LATENESS", 0.05)
    run = parked.dispatch()
    with transaction.atomic():
        database().execute("LOCK TABLE queuety_workflow")
        for wait in (queuety.wait_workflow, async_to_sync(queuety.await_workflow)):
            with pytest.raises(OperationalError, match="has not answered"):
                in_thread(wait, run, 0.01).result(40)


@only_on("postgresql")
def test_waits_work_behind_a_pooler():
    with servers.PgBouncer() as pooler, servers.connected_to(pooler.settings):
        run = parked.dispatch()
        assert_hears_of_the_end(run, *follow(run))
        watcher.stop_idle_watchers()
