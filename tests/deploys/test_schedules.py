"""One schedule's code, row or clock does not harm the others."""

import sys
from datetime import timedelta

import pytest

import queuety
from queuety import clock
from queuety.db import database
from queuety.models import Job, Schedule, Workflow
from queuety.schedules import declared, ticker
from tests.deploys.checking import problems, warnings
from tests.support import handlers, trail
from tests.support.driving import HOUR, START, blocked_jobs, drain, flow, once, status, wait_until
from tests.support.jobs import echo
from tests.support.processes import ROOT

pytestmark = pytest.mark.django_db

PROJECT = """
import os, sys, time
import queuety
from django.db import connection
from tests.support import trail
from tests.support.jobs import echo

def key(**arguments):
    (trail.folder() / f"key {os.getpid()} {connection.in_atomic_block}").touch()
    FAULT

queuety.schedule("faulty", echo.using(unique_key=key), every=0.1, payload={"value": "faulty"})
queuety.schedule("sound", echo, every=0.1, payload={"value": "sound"})
"""


def runs_of(name):
    return Job.objects.filter(status="completed", result=f'"{name}"').count()


def start_with(workers, tmp_path, code, *flags):
    (tmp_path / "start.py").write_text(
        "import django, sys\nfrom django.core.management import execute_from_command_line\n"
        f"django.setup()\n{code}\nexecute_from_command_line(sys.argv)"
    )
    return workers.start(*flags, script=tmp_path / "start.py", env={"PYTHONPATH": str(ROOT)})


@pytest.mark.parametrize("fault", ["trail.wait_at_gate()", "sys.exit(3)", "os._exit(3)"])
@pytest.mark.any_database
def test_a_key_function_that_hangs_or_exits_stops_no_other_schedule(workers, tmp_path, fault):
    worker = start_with(workers, tmp_path, PROJECT.replace("FAULT", fault))
    [first, *_] = wait_until(lambda: list(tmp_path.glob("key *")))
    before = runs_of("sound")
    wait_until(lambda: runs_of("sound") >= before + 5)
    _, pid, was_in_a_transaction = first.name.split()
    own = [worker.pid, *(each.pid for each in worker.named("upkeep"))]
    assert (int(pid) in own, was_in_a_transaction, runs_of("faulty")) == (False, "False", 0)
    if "gate" in fault:
        trail.open_gate()
        wait_until(lambda: runs_of("faulty"))


class Capturing:
    def __init__(self, get_response):
        self.get_response = get_response

    def on_dispatch(self, context):
        context["tenant"] = "a"

    def __call__(self, run):
        trail.leave("tenant", tenant=run.context["tenant"])
        return self.get_response(run)


def tick_as_a_worker_does():
    ticker.Ticker(database(), runs_project_code=False).tick_all()


@pytest.mark.parametrize("target", [echo, flow(handlers.count)])
def test_a_tick_that_needs_middleware_is_dispatched_once_by_a_job(clock, settings, target):
    settings.QUEUETY = {"MIDDLEWARE": [f"{__name__}.Capturing"]}
    queuety.schedule("s", target, every=HOUR, catch_up=True)
    tick_as_a_worker_does()
    clock.tick(2 * HOUR)
    tick_as_a_worker_does()
    tick_as_a_worker_does()
    assert [job.handler for job in Job.objects.all()] == [
        "queuety.schedules.tick_jobs.dispatch_tick"
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ticker.Ticker, "tick_all", lambda self: None)
        drain()
    assert [each.tenant for each in trail.read("tenant")] == ["a"]
    row = Schedule.objects.get()
    assert (row.last_job_id or row.last_workflow_id) == (
        Job.objects.latest("id").pk if target is echo else Workflow.objects.get().pk
    )
    tick_as_a_worker_does()
    drain()
    assert len(trail.read("tenant")) == 2


def test_a_tick_waits_for_a_worker_that_declares_its_schedule(clock):
    queuety.schedule(
        "s", echo.using(unique_key=lambda **arguments: 1), every=HOUR, payload={"value": "s"}
    )
    tick_as_a_worker_does()
    clock.tick(HOUR)
    tick_as_a_worker_does()
    with pytest.MonkeyPatch.context() as old_code:
        old_code.delitem(declared.schedules, "s")
        drain()
    assert "does not declare the schedule 's'" in blocked_jobs().get().error_message
    drain()
    drain()
    assert runs_of("s") == 1


def test_once_goes_on_after_a_key_function_that_exits(clock):
    queuety.schedule("faulty", echo.using(unique_key=lambda: sys.exit(3)), every=HOUR)
    queuety.schedule("sound", echo, every=HOUR, payload={"value": "sound"})
    once()
    clock.tick(HOUR)
    once()
    assert runs_of("sound") == 1


@pytest.mark.parametrize(
    "damage", [{"rules": "{"}, {"rules": '{"x": 3}'}, {"done_until": START + timedelta(days=1)}]
)
def test_a_damaged_schedule_says_so_once_and_can_be_started_again(clock, caplog, damage):
    for name in ("damaged", "sound"):
        queuety.schedule(name, echo, every=HOUR, payload={"value": name})
    once()
    Schedule.objects.filter(key="damaged").update(**damage)
    for _ in range(2):
        clock.tick(HOUR)
        once()
    [logged] = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    assert "schedule resume damaged" in logged
    assert (warnings(), len(problems()), runs_of("sound")) == ([logged], 1, 2)
    queuety.resume_schedule("damaged")
    once()
    clock.tick(HOUR)
    once()
    assert (warnings(), runs_of("damaged")) == ([], 1)


def test_a_worker_whose_clock_is_a_day_ahead_follows_the_database(workers, tmp_path):
    ahead = """
import datetime, time
import queuety
from tests.support.jobs import echo

class Ahead(datetime.datetime):
    @classmethod
    def now(cls, zone=None):
        return datetime.datetime.fromtimestamp(time.time(), zone)

real_time = time.time
time.time = lambda: real_time() + 86400
queuety.clock.datetime = type("Module", (), {"datetime": Ahead, "UTC": datetime.UTC})
queuety.schedule("s", echo, every=0.1, payload={"value": "s"})
"""
    run = flow().delay(hours=2).dispatch(deadline=HOUR)
    later = echo.using(delay=HOUR).dispatch("later")
    worker = start_with(workers, tmp_path, ahead)
    wait_until(lambda: runs_of("s") >= 3)
    assert Schedule.objects.get().done_until < clock.now() + timedelta(minutes=1)
    assert (status(run), queuety.job_status(later).status) == ("running", "pending")
    assert "86400 s ahead of the database's" in worker.output
