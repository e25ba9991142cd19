"""A run that waits or is paused past its deadline does not expire, but is announced and shown."""

import re
from datetime import timedelta
from io import StringIO

import pytest
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext
from prometheus_client import CollectorRegistry

import queuety
from queuety.contrib.prometheus import QueuetyCollector
from queuety.db import database, risks
from queuety.models import LogEvent, Workflow
from queuety.reports import overview
from tests.admin import pages
from tests.db.test_plans import SCANS, plan_of
from tests.deploys.checking import report
from tests.support import trail
from tests.support.driving import HOUR, events, flow, status, wait_until
from tests.support.handlers import alert, count

DAY = 24 * HOUR
approval = queuety.workflow("approval").wait_for_signal("approved").then(count).on_at_risk(alert)


def paused(built, **options):
    queuety.pause_workflow(run := built.dispatch(**options))
    return run


def spared_runs(deadline):
    """Dispatch a run in each state that does not expire."""
    strict = approval.must_complete_within(days=1, even_while_waiting=True)
    awaiting = queuety.workflow("awaiting").wait_for_workflows("ids").on_at_risk(alert)
    return [
        approval.dispatch(deadline=deadline),
        awaiting.dispatch({"ids": [approval.dispatch()]}, deadline=deadline),
        paused(flow(count).on_at_risk(alert), deadline=deadline),
        paused(strict, deadline=deadline),
    ]


def test_the_simulator_warns_at_the_deadline_and_once_for_each_deadline(sim):
    runs = spared_runs(DAY)
    statuses = ["waiting_for_signal", "waiting_for_workflows", "paused", "paused"]
    sim.advance(hours=23, minutes=59)
    assert trail.alerts() == []
    sim.advance(minutes=1)
    assert sorted(trail.alerts()) == runs
    assert risks.next_due(database(), sim.now) is None
    sim.advance(days=29)
    assert (list(map(status, runs)), len(trail.alerts())) == (statuses, 4)
    assert all(queuety.workflow_status(run).at_risk for run in runs)
    assert sorted(each.pk for each in Workflow.objects.at_risk()) == runs
    said = LogEvent.objects.get(workflow=runs[0], event="workflow_at_risk").message
    assert said == "It was due at 2030-01-02 00:00:00 UTC, and is still waiting for signal"

    queuety.extend_deadline(runs[0], DAY)
    assert not queuety.workflow_status(runs[0]).at_risk
    sim.advance(days=9)
    assert sorted(trail.alerts()) == [runs[0], *runs]

    queuety.signal(runs[0], "approved")
    sim.advance(minutes=1)
    late = queuety.workflow_status(runs[0])
    assert (late.deadline_exceeded, late.at_risk, late.state) == (True, False, {})


def test_check_deadlines_warns_once_and_expires_nothing(db, clock):
    runs = spared_runs(DAY)
    clock.tick(30 * DAY)
    assert (queuety.check_deadlines(), sorted(trail.alerts())) == (0, runs)
    queuety.pause_workflow(runs[0])
    assert (queuety.check_deadlines(), sorted(trail.alerts())) == (0, runs)


def test_a_worker_warns(workers):
    runs = spared_runs(timedelta(seconds=1))
    workers.start_and_wait(DEADLINE_CHECK_INTERVAL=0.1)
    wait_until(lambda: sorted(trail.alerts()) == runs)
    assert "failed" not in map(status, runs)


@pytest.mark.parametrize("is_forecast_first", [True, False])
def test_a_run_that_was_certain_to_miss_is_announced_once_and_counted(sim, is_forecast_first):
    run = flow().delay(hours=3).on_at_risk(alert).dispatch(deadline=HOUR)
    if is_forecast_first:
        sim.advance(minutes=2)
    queuety.pause_workflow(run)
    sim.advance(days=1)
    assert (events(run).count("workflow_at_risk"), trail.alerts()) == (1, [run])
    found = report("deadlines", "report")
    assert (found["workflows"][0]["missed"], found["at_risk"]) == (1, [])


