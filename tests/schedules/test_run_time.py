"""Schedules that are set, replaced and deleted at run time."""

import json
import random
from contextlib import suppress
from datetime import timedelta, timezone
from io import StringIO
from unittest import mock
from zoneinfo import ZoneInfo

import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import transaction
from django.http import HttpResponse
from django.urls import path

import queuety
from queuety.builders import registry
from queuety.db import database
from queuety.models import Job, Schedule, Workflow
from queuety.schedules import declared, progress, ticker
from queuety.schedules.timetable import valid_timetable
from tests.deploys.checking import problems, warnings
from tests.schedules import targets
from tests.schedules.targets import Period, keyed, periodic, report, report_step
from tests.support import handlers, jobs
from tests.support.driving import HOUR, START, all_rows, blocked_jobs, drain, flow, once

pytestmark = pytest.mark.django_db


def results(job=report):
    found = Job.objects.filter(handler=job.path, status="completed").order_by("id")
    return [queuety.job_status(each.pk).result for each in found]


def ticks(job=report):
    return [((each["tick"] - START) / HOUR, each["value"]) for each in results(job)]


def set_hourly(name="s", job=report, value=None, **options):
    queuety.set_schedule(name, job, "0 * * * *", payload={"value": value}, **options)


def tick_as_a_worker_does():
    ticker.Ticker(database(), runs_project_code=False).tick_all()


def logged(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "queuety.schedules"]


@pytest.fixture
def own_registry():
    with mock.patch.dict(registry._registered):
        yield registry._registered


def test_a_schedule_ticks_until_it_is_replaced_and_then_until_it_is_deleted(sim):
    queuety.set_schedule("s", report, "0 10 * * *", timezone="Asia/Tokyo", payload={"value": "a"})
    sim.advance(hours=26)
    async_to_sync(queuety.aset_schedule)("s", report.call("b"), every=HOUR)
    sim.advance(hours=2)
    assert async_to_sync(queuety.adelete_schedule)("s") is True
    sim.advance(days=2)
    assert ticks() == [(1, "a"), (25, "a"), (27, "b"), (28, "b")]
    assert queuety.delete_schedule("s") is False


def test_a_rollback_undoes_a_change(sim):
    set_hourly("kept", value="kept")
    with suppress(ZeroDivisionError), transaction.atomic():
        set_hourly("new")
        queuety.delete_schedule("kept")
        raise ZeroDivisionError
    sim.advance(hours=1)
    assert ticks() == [(1, "kept")]


@pytest.mark.parametrize("make", [queuety.schedule, queuety.set_schedule])
def test_every_kind_of_target_knows_its_tick(sim, make):
    built = queuety.workflow("parent").run_workflow(flow(report_step))
    make("builder", built, every=HOUR)
    make("function", periodic, every=HOUR, payload={"value": "function"})
    make("chain", queuety.chain([report.call("chain")]), every=HOUR)
    make("batch", queuety.batch([report.call("batch")]), every=HOUR)
    make("job", report.using(delay=60, queue="mail"), every=HOUR, payload={"value": "job"})
    make("assigned", targets.assigned, every=HOUR, payload={"value": 1})
    make("typed job", targets.typed_job.call(Period(3)), every=HOUR)
    make("typed function", targets.typed_function, every=HOUR, payload={"period": Period(4)})
    make("debounced", targets.debounced.call("quiet"), every=HOUR)
    report.dispatch("by hand")
    sim.advance(hours=1.5)
    [run], [function] = sim.dispatched(built), sim.dispatched(periodic)
    assert run.state["tick"] == function.state["result"]["tick"] == START + HOUR
    assert {job.result["value"]: job.result["tick"] for job in sim.dispatched(report)} == {
        "by hand": None,
        **dict.fromkeys(["batch", "chain", "function", "job"], START + HOUR),
    }
    assert set(Workflow.objects.values_list("status", flat=True)) == {"completed"}
    assert Job.objects.get(queue="mail").started_at == START + HOUR + timedelta(seconds=60)
    assert results(targets.assigned) + results(targets.typed_job) == ["assigned", 3]
    assert results(targets.debounced) == ["quiet"]
    assert sim.dispatched(targets.typed_function)[0].state["result"] == 4


