"""The drivers, and the options for them, that projects have in DATABASES."""

import os
from contextlib import contextmanager

import pytest
from django.db import connection
from django.utils.module_loading import import_string

import queuety
from queuety.db import database, dedicated_database
from tests.support import handlers, jobs
from tests.support.driving import (
    drain,
    flow,
    in_thread,
    is_mysql,
    job_state,
    only_on,
    state,
    status,
)
from tests.support.processes import database_settings
from tests.support.servers import connected_to

DRIVER_SETTINGS = {"DJANGO_SETTINGS_MODULE": "tests.projects.driver_settings"}
INIT_COMMAND = "SET sql_mode = 'STRICT_ALL_TABLES'"


@contextmanager
def work_of_several_kinds():
    """Dispatch it, and check after the block that all of it was done."""
    runs = flow(handlers.count).then(handlers.write, atomic=True).dispatch_many([{"x": "5%"}] * 3)
    keyed = flow(handlers.count).dispatch(idempotency_key="key")
    waiting = queuety.workflow("w").wait_for_input().then(handlers.count).dispatch()
    queuety.submit_input(waiting)
    limited = [jobs.for_tenant.dispatch(number) for number in range(2)]
    yield
    assert [state(run) for run in runs] == [{"x": "5%", "n": 2}] * 3
    assert {*map(status, [*runs, keyed, waiting]), *map(job_state, limited)} == {"completed"}


def with_options(options):
    return connected_to({"OPTIONS": connection.settings_dict["OPTIONS"] | options})


def drain_with_a_worker(workers, options, **env):
    given = database_settings(OPTIONS=connection.settings_dict["OPTIONS"] | options)
    worker = workers.start(
        "--drain", settings={"DATABASES": {"default": given}}, env=DRIVER_SETTINGS | env
    )
    assert (worker.wait(30), "Error" in worker.output) == (0, False)


@only_on("mysql")
def test_a_worker_runs_under_pymysql_with_an_init_command(workers):
    with work_of_several_kinds():
        drain_with_a_worker(workers, {"init_command": INIT_COMMAND}, QUEUETY_TEST_PYMYSQL="1")


@only_on("mysql")
@pytest.mark.parametrize("source", ["OPTIONS", "option file"])
def test_the_engines_connection_has_the_init_command_and_its_own_timeout(
    transactional_db, settings, tmp_path, source
):
    def read_before_and_after_reconnecting():
        db = dedicated_database()
        timeout = "wait_timeout" if is_mysql() else "idle_transaction_timeout"
        for _ in range(2):
            with db.transaction():
                assert db.fetch(f"SELECT @@sql_mode, @@{timeout}")[0] == expected
            db.disconnect()

    settings.QUEUETY, expected = {"WORKER_TIMEOUT": 17}, ("STRICT_ALL_TABLES", 17)
    (path := tmp_path / "my.cnf").write_text(f'[client]\ninit-command = "{INIT_COMMAND}"\n')
    given = (
        {"init_command": INIT_COMMAND} if source == "OPTIONS" else {"read_default_file": str(path)}
    )
    with with_options(given | {"multi_statements": False}):
        in_thread(read_before_and_after_reconnecting).result()


@only_on("postgresql")
@pytest.mark.parametrize(
    ("factory", "options"),
    [
        ("psycopg.Cursor", {}),
        ("psycopg.Cursor", {"prepare_threshold": 0}),
        ("psycopg.ClientCursor", {"server_side_binding": True}),
        (None, {"server_side_binding": True, "prepare_threshold": 0}),
    ],
)
def test_work_is_dispatched_and_run_however_psycopg_binds_parameters(
    transactional_db, factory, options
):
    cursor = {"cursor_factory": import_string(factory)} if factory else {}
    with with_options(options | cursor), work_of_several_kinds():
        drain()


@only_on("postgresql")
def test_the_engine_reads_committed_with_server_side_binding_whatever_the_default(transactional_db):
    options = {"options": "-c default_transaction_isolation=serializable"}
    with with_options(options | {"server_side_binding": True}):
        db = database()
        with db.batched_transaction():
            assert db.fetch("SHOW transaction_isolation") == [("read committed",)]


@pytest.fixture
def role(transactional_db):
    name = f"queuety_role_{os.getpid()}"
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE ROLE {name} IN ROLE pg_read_all_data, pg_write_all_data")
    yield name
    with connection.cursor() as cursor:
        cursor.execute(f"DROP ROLE {name}")


@only_on("postgresql")
def test_a_worker_runs_with_a_cursor_factory_prepared_statements_and_a_role(role, workers):
    options = {"prepare_threshold": 0, "assume_role": role}
    with work_of_several_kinds():
        drain_with_a_worker(workers, options, QUEUETY_TEST_CURSOR_FACTORY="psycopg.Cursor")
