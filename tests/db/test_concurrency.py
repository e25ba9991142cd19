import pytest
from django.db import connection, transaction

import queuety
from queuety.models import Step, Workflow
from tests.support import trail
from tests.support.driving import (
    all_at_once,
    all_completed,
    flow,
    in_thread,
    only_on,
    status,
    wait_until,
    with_row_locks,
)
from tests.support.handlers import count, gated, write
from tests.support.jobs import echo
from tests.support.models import Write
from tests.support.processes import database_settings


@pytest.fixture(params=["read committed", "repeatable read"])
def isolation(request, transactional_db, monkeypatch):
    level = request.param
    if connection.vendor == "postgresql":
        level = {"read committed": 2, "repeatable read": 3}[level]
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", {"isolation_level": level})
    connection.close()
    yield
    connection.close()


@with_row_locks
def test_no_deadlock_reaches_eight_producers_beside_eight_workers(isolation, workers):
    worker = workers.start_and_wait("--processes", 8, "--threads", 1)
    wait_until(lambda: len(worker.children()) == 9)
    built = flow(count).wait_for_signal("go").then(write, atomic=True).must_complete_within(600)

    def produce(producer):
        for n in range(25):
            with transaction.atomic():
                run = built.dispatch(idempotency_key=f"{producer} {n}" if n % 2 else None)
            queuety.pause_workflow(run)
            queuety.signal(run, "go")
            queuety.resume_workflow(run)

    all_at_once(8, produce)
    wait_until(all_completed)
    assert trail.steps().count("count") == Write.objects.count() == Workflow.objects.count() == 200
    assert "Traceback" not in worker.output


@only_on("mysql")
def test_a_resume_on_an_old_snapshot_still_finds_a_signal(isolation):
    run = flow().wait_for_signal("go").dispatch()
    queuety.pause_workflow(run)
    with transaction.atomic():
        assert status(run) == "paused"
        in_thread(queuety.signal, run, "go").result()
        queuety.resume_workflow(run)
    assert status(run) == "completed"


@only_on("mysql")
def test_a_dispatch_on_an_old_snapshot_finds_the_keys_and_definitions_stored_since(isolation):
    built, keyed = flow(count, count), echo.using(unique_key="k")
    with transaction.atomic():
        assert not Workflow.objects.exists()
        run = in_thread(lambda: built.dispatch(idempotency_key="k")).result()
        job = in_thread(keyed.dispatch).result()
        assert built.dispatch(idempotency_key="k") == run
        assert keyed.dispatch() == job
        assert built.dispatch() > run
    assert Workflow.objects.count() == 2


def test_no_wake_up_is_lost_between_a_wait_and_what_ends_it(workers):
    workers.start_and_wait("--processes", 2)

    def race(side):
        for _ in range(30):
            target = flow(count).wait_for_signal("go").dispatch()
            flow(count).wait_for_workflow(target).dispatch()
            queuety.signal(target, "go")

    all_at_once(4, race)
    wait_until(all_completed)
    assert Step.objects.count() == 480


@with_row_locks
def test_a_workflow_that_a_user_holds_does_not_hold_up_its_batch(workers):
    held, *others = flow(gated, count).dispatch_many([{}] * 4)
    workers.start()
    wait_until(lambda: len(trail.steps()) == 4)
    with transaction.atomic():
        queuety.signal(held, "anything")
        trail.open_gate()
        wait_until(lambda: all(status(run) == "completed" for run in others))
        assert trail.steps(held) == ["gated"]
    wait_until(all_completed)
    assert trail.steps(held) == ["gated", "count"]


class Router:
    def db_for_write(self, model, **hints):
        return "queue" if model._meta.app_label == "queuety" else None

    def db_for_read(self, model, **hints):
        return "replica" if model._meta.app_label == "queuety" else None


ROUTED_PROGRAM = """
import queuety
from django.contrib import admin
from django.core.management import call_command
from django.contrib.auth.models import User
from django.test import RequestFactory
from queuety.models import Job, Overview, Workflow
from tests.support.driving import flow
from tests.support.handlers import alert, count
from tests.support.jobs import echo

built = flow(count).then(count, atomic=True).wait_for_signal("go").delay(600).on_deadline(alert)
run = built.dispatch(idempotency_key="k")
assert built.dispatch(idempotency_key="k") == run
call_command("queuety_work", "--once")
queuety.signal(run, "go")
call_command("queuety_work", "--drain")
queuety.extend_deadline(run, 1e-6)
assert queuety.check_deadlines() == 1
assert queuety.workflow_status(run).state == {"n": 2}
assert queuety.workflow_timeline(run) and queuety.workflow_state_at(run, 0)
queuety.schedule("s", echo.using(unique_key="k", concurrency=queuety.Concurrency(1)), every=60)
job = queuety.run_schedule("s")
call_command("queuety_work", "--once")
assert queuety.job_status(job).status == "completed"
request = RequestFactory().get("/")
request.user = User(is_superuser=True, is_staff=True)
pages = admin.site.get_model_admin
assert b"&quot;n&quot;: 2" in pages(Workflow).detail_view(request, run).render().content
assert pages(Job).detail_view(request, job).render().status_code == 200
for model in (Overview, Workflow, Job):
    assert pages(model).changelist_view(request).render().status_code == 200
for verb in ("status", "metrics", "log", "job list", "schedule list", "prune --failed 1d"):
    call_command("queuety", *verb.split())
"""


def test_a_router_sends_everything_to_the_write_alias(workers, tmp_path):
    empty = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "empty.sqlite3")}
    routed = {
        "DATABASES": {"default": empty, "replica": empty, "queue": database_settings()},
        "DATABASE_ROUTERS": [f"{__name__}.Router"],
    }
    program = workers.command("shell", "-c", ROUTED_PROGRAM, settings=routed)
    assert program.wait() == 0, program.output
    assert trail.alerts() == [Workflow.objects.get().pk]
    check = workers.command("check", settings=routed)
    check.wait()
    assert "dispatch is not atomic with transactions on 'default'" in check.output