@pytest.mark.any_database
def test_ticks_follow_a_deploy_unless_the_workflow_is_not_registered(
    sim, own_registry, monkeypatch
):
    old = queuety.workflow("billing").then(handlers.count).register()
    queuety.set_schedule("registered", old, every=HOUR)
    queuety.set_schedule("derived", old.then(handlers.nothing), every=2 * HOUR)
    queuety.set_schedule("job", report.using(priority=5), every=HOUR)
    del own_registry["billing"]
    old.then(handlers.count).register()
    monkeypatch.setattr(targets, "report", queuety.job(queue="new")(report.function))
    sim.advance(hours=2)
    assert sorted(run.state["n"] for run in sim.dispatched(old)) == [1, 2, 2]
    assert set(Job.objects.filter(role="job").values_list("queue", "priority")) == {("new", 5)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cron": "61 * * * *"}, "The cron expression '61 * * * *' is not valid: Bad minute."),
        ({"cron": "² * * * *"}, "The cron expression '² * * * *' is not valid"),
        ({"cron": ""}, "Wrong number of fields"),
        ({"cron": "@daily", "timezone": "Mars/Olympus"}, "There is no time zone 'Mars/Olympus'."),
        ({"cron": "@daily", "timezone": "Europe"}, "There is no time zone 'Europe'."),
        ({"cron": "@daily", "timezone": "a\0b"}, "There is no time zone"),
        ({"cron": "@daily", "timezone": "x" * 500}, "There is no time zone"),
        ({"cron": "@daily", "timezone": "x" * 5000}, "must have at most"),
        ({"every": 0}, "every must be"),
        ({}, "needs one of"),
        ({"every": 5, "payload": {"value": {1}}}, "of type set"),
        ({"every": 5, "payload": {"valeu": 1}}, "do not fit"),
        ({"every": 5, "name": "a\tb"}, "control characters"),
        ({"every": 5, "name": "nightly"}, "is declared in the code"),
        ({"every": 5, "job_or_workflow": report.using(unique_key=str)}, "job's decorator"),
        (
            {"every": 5, "job_or_workflow": periodic.using(deadline=HOUR)},
            "use the deadline",
        ),
    ],
)
@pytest.mark.any_database
def test_bad_input_is_refused_and_leaves_the_schedule_as_it_was(options, message):
    queuety.schedule("nightly", report, "@daily")
    set_hourly()
    before = all_rows()
    with pytest.raises(queuety.InvalidValue) as refusal:
        queuety.set_schedule(**{"name": "s", "job_or_workflow": report} | options)
    assert (message in str(refusal.value), len(str(refusal.value)) < 300) == (True, True)
    assert all_rows() == before


@pytest.mark.parametrize("zone", [ZoneInfo("Asia/Kolkata"), timezone(5.5 * HOUR)])
@pytest.mark.any_database
def test_a_zone_may_be_an_object(sim, zone):
    queuety.set_schedule("s", report, "0 6 * * *", timezone=zone)
    sim.advance(days=1)
    assert ticks() == [(0.5, None)]


def test_each_tenant_has_its_own_schedule_of_a_name(sim):
    queuety.schedule("shared", report.call("declared"), every=HOUR)
    for name in ("acme", "ACME", "gone", "resting"):
        with queuety.tenant(name):
            set_hourly(value=name)
    for call in (queuety.delete_schedule, queuety.pause_schedule):
        with pytest.raises(queuety.InvalidValue, match="belongs to a tenant"):
            call("s")
    assert queuety.delete_schedule("S") is False
    set_hourly(value="nobody")
    with queuety.tenant("gone"):
        assert [queuety.delete_schedule("s") for _ in range(2)] == [True, False]
        with pytest.raises(queuety.InvalidValue, match="for the tenant 'gone'"):
            queuety.pause_schedule("s")
    with queuety.tenant("resting"):
        queuety.pause_schedule("s")
        assert queuety.job_status(queuety.run_schedule("shared")).tenant is None
        sim.advance(hours=1)
    assert {each["value"]: each["tenant"] for each in results()} == {
        "acme": "acme",
        "ACME": "ACME",
        "nobody": None,
        "declared": None,
    }


