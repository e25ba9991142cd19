"""Counting results, retention, the deploy check, and what a run pays for SLAs."""

from datetime import timedelta

from django.db import connection
from django.db.models import Sum
from django.test.utils import CaptureQueriesContext

import queuety
from queuety import durable
from queuety.db.metrics import Series
from queuety.models import SlaClock, SlaResult, Tally, Workflow
from queuety.reports.deploy import DeployCheck
from tests.support import handlers, slas
from tests.support.driving import drain, flow, prune
from tests.support.slas import reply, told

WAITS = queuety.workflow("waits").wait_for_signal("go").with_sla(reply)


def counted(series, tenant=None):
    """The count and the hours, of what was met (False) and missed (True)."""
    found = Tally.objects.filter(series=series.of(tenant), tenant=tenant).values_list("failed")
    sums = found.annotate(n=Sum("count"), s=Sum("seconds"))
    return {missed: (count, seconds / 3600) for missed, count, seconds in sums}


def test_each_measurement_counts_once_for_everyone_and_for_its_tenant(sim):
    with queuety.tenant("acme"):
        met, late, cancelled = WAITS.must_complete_within(days=1).dispatch_many([{}] * 3)
    never = WAITS.dispatch()
    sim.advance(hours=1)
    queuety.signal(met, "go")
    queuety.cancel_workflow(cancelled)
    sim.advance(hours=5)
    queuety.signal(late, "go")
    sim.advance(days=2)
    prune()
    assert list(SlaClock.objects.values_list("workflow", flat=True)) == [never]
    assert not SlaResult.objects.exists()
    assert counted(Series.SLAS) == counted(Series.SLA_TOTALS) == {False: (1, 0), True: (2, 0)}
    assert counted(Series.SLAS, "acme") == {False: (1, 0), True: (1, 0)}
    assert counted(Series.SLA_TIMES) == counted(Series.SLA_TIMES, "acme") == {False: (2, 7)}
    assert counted(Series.DEADLINES) == counted(Series.DEADLINES, "acme") == {False: (2, 7)}


def test_retention_keeps_a_failed_run_until_its_clock_has_a_result(sim):
    slow = queuety.Sla("slow", days=3, on_missed=slas.missed)
    flow(handlers.explode, max_attempts=1).with_sla(slow).dispatch()
    sim.advance(days=2)
    assert not prune()
    sim.advance(days=2)
    prune()
    assert (told(), Workflow.objects.count()) == (["slow"], 0)
    assert counted(Series.SLAS) == {True: (1, 0)}


def test_retention_deletes_the_old_measurements_of_a_run_that_never_ends(start, sim, settings):
    settings.QUEUETY = {"RETENTION": {"completed": timedelta(hours=2.5)}}

    async def body(_):
        with reply:
            await durable.sleep(3600)
        await durable.continue_as_new("body")

    start(body)
    sim.advance(hours=10)
    assert SlaClock.objects.count() == 4
    assert counted(Series.SLAS) == {False: (10, 0)}


def test_the_deploy_check_finds_a_hook_that_an_open_clock_needs(sim, monkeypatch):
    runs = queuety.workflow("plain").wait_for_signal("go").dispatch_many([{}] * 3)
    for run in runs:
        reply.start(run)
    reply.meet(runs[2])
    assert DeployCheck().problems == []
    monkeypatch.delattr(slas, "missed")
    [problem] = DeployCheck().problems
    assert (problem.of, problem.name, problem.count) == ("SLA", "reply", 2)
    assert "tests.support.slas.missed" in problem.reason


def test_a_run_with_no_sla_never_reads_or_writes_a_clock(db):
    with CaptureQueriesContext(connection) as queries:
        run = flow(handlers.count, handlers.count).must_complete_within(hours=1).dispatch()
        drain()
        assert queuety.workflow_status(run).status == "completed"
    assert not [each for each in queries if "queuety_slaclock" in each["sql"]]
