"""Each job finds its database session as the project set it up, whatever earlier jobs ran."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress

import pytest
from asgiref.sync import sync_to_async
from django.db import Error, connection, connections, transaction
from django.db.models import CharField, Func

from queuety.worker.running.connections import HandlerConnections
from tests.support import servers, trail
from tests.support.driving import all_completed, flow, is_mysql, only_on, state, with_row_locks
from tests.support.models import Write
from tests.support.processes import ROOT, database_settings

#: For each database: what the project's receiver runs, and what reads that and its OPTIONS.
RECEIVED = {
    "postgresql": "SET app.region = 'eu'",
    "mysql": "SET @region = 'eu'",
    "sqlite": "CREATE TEMP TABLE region AS SELECT 'eu' AS name",
}
OPTIONS = {
    "postgresql": {"application_name": "shop"},
    "mysql": {"init_command": "SET @shop = 'shop'"},
    "sqlite": {"init_command": "PRAGMA journal_mode=WAL; PRAGMA cache_size = 77"},
}
LOOK = {
    "postgresql": "SELECT NULLIF(current_setting('app.tenant', true), ''), "
    "current_setting('app.region'), current_setting('application_name') = 'shop' "
    "FROM support_write",
    # Only MySQL runs the first comment, and only MariaDB the second.
    "mysql": "SELECT @tenant, @region, @shop = 'shop' AND 'READ-COMMITTED' = "
    "/*!80000 @@transaction_isolation */ /*M! @@tx_isolation */",
    "sqlite": "SELECT (SELECT name FROM sqlite_temp_master WHERE name = 'tenant'), "
    "(SELECT name FROM region), (SELECT * FROM pragma_cache_size) = 77",
}
ENTER_TENANT = {
    "postgresql": "CREATE FUNCTION enter_tenant() RETURNS text LANGUAGE sql AS $$ SELECT "
    "set_config('app.region', 'us', false); SELECT set_config('app.tenant', 'acme', false) $$",
    "mysql": "CREATE FUNCTION enter_tenant() RETURNS TEXT NO SQL "
    "BEGIN SET @tenant = 'acme', @region = 'us', @shop = ''; RETURN ''; END",
}
SESSION_ID = {"postgresql": "SELECT pg_backend_pid()", "mysql": "SELECT CONNECTION_ID()"}


def run(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return list(cursor.fetchone()) if cursor.description else None


def set_up(connection, **kwargs):
    with connection.cursor() as cursor:
        cursor.execute(RECEIVED[connection.vendor])


@pytest.fixture
def project(workers, tmp_path):
    """Runs a worker whose project has a receiver, and a function that enters a tenant."""
    script = tmp_path / "manage.py"
    script.write_text(
        "import sys, django\n"
        "from django.core.management import execute_from_command_line\n"
        "django.setup()\n"
        "from django.db.backends.signals import connection_created\n"
        f"from {__name__} import set_up\n"
        "connection_created.connect(set_up)\n"
        "execute_from_command_line(sys.argv)\n"
    )

    def work(*flags, **options):
        given = database_settings()
        given["OPTIONS"] |= OPTIONS[connection.vendor] | options
        path = {"PYTHONPATH": f"{os.environ.get('PYTHONPATH', '')}:{ROOT}"}
        databases = {"DATABASES": {"default": given}}
        worker = workers.start(*flags, settings=databases, script=script, env=path)
        assert worker.wait() == 0, worker.output

    Write.objects.create(workflow_id=0)
    if sql := ENTER_TENANT.get(connection.vendor):
        run(sql)
    yield work
    if sql:
        run("DROP FUNCTION enter_tenant")


def look(state):
    trail.leave("looked", saw=run(LOOK[connection.vendor]))


def look_and_enter(state):
    if state.get("fails_first"):
        with suppress(Error), ExitStack() as stack:
            if state["fails_first"] == "in a transaction":
                stack.enter_context(transaction.atomic())
            run("SELECT nothing" if state["fails_first"] != "to parse" else "SELEC")
    look(state)
    if connection.vendor == "sqlite":
        run("UPDATE region SET name = 'us'")
        connection.connection.execute("CREATE TABLE temp.tenant (name)")
    else:
        Write.objects.values_list(Func(function="enter_tenant", output_field=CharField())).get()


async def look_and_enter_from_a_loop(state):
    await sync_to_async(look_and_enter)(state)


async def look_and_enter_on_any_thread(state):
    await asyncio.to_thread(look_and_enter, state)


def what_jobs_saw():
    return [entry.saw for entry in trail.read("looked")]


@pytest.mark.parametrize("mode", ["worker", "once", "pool", "server_side_binding", "pgbouncer"])
def test_each_job_has_the_projects_settings_and_none_of_an_earlier_job(project, mode):
    if mode not in ("worker", "once") and connection.vendor != "postgresql":
        pytest.skip("only PostgreSQL has this")
    failures = [{"fails_first": how} for how in ("to run", "to parse", "in a transaction")]
    for options in ({}, {"timeout": 60}):
        flow(look_and_enter, max_attempts=1, **options).dispatch_many([{}] * 3 + failures)
    flow(look_and_enter, max_attempts=1, atomic=True).dispatch_many([{}] * 4)
    for handler in (look_and_enter_from_a_loop, look_and_enter_on_any_thread):
        flow(handler, max_attempts=1).dispatch_many([{}] * 4)
    with ExitStack() as stack:
        if mode == "pgbouncer":
            pooler = stack.enter_context(servers.PgBouncer())
            stack.enter_context(servers.connected_to(pooler.settings))
        options = {mode: True} if mode in ("pool", "server_side_binding") else {}
        project(*(["--once"] if mode == "once" else ["--drain", "--threads", 1]), **options)
    assert (all_completed(), what_jobs_saw()) == (True, [[None, "eu", True]] * 24)


async def enter_through_the_orm(state):
    entering = Func(function="enter_tenant", output_field=CharField())
    await Write.objects.values_list(entering).aget()


async def keep_a_setting_across_awaits(state):
    await sync_to_async(run)("SELECT enter_tenant() FROM support_write")
    await asyncio.sleep(0.05)
    return {"saw": await sync_to_async(run)(LOOK[connection.vendor])}


async def look_from_a_loop(state):
    await asyncio.sleep(0.01)
    await sync_to_async(look)(state)


@with_row_locks
def test_async_handlers_that_overlap_keep_their_own_settings_and_see_no_others(project, request):
    keeper = flow(keep_a_setting_across_awaits).dispatch()
    for _ in range(5):
        flow(enter_through_the_orm).dispatch()
        flow(look_from_a_loop).dispatch()
    project("--drain")
    assert what_jobs_saw() == [[None, "eu", True]] * 5
    assert request.config.getoption("pooler") or state(keeper)["saw"][0] == "acme"


def leave_things_behind(state):
    trail.leave("session", id=run(f"/* a comment */ {SESSION_ID[connection.vendor]}"))
    run("CREATE TEMPORARY TABLE scratch (n int)")
    if connection.vendor == "postgresql":
        run("PREPARE mine AS SELECT 1; DECLARE mine CURSOR WITH HOLD FOR SELECT 1")
        assert run("SELECT COUNT(*) FROM pg_locks WHERE pid = pg_backend_pid() AND objid = 7") == [
            0
        ]
        run("SELECT pg_advisory_lock(7)")
    else:
        assert run("SELECT IS_FREE_LOCK(DATABASE()), GET_LOCK(DATABASE(), 0)") == [1, 1]


def dispatch_others(state):
    for _ in range(3):
        flow(vacuum).dispatch()
    if connection.vendor == "postgresql":  # It would have stopped if a reset had dropped any.
        assert run("SELECT COUNT(*) FROM pg_prepared_statements") == [1]


def vacuum(state):
    run("VACUUM support_write" if connection.vendor == "postgresql" else "SELECT 1")


@with_row_locks
def test_a_session_is_reset_without_a_new_connection(workers, request):
    if request.config.getoption("pooler"):
        pytest.skip("a pooler chooses the session")
    steps = flow()
    for _ in range(3):
        steps = steps.then(leave_things_behind, max_attempts=1).then(vacuum, max_attempts=1)
    steps.dispatch_many([{}] * 3)
    steps = steps.then(dispatch_others)  # The connection then has queuety's prepared statements.
    for _ in range(4):
        steps = steps.then(leave_things_behind, max_attempts=1, atomic=True)
    steps.dispatch_many([{}] * 3)
    workers.drain("--threads", 1)
    assert all_completed()
    # There is a second only after a second of idleness.
    assert len({entry.id[0] for entry in trail.read("session")}) <= 2


@only_on("postgresql")
@pytest.mark.parametrize(("block", "needed"), [(nullcontext, 1), (transaction.atomic, 2)])
def test_the_reset_costs_a_quick_job_no_round_trip(
    transactional_db, block, needed, request, monkeypatch, tmp_path
):
    if request.config.getoption("pooler"):
        pytest.skip("behind a pooler, a job ends with a reset of its own")
    monkeypatch.setattr("queuety.worker.running.connections.QUICK_SECONDS", 600)

    def run_jobs(own, count):
        for _ in range(count):
            own.begin("write")
            with block():
                Write.objects.create(workflow_id=0)
            own.clean_up()

    def trace_jobs():
        own = HandlerConnections.for_this_thread()
        run_jobs(own, 2)
        with (tmp_path / "trace").open("w") as file:
            connection.connection.pgconn.trace(os.dup(file.fileno()))
            run_jobs(own, 10)
            connection.connection.pgconn.untrace()
        own.close()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(trace_jobs).result()
    trace = (tmp_path / "trace").read_text()
    assert (trace.count("RESET ALL"), trace.count("\tReadyForQuery\t")) == (10, 10 * needed)


def look_at_the_role_and_take_another(state):
    trail.leave("looked", saw=run("SELECT CURRENT_ROLE()")[0])
    run("SET ROLE auditor")


@only_on("mysql")
def test_a_role_that_a_job_takes_on_mysql_is_not_passed_on(own_server, workers):
    run("CREATE ROLE auditor")
    run("CREATE ROLE `shop's`")
    run("GRANT auditor, `shop's` TO CURRENT_USER" if is_mysql() else "DO 0")
    drivers = {"DJANGO_SETTINGS_MODULE": "tests.projects.driver_settings"}
    for default_role, with_pymysql in [("NONE", ""), ("`shop's`", "1")]:
        run(f"SET DEFAULT ROLE {default_role}" + " TO root@localhost" * is_mysql())
        flow(look_at_the_role_and_take_another).dispatch_many([{}] * 3)
        env = drivers | {"QUEUETY_TEST_PYMYSQL": with_pymysql}
        assert workers.start("--drain", "--threads", 1, env=env).wait() == 0
    no_role, shops = ("NONE", "`shop's`@`%`") if is_mysql() else (None, "shop's")
    assert what_jobs_saw() == [no_role] * 3 + [shops] * 3


def begin_with_sql():
    run("BEGIN")


def begin_on_the_driver():
    connection.connection.begin()


def turn_the_drivers_autocommit_off():
    connection.connection.autocommit(False)


@only_on("mysql")
@pytest.mark.parametrize(
    "begin", [None, begin_with_sql, begin_on_the_driver, turn_the_drivers_autocommit_off]
)
def test_mysql_is_asked_for_an_open_transaction_unless_only_the_orm_has_run(
    transactional_db, begin
):
    def run_job():
        own = HandlerConnections.for_this_thread()
        Write.objects.count()
        if begin:
            begin()
        Write.objects.create(workflow_id=0)
        asked = []
        with connection.execute_wrapper(lambda run, *args: asked.append(args[0]) or run(*args)):
            left_open = own.clean_up()
        own.close()
        return left_open, len(asked)

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(run_job).result() == ((True, 1) if begin else (False, 0))
    assert Write.objects.count() == (0 if begin else 1)


def look_at_the_query_log(state):
    trail.leave("logged", count=len(connection.queries))
    Write.objects.count()


async def look_at_the_query_log_from_a_loop(state):
    await sync_to_async(look_at_the_query_log)(state)


async def replace_the_connection(state):
    def replace():
        connections["default"] = other = connections.create_connection("default")
        other.settings_dict = other.settings_dict | {"NAME": "/no/such/database"}

    await sync_to_async(replace)()


async def leave_a_loop_running(state):
    await sync_to_async(lambda: asyncio._set_running_loop(asyncio.new_event_loop()))()


def test_async_handlers_get_the_same_clean_up_as_sync_ones(workers):
    steps = [replace_the_connection, leave_a_loop_running, look_at_the_query_log]
    flow(*steps, *[look_at_the_query_log_from_a_loop] * 4, max_attempts=1).dispatch()
    workers.drain(settings={"DEBUG": True})
    assert (all_completed(), [entry.count for entry in trail.read("logged")]) == (True, [0] * 5)


@only_on("postgresql")
@pytest.mark.parametrize("first", ["SELECT 1", "SELECT 1 / 0", "SELEC", "VACUUM"])
def test_a_transaction_that_begins_with_the_reset_is_still_rolled_back(transactional_db, first):
    def run_job(own):
        own.begin("write")
        with suppress(Error, ZeroDivisionError), transaction.atomic():
            run(first)
            Write.objects.create(workflow_id=0)
            raise ZeroDivisionError
        Write.objects.create(workflow_id=1)
        assert not own.clean_up()

    def run_jobs():
        own = HandlerConnections.for_this_thread()
        for _ in range(4):
            run_job(own)
        own.close()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(run_jobs).result()
    assert [write.workflow_id for write in Write.objects.all()] == [1] * 4