def test_runs_and_key_functions_get_the_context_that_the_schedule_was_set_in(clock, settings):
    settings.QUEUETY = {"MIDDLEWARE": ["tests.schedules.targets.Schemas"]}
    token = targets.schema.set("acme_schema")
    with queuety.tenant("acme"):
        set_hourly("plain")
        set_hourly("keyed", keyed)
    targets.schema.reset(token)
    clock.tick(HOUR)
    tick_as_a_worker_does()
    assert Job.objects.filter(handler__endswith="dispatch_tick").count() == 1
    drain()
    wanted = {"tick": START + HOUR, "tenant": "acme", "value": None}
    wanted |= dict.fromkeys(["schema", "carried"], "acme_schema")
    assert results() == results(keyed) == [wanted]
    assert "acme_schema" in Job.objects.get(handler=keyed.path).limits


@pytest.mark.parametrize("job", [report, keyed])
def test_a_tick_that_is_due_survives_an_edit(clock, job):
    set_hourly(job=job, catch_up=True)
    clock.tick(1.25 * HOUR)
    set_hourly(job=job, catch_up=True)
    clock.tick(HOUR)
    queuety.set_schedule("s", job, "10,30 * * * *", catch_up=True)
    clock.tick(HOUR / 2)
    drain()
    drain()
    assert sorted(tick for tick, _ in ticks(job)) == [1, 2, 2.5]


def test_setting_a_schedule_again_keeps_its_rhythm_and_its_pause(sim):
    for _ in range(3):
        queuety.set_schedule("s", report, every=HOUR)
        sim.advance(minutes=45)
    queuety.pause_schedule("s")
    queuety.set_schedule("s", report, "0 * * * *", catch_up=True)
    sim.advance(hours=2)
    queuety.resume_schedule("s")
    sim.advance(hours=1)
    assert [tick for tick, _ in ticks()] == [1, 2, 5]


@pytest.mark.parametrize("make", [queuety.schedule, queuety.set_schedule])
def test_ticks_that_were_missed_or_that_overlap_are_logged(clock, caplog, make):
    make("s", report, "0 * * * *", overlap="skip")
    for hours in (0, 3.5, 0.5):
        clock.tick(hours * HOUR)
        tick_as_a_worker_does()
    drain()
    assert ticks() == [(3, None)]
    assert logged(caplog) == [
        "The schedule 's' skipped its ticks from 2030-01-01 01:00:00 UTC until the one at "
        "2030-01-01 03:00:00 UTC, because they were missed and catch_up is off.",
        "The schedule 's' skipped its tick at 2030-01-01 04:00:00 UTC, because its last run is "
        "unfinished.",
    ]


@pytest.mark.parametrize("cron", ["*/7 1-3 * * *", "0 0 1 * *", "5,6 30 2 * * 1"])
@pytest.mark.any_database
def test_the_last_missed_tick_is_the_one_that_counting_finds(cron):
    timetable = valid_timetable(cron, None, "America/New_York", "allow", False)
    every_tick, chance = [START], random.Random(1)
    while len(every_tick) < 60:
        every_tick.append(timetable.timing.next_after(every_tick[-1], START))
    for n in range(1, 59):
        now = every_tick[n] + (every_tick[n + 1] - every_tick[n]) * chance.choice([0, 0.5, 0.99])
        found = progress.last_tick(timetable, Schedule(rules="{}"), every_tick[1], now)
        assert found == every_tick[n]