def test_a_damaged_run_keeps_no_other_from_being_announced(db, clock):
    damaged, sound = approval.dispatch_many([{}] * 2, deadline=HOUR)
    Workflow.objects.filter(pk=damaged).update(memo="{")
    clock.tick(DAY)
    queuety.check_deadlines()
    assert trail.alerts() == [sound]
    queuety.cancel_workflow(damaged)


def test_a_check_does_not_read_the_runs_that_it_has_announced(transactional_db, clock):
    silent = queuety.workflow("silent").wait_for_signal("approved")
    silent.dispatch_many([{}] * 1200, deadline=HOUR)
    silent.dispatch_many([{}] * 1200, deadline=9 * DAY)
    clock.tick(DAY)
    queuety.check_deadlines()
    assert LogEvent.objects.filter(event="workflow_at_risk").count() == 1200
    with connection.cursor() as cursor:
        cursor.execute(f"ANALYZE {'TABLE' * (connection.vendor == 'mysql')} queuety_workflow")
    with CaptureQueriesContext(connection) as queries:
        queuety.check_deadlines()
    reads = [each["sql"] for each in queries if "FROM queuety_workflow" in each["sql"]]
    assert 0 < len(reads) < 20
    for sql in reads:
        if connection.vendor == "postgresql":  # Its estimates are far off, so count what it reads.
            plan, many = plan_of(sql, analyze=True), r"rows=\d\d[\d.]* loops|Removed by .*: \d\d"
            plan = re.sub("Bitmap Index Scan.*", "", plan)  # It counts rows' old versions too.
        else:
            plan, many = plan_of(sql), SCANS[connection.vendor]
        assert not re.search(many, plan), (sql, plan)
        with connection.cursor() as cursor:
            cursor.execute(sql.rpartition(";")[2])
            assert len(cursor.fetchall()) <= 1, sql


def test_every_report_shows_a_late_run_before_any_check(db, clock, admin_client, admin_user):
    late = spared_runs(DAY)
    soon = approval.dispatch(deadline=30 * DAY + HOUR / 2)
    queuety.cancel_workflow(approval.dispatch(deadline=DAY))
    clock.tick(30 * DAY)
    admin_client.force_login(admin_user)  # Its session has expired.

    for name in ("overview", "deadlines"):
        text = pages.words(admin_client.get(f"{pages.ROOT}{name}/"))
        assert "Past their deadline: 4" in text
        assert f"approval #{late[0]} ◷ waiting for signal" in text
    assert sorted(pages.listed(admin_client, deadline="past")) == late
    assert pages.listed(admin_client, deadline="hour") == [soon]
    assert pages.words(admin_client.get(pages.WORKFLOWS)).count("past its deadline") == 4
    assert "past its deadline" in pages.page(admin_client, late[0])
    assert "past its deadline" not in pages.page(admin_client, soon)

    listed = [(each["id"], each["past_deadline"]) for each in report("deadlines", "list")]
    assert listed == [*((run, True) for run in late), (soon, False)]
    for words in (["status"], ["deadlines", "report"]):
        assert [each["id"] for each in report(*words)["past_their_deadline"]] == late
        call_command("queuety", *words, stdout=(out := StringIO()))
        assert "Past their deadline" in out.getvalue()
    assert [each["id"] for each in report("status")["near_their_deadline"]] == [soon]
    (registry := CollectorRegistry()).register(QueuetyCollector())
    assert registry.get_sample_value("queuety_workflows_past_deadline") == 4

    page = admin_client.get(f"{pages.ROOT}deadlines/")
    after = pages.Form(page, "extend").post(admin_client, more="1d")
    assert "Past their deadline: 3" in pages.words(after)


def test_late_runs_are_counted_past_those_shown(db, clock, admin_client):
    approval.dispatch_many([{}] * (overview.LINES + 4), deadline=HOUR)
    clock.tick(DAY)
    assert '?deadline=past">And 4 more</a>' in admin_client.get(f"{pages.ROOT}overview/").text
