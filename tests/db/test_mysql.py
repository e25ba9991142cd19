"""What MySQL does in other ways than MariaDB. Both servers run these tests."""

import threading
import time

import pytest
from django.db import Error, connection, transaction

import queuety
from queuety.db import database, dedicated_database
from queuety.db.backends.base import Lock
from queuety.db.tables import WORKFLOWS
from queuety.models import Job
from tests.support import servers
from tests.support.driving import all_at_once, flow, in_thread, only_on, query, wait_until
from tests.support.handlers import count
from tests.support.jobs import echo

pytestmark = [only_on("mysql"), pytest.mark.django_db(transaction=True)]

keyed = echo.using(unique_key=lambda value: value)


@pytest.mark.parametrize("step", [1, 7])
def test_batches_that_are_inserted_at_once_each_learn_their_own_ids(step):
    def dispatch(thread):
        database().execute("SET auto_increment_increment = %s", [step])
        values = [f"{thread} {n}" for n in range(600)]
        return dict(zip(echo.dispatch_many({"value": v} for v in values), values, strict=True))

    told = {job: value for ids in all_at_once(4, dispatch) for job, value in ids.items()}
    stored = dict(Job.objects.values_list("id", "arguments"))
    assert told.keys() == stored.keys()
    assert all(f'"{value}"' in stored[job] for job, value in told.items())


@pytest.mark.parametrize("first_rolls_back", [False, True])
def test_batches_that_wait_for_an_uncommitted_key_neither_deadlock_nor_repeat_it(first_rolls_back):
    def dispatch():
        with transaction.atomic():
            return keyed.dispatch_many({"value": value} for value in "abc")

    waiting = (
        "SELECT COUNT(*) FROM information_schema.processlist WHERE db = DATABASE() "
        "AND id <> CONNECTION_ID() "
        "AND (state = 'User lock' OR info LIKE '%INSERT INTO queuety_uniquekey%')"
    )
    with transaction.atomic():
        first = keyed.dispatch("b")
        batches = [in_thread(dispatch) for _ in range(4)]
        wait_until(lambda: query(waiting) == 4)
        transaction.set_rollback(first_rolls_back)
    [ids] = {tuple(batch.result()) for batch in batches}
    assert (first in ids) is not first_rolls_back
    assert Job.objects.count() == 3


def test_an_engines_session_loses_its_locks_if_idle_in_a_transaction_and_only_then(settings):
    settings.QUEUETY = {"WORKER_TIMEOUT": 1}
    run, is_locked, is_over = flow(count).dispatch(), threading.Event(), threading.Event()

    def rest():
        db = dedicated_database()
        session = db.transact(lambda: db.fetch("SELECT CONNECTION_ID()"))
        is_over.wait()
        return db.fetch("SELECT CONNECTION_ID()") == session

    def freeze():
        db = dedicated_database()
        with pytest.raises(Error) as lost:
            db.transact(
                lambda: [db.get(WORKFLOWS, [run], Lock.WAIT), is_locked.set(), is_over.wait()]
            )
        return db.is_transient(lost.value)

    resting, frozen = in_thread(rest), in_thread(freeze)
    try:
        assert is_locked.wait(30)
        queuety.cancel_workflow(run)
        time.sleep(0.5)  # The resting session's timeout, if it had one, has now passed too.
    finally:
        is_over.set()
    assert frozen.result()
    assert resting.result()


def test_a_killed_session_and_a_statement_that_timed_out_are_outages():
    db, session = database(), query("SELECT CONNECTION_ID()")
    limit = "max_statement_time = 0.01" if db.is_mariadb else "max_execution_time = 10"
    flow(count).dispatch_many([{}] * 2)
    db.execute(f"SET {limit}")
    for sql in ("SELECT 1 FROM queuety_job WHERE SLEEP(5) = 0", f"KILL {session}"):
        with pytest.raises(Error) as raised:
            db.fetch(sql)
        assert db.is_transient(raised.value), raised.value
    db.disconnect()


def test_asking_for_an_open_transaction_leaves_a_read_only_session_as_it_was():
    options = {"init_command": "SET SESSION TRANSACTION READ ONLY"}
    with servers.connected_to({"OPTIONS": connection.settings_dict["OPTIONS"] | options}):
        assert not database().has_raw_transaction()
        with pytest.raises(Error, match="READ ONLY"):
            echo.dispatch(1)