@pytest.mark.parametrize(("overlap", "runs"), [("allow", 3), ("skip", 1), ("buffer", 1)])
def test_a_worker_that_catches_up_sees_the_runs_that_it_has_just_made(clock, overlap, runs):
    for name in "ab":
        set_hourly(name, value=name, overlap=overlap, catch_up=True)
    set_hourly("unique", jobs.echo.using(unique_key="one"), catch_up=True)
    clock.tick(3 * HOUR)
    tick_as_a_worker_does()
    assert Job.objects.count() == 2 * runs + 1
    for name in "ab":
        latest = Job.objects.filter(arguments__contains=f'"{name}"').latest("id")
        assert Schedule.objects.get(key=name).last_job_id == latest.pk


@pytest.mark.parametrize("only", [False, True])
def test_a_buffered_tick_runs_when_the_last_run_ends(sim, only):
    waiting = queuety.workflow("waiting").wait_for_input()
    with queuety.tenant("acme"):
        queuety.set_schedule("s", waiting, every=HOUR, overlap="buffer")
    set_hourly("other")
    if only:
        sim.only_schedules("s")
    sim.advance(hours=3.5)
    [first] = sim.dispatched(waiting)
    queuety.submit_input(first.id)
    sim.drain()
    assert (len(sim.dispatched(waiting)), len(ticks())) == (2, 0 if only else 3)


def test_a_schedule_far_behind_does_not_delay_the_others(clock, monkeypatch):
    monkeypatch.setattr(ticker, "BATCH_SIZE", 1)
    queuety.set_schedule("behind", jobs.echo, every=1, catch_up=True)
    set_hourly()
    clock.tick(1.5 * HOUR)
    worker = ticker.Ticker(database())
    for _ in range(2):
        worker.next_batch(START + 1.5 * HOUR)
    assert Job.objects.filter(handler=report.path).count() == 1


def test_a_look_at_schedules_that_are_not_due_is_one_query(clock, django_assert_num_queries):
    queuety.schedule("declared", report, "@daily")
    set_hourly()
    worker = ticker.Ticker(database())
    while worker.next_batch(START):
        pass
    with django_assert_num_queries(1):
        assert (worker.next_batch(START), worker.next_at) == (0, START + HOUR)


def test_a_tick_whose_job_is_gone_is_blocked_until_the_job_is_found(clock, monkeypatch, settings):
    set_hourly("gone", jobs.echo, "late")
    set_hourly("deleted", jobs.echo)
    set_hourly("sound")
    monkeypatch.setattr(jobs, "moved", echo := jobs.echo, raising=False)
    monkeypatch.delattr(jobs, "echo")
    assert [(each["count"], each["name"]) for each in problems()] == [(2, echo.path)]
    for _ in range(2):
        clock.tick(HOUR)
        once()
    assert (len(ticks()), blocked_jobs().count()) == (2, 2)
    assert "Cannot import the handler tests.support.jobs.echo" in blocked_jobs()[0].error_message
    assert "2 jobs are blocked" in warnings()[0]
    queuety.delete_schedule("deleted")
    settings.QUEUETY = {"RENAMED": {echo.path: "tests.support.jobs.moved"}}
    drain()
    assert (results(echo), warnings()) == (["late", "late"], [])


