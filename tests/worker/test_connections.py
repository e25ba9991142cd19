"""No handler gets a connection that another has changed or broken."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.management import call_command
from django.db import connection, connections, transaction

import queuety
from queuety.models import Job, LogEvent
from queuety.worker.running.connections import HandlerConnections
from tests.support import handlers, trail
from tests.support.driving import (
    PAST,
    all_completed,
    error,
    flow,
    in_thread,
    only_on,
    query,
    status,
    wait_until,
    with_row_locks,
)
from tests.support.handlers import write
from tests.support.models import Write
from tests.support.processes import database_settings
from tests.support.servers import drop_other_connections

SESSION_CHANGES = {
    "postgresql": [
        "SET search_path TO pg_catalog",
        "SET default_transaction_read_only = on",
        "SELECT set_config('search_path', 'pg_catalog', false)",
        "CREATE TEMP TABLE support_write (id serial, workflow_id bigint, step text)",
    ],
    "mysql": [
        "USE information_schema",
        "LOCK TABLES support_write READ",
        "SET SESSION TRANSACTION READ ONLY",
    ],
    "sqlite": [
        "PRAGMA query_only = 1",
        "CREATE TEMP TABLE support_write (id integer primary key, workflow_id, step)",
    ],
}


def change_the_session(state):
    with connection.cursor() as cursor:
        cursor.execute(state["sql"])


async def async_change_the_session(state):
    await sync_to_async(change_the_session)(state)


async def change_the_session_on_any_thread(state):
    await asyncio.to_thread(change_the_session, state)


def change_the_session_in_a_loop(state):
    asyncio.run(async_change_the_session(state))


async def async_write(state):
    await sync_to_async(write)(state)


async def write_on_any_thread(state):
    await sync_to_async(write, thread_sensitive=False)(state)


def write_in_a_loop(state):
    asyncio.run(async_write(state))


own_threads = ThreadPoolExecutor(1)


def write_on_a_thread_of_its_own(state):
    own_threads.submit(Write.objects.create, workflow_id=0).result()


@pytest.mark.parametrize("mode", ["worker", "once", "pool"])
def test_a_changed_session_is_not_passed_on(workers, mode, request):
    if request.config.getoption("pooler") or (mode == "pool" and connection.vendor != "postgresql"):
        pytest.skip("a pooler shares sessions by design, and only PostgreSQL has Django's pool")
    pairs = [
        (change_the_session, write, {}),
        (change_the_session, write, {"timeout": 60}),
        (async_change_the_session, async_write, {}),
        (change_the_session_on_any_thread, write_on_any_thread, {}),
        (change_the_session_in_a_loop, write_in_a_loop, {}),
    ]
    for change, follower, options in pairs:
        for sql in SESSION_CHANGES[connection.vendor]:
            built = flow(change, max_attempts=1, **options)
            built.dispatch({"sql": sql})
            flow(follower, max_attempts=1, **options).dispatch()
    pooled = database_settings(OPTIONS={"pool": {"min_size": 1, "max_size": 8}})
    given = {"DATABASES": {"default": pooled}} if mode == "pool" else {}
    flags = ["--once"] if mode == "once" else ["--drain", "--threads", 1]
    assert workers.start(*flags, settings=given).wait() == 0
    assert all_completed()
    assert Write.objects.count() == len(pairs) * len(SESSION_CHANGES[connection.vendor])


def note_the_connection(state):
    write(state)
    with transaction.atomic():
        Write.objects.filter(workflow_id=-1).update(step="")
    seen.append(connection.connection)
    trail.leave("connections", count=len(set(map(id, seen))))


seen = []


def test_plain_handlers_keep_using_one_connection(workers):
    flow(note_the_connection).then(note_the_connection, atomic=True).dispatch_many([{}] * 20)
    workers.drain("--threads", 1)
    assert trail.read("connections")[-1].count <= 2  # A second one only after a second of idleness.


async def be_careless(state):
    await sync_to_async(transaction.set_autocommit)(False)
    trail.leave("careless")
    while len(trail.steps()) < 50 and state["stays"]:
        await asyncio.sleep(0.02)
    if state["raises"]:
        raise ValueError("boom")
    await Write.objects.acreate(workflow_id=0, step="uncommitted")


@pytest.mark.parametrize(("stays", "raises"), [(False, True), (True, False)])
def test_an_async_handler_that_turns_autocommit_off_fails_alone(workers, stays, raises):
    careless = flow(be_careless, max_attempts=1).dispatch({"stays": stays, "raises": raises})
    workers.start()
    wait_until(lambda: trail.read("careless"))
    runs = flow(async_write, max_attempts=1).dispatch_many([{}] * 50)
    wait_until(lambda: not Job.objects.filter(finished_at=None).exists())
    assert sorted(Write.objects.values_list("workflow_id", flat=True)) == runs
    assert ("boom" if raises else "left a transaction open") in error(careless)


async def write_in_a_transaction(state):
    block = transaction.atomic()
    await sync_to_async(block.__enter__)()
    await Write.objects.acreate(workflow_id=0, step="kept" if state["keep"] else "undone")
    await asyncio.sleep(0.1)
    await sync_to_async(block.__exit__)(None if state["keep"] else ValueError, None, None)


def test_each_async_handler_has_its_own_transaction_across_awaits(workers):
    flow(write_in_a_transaction).dispatch_many([{"keep": n % 2} for n in range(6)])
    workers.drain()
    assert list(Write.objects.values_list("step", flat=True)) == ["kept"] * 3


async def hang_in_a_sync_call(state):
    await sync_to_async(handlers.read_a_silent_socket)(state)


@pytest.mark.any_database
def test_a_sync_call_that_hangs_does_not_stop_other_async_handlers_for_ever(workers):
    flow(hang_in_a_sync_call).dispatch()
    workers.start()
    wait_until(trail.steps)
    run = flow(async_write).dispatch()
    wait_until(lambda: status(run) == "completed")


@with_row_locks
def test_every_kind_of_thread_reconnects_after_its_session_has_ended(workers):
    kinds = (async_write, write_on_any_thread, write_in_a_loop, write_on_a_thread_of_its_own)
    workers.start()
    for _ in range(2):
        for handler in kinds:
            flow(handler, max_attempts=1).dispatch()
        flow(write, max_attempts=1, timeout=60).dispatch()
        wait_until(lambda: not Job.objects.filter(finished_at=None).exists())
        drop_other_connections()
    assert all_completed()


def write_without_committing():
    transaction.set_autocommit(False)
    write({})
    trail.leave("written")


def leave_a_write_open(state):
    write_without_committing()
    trail.wait_at_gate()


async def leave_an_async_write_open(state):
    await sync_to_async(write_without_committing)()
    await asyncio.to_thread(trail.wait_at_gate)
    if state["queries_again"]:
        await Write.objects.acount()


@with_row_locks
def test_a_write_that_was_left_open_and_lost_with_its_connection_fails_its_job(workers):
    runs = [flow(leave_a_write_open, max_attempts=1).dispatch()]
    states = [{"queries_again": again} for again in (False, True)]
    runs += flow(leave_an_async_write_open, max_attempts=1).dispatch_many(states)
    workers.start()
    wait_until(lambda: len(trail.read("written")) == 3)
    drop_other_connections()
    trail.open_gate()
    wait_until(lambda: not Job.objects.filter(finished_at=None).exists())
    assert ([status(run) for run in runs], Write.objects.count()) == (["failed"] * 3, 0)


def point_elsewhere(state):
    match state["how"]:
        case "directory":
            os.chdir("/")
        case "connection":
            connection.settings_dict["NAME"] = "elsewhere"
        case "settings":
            settings.DATABASES["default"]["NAME"] = "elsewhere"
        case "alias":
            other = connections.create_connection("default")
            other.settings_dict = other.settings_dict | {"NAME": "elsewhere"}
            connections["default"] = other
    connection.close()


def write_and_look(state):
    write(state)
    trail.leave("directory", path=os.getcwd())


@pytest.mark.parametrize("flags", [["--drain", "--threads", 1], ["--once"]])
def test_no_handler_changes_which_database_the_next_one_uses(workers, flags, tmp_path):
    for how in ("directory", "connection", "settings", "alias"):
        flow(point_elsewhere).dispatch({"how": how})
        flow(write_and_look, max_attempts=1).dispatch()
    given = database_settings()
    if connection.vendor == "sqlite":
        given["NAME"] = os.path.relpath(given["NAME"], tmp_path)
    worker = workers.start(*flags, settings={"DATABASES": {"default": given}}, cwd=tmp_path)
    assert (worker.wait(), all_completed(), Write.objects.count()) == (0, True, 4)
    assert trail.read("directory")[-1].path == str(tmp_path)


SLEEPS = {"postgresql": "pg_sleep(600) IS NULL", "mysql": "SLEEP(600)"}
RUNNING = {
    "postgresql": "SELECT COUNT(*) FROM pg_stat_activity WHERE state = 'active' "
    "AND datname = current_database() AND query LIKE 'UPDATE support_write%'",
    "mysql": "SELECT COUNT(*) FROM information_schema.processlist "
    "WHERE db = database() AND info LIKE 'UPDATE support_write%'",
}


def update_slowly(state):
    with connection.cursor() as cursor:
        cursor.execute(f"UPDATE support_write SET step = 'late' WHERE {SLEEPS[connection.vendor]}")


@with_row_locks
def test_the_statement_of_a_handler_that_times_out_is_stopped_on_the_server(workers):
    Write.objects.create(workflow_id=0)
    flow(update_slowly, timeout=0.5, max_attempts=1).dispatch()
    workers.drain()
    wait_until(lambda: query(RUNNING[connection.vendor]) == 0, seconds=3)
    assert Write.objects.get().step == ""


def report_progress_slowly(state):
    write(state)
    queuety.current().progress(1, 2)
    trail.wait_at_gate()


def above_read_committed():
    level = {"postgresql": 3, "mysql": "repeatable read"}[connection.vendor]
    return {"DATABASES": {"default": database_settings(OPTIONS={"isolation_level": level})}}


@with_row_locks
def test_an_atomic_step_that_reports_progress_runs_once_above_read_committed(workers, capsys):
    flow(report_progress_slowly, atomic=True).dispatch()
    workers.start(settings=above_read_committed())

    def is_shown():
        call_command("queuety", "job", "status", Job.objects.get().pk)
        return "1 of 2" in capsys.readouterr().out

    wait_until(is_shown)
    trail.open_gate()
    wait_until(all_completed)
    assert (len(trail.steps()), Write.objects.count()) == (1, 1)


def always_conflict(state):
    write(state)
    own_threads.submit(queuety.extend_deadline, queuety.current().workflow_id, 600).result()


@only_on("postgresql")
def test_an_atomic_step_that_always_conflicts_runs_out_of_attempts(workers):
    run = flow(always_conflict, atomic=True, max_attempts=2, backoff=0).dispatch()
    workers.drain(settings=above_read_committed())
    assert ("could not serialize" in error(run), len(trail.steps())) == (True, 22)
    assert LogEvent.objects.filter(event="attempt_failed").count() == 2


def query_and_hang(state):
    with transaction.atomic():
        Write.objects.exists()
        trail.leave("hanging")
        time.sleep(600)


def query_and_alert(state):
    Write.objects.exists()
    handlers.alert(state)


@only_on("postgresql")
def test_hooks_that_hang_do_not_use_up_the_pool_for_the_next(workers):
    late = flow().delay(600)
    late.on_deadline(query_and_hang).dispatch_many([{}] * 4, deadline=PAST)
    pooled = database_settings(OPTIONS={"pool": {"min_size": 1, "max_size": 4, "timeout": 1}})
    workers.start(settings={"DATABASES": {"default": pooled}}, DEADLINE_CHECK_INTERVAL=0.2)
    wait_until(lambda: len(trail.read("hanging")) == 4)
    fifth = late.on_deadline(query_and_alert).dispatch(deadline=PAST)
    wait_until(Job.objects.filter(workflow=fifth, finished_at__isnull=False).exists)
    assert trail.alerts() == [fifth]


def test_a_job_that_follows_at_once_replaces_a_driver_that_was_closed(transactional_db):
    def run_jobs():
        own = HandlerConnections.for_this_thread()
        for _ in range(3):
            for job in (Write.objects.count, lambda: connection.connection.close()):
                own.begin("quick")
                job()
                own.clean_up()
        return Write.objects.count()

    assert in_thread(run_jobs).result() == 0