@pytest.mark.parametrize(
    "damage",
    [
        {"timetable": "{"},
        {"timetable": '{"cron":"@daily","timezone":"No/Zone","overlap":"allow","catch_up":false}'},
        {"rules": "[]"},
        {"done_until": START + timedelta(days=9), "next_at": START + timedelta(days=9)},
        {"next_at": None},
        {"context": "["},
        {"target": "7"},
        {"target": '{"definitions":["{}"]}'},
        {"payload": '{"gone":1}'},
    ],
    ids=lambda damage: next(iter(damage)),
)
def test_a_damaged_row_is_reported_harms_no_other_and_can_be_set_again(
    clock, admin_client, caplog, damage
):
    for name in ("a", "damaged", "z"):
        set_hourly(name, value=name)
    Schedule.objects.filter(key="damaged").update(**damage)
    for _ in range(2):
        clock.tick(HOUR)
        tick_as_a_worker_does()
        drain()
    assert sorted(ticks()) == [(1, "a"), (1, "z"), (2, "a"), (2, "z")]
    assert (len(warnings()), len(logged(caplog)) <= 1, bool(problems())) == (1, True, True)
    assert "damaged" in admin_client.get("/admin/queuety/schedule/").text
    set_hourly("damaged", value="mended")
    drain()
    clock.tick(HOUR)
    drain()
    assert ((3, "mended") in ticks(), warnings()) == (True, [])


def test_a_schedule_can_move_from_the_code_to_the_database_and_back(sim):
    queuety.schedule("s", report.call("code"), "0 * * * *")
    sim.advance(hours=1)
    with pytest.raises(queuety.InvalidValue, match="is declared in the code"):
        queuety.delete_schedule("s")
    with mock.patch.dict(declared.schedules, clear=True):
        sim.advance(hours=1)
        assert Schedule.objects.get().next_at is None
        set_hourly(value="row")
    sim.advance(hours=1)
    assert "its declaration in the code has no effect" in warnings()[0]
    queuety.delete_schedule("s")
    sim.advance(hours=1)
    assert ticks() == [(1, "code"), (3, "row"), (4, "code")]


# `schedule()` at run time


def declare(request=None):
    queuety.schedule("s", report, every=60)
    return HttpResponse()


async def declare_async(request):
    return declare()


urlpatterns = [path("sync", declare), path("async", declare_async)]


@pytest.mark.parametrize("url", ["/sync", "/async"])
@pytest.mark.urls(__name__)
@pytest.mark.any_database
def test_declaring_in_a_request_says_what_to_use(client, async_client, url):
    for get in (client.get, async_to_sync(async_client.get)):
        with pytest.raises(queuety.InvalidContext, match=r"in a request.*set_schedule"):
            get(url)
    assert declared.schedules == {}
    declare()
    assert list(declared.schedules) == ["s"]


@pytest.mark.any_database
def test_declaring_in_a_handler_says_what_to_use_and_an_import_only_warns(
    sim, script, tmp_path, monkeypatch, caplog
):
    (tmp_path / "declares_late.py").write_text(f"import {__name__} as test\ntest.declare()")
    monkeypatch.syspath_prepend(tmp_path)
    script(lambda late: __import__("declares_late") and None if late else declare())
    refused, importing = map(jobs.scripted.using(max_attempts=1).dispatch, [False, True])
    sim.drain()
    assert "Use queuety.set_schedule()" in queuety.job_status(refused).error_message
    assert queuety.job_status(importing).status == "completed"
    assert "first imported by a handler" in logged(caplog)[0]


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("target", "is_missing"),
    [
        ({"job": "tests.support.jobs.echo", "options": {}}, False),
        ({"job": "tests.support.jobs.gone", "options": {}}, True),
        ({"job": "tests.gone.jobs.echo", "options": {}}, True),
        ({"job": "unseen_jobs.kept", "options": {}}, False),
        ({"function": "unseen_jobs.gone"}, True),
        ({"workflow": "gone"}, True),
    ],
)
def test_a_schedule_whose_code_is_missing_is_listed_before_it_ticks(
    db, tmp_path, monkeypatch, target, is_missing
):
    (tmp_path / "unseen_jobs.py").write_text("def kept(): ...\nraise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    queuety.set_schedule("yearly", jobs.echo, "@yearly")
    Schedule.objects.update(target=json.dumps(target))
    call_command("queuety", "schedule", "list", "--stopped", stdout=(out := StringIO()))
    assert ("yearly" in out.getvalue(), "This code has no" in out.getvalue()) == (is_missing,) * 2
