"""The warning before a miss, the forecast behind it, and the report on deadlines."""

import heapq
import random
from datetime import timedelta
from statistics import mean
from unittest import mock

import pytest
from django.db import InterfaceError, connection
from prometheus_client import CollectorRegistry

import queuety
from queuety import durable, signals
from queuety.contrib.prometheus import QueuetyCollector
from queuety.db import database, risks
from queuety.models import DeadlineResult, Forecast, LogEvent, Workflow
from queuety.reports.deadlines import DeadlineReport
from queuety.worker.maintenance import checks
from tests.admin import pages
from tests.deploys.checking import report
from tests.support import functions, handlers, trail
from tests.support.driving import HOUR, START, events, flow, once, prune, status, wait_until
from tests.support.handlers import alert, count

MINUTE = timedelta(minutes=1)


def waits(*names, minutes, name="waits"):
    built = queuety.workflow(name)
    for each in names:
        built = built.wait_for_signal("go", name=each)
    return built.must_complete_within(minutes=minutes, even_while_waiting=True)


def play(sim, built, lengths, gap=2):
    """Dispatch a run every `gap` minutes, and end each of its waits after the given minutes."""
    due = [(sim.now + n * gap * MINUTE, n, None, list(each)) for n, each in enumerate(lengths)]
    runs = []
    while due:
        at, number, run, left = heapq.heappop(due)
        sim.advance_to(at)
        if run is None:
            runs.append(run := built(len(left)) if callable(built) else built.dispatch())
        elif status(run) == "failed":
            continue
        else:
            queuety.signal(run, "go")
        if left:
            heapq.heappush(due, (at + left[0] * MINUTE, number, run, left[1:]))
    sim.advance(minutes=2)
    return runs


def judge(runs, notice):
    """Return whether each miss was flagged in time, and whether each other run was at all."""
    flags = LogEvent.objects.filter(event="workflow_at_risk")
    flagged = dict(flags.values_list("workflow", "created_at"))
    misses, others = [], []
    for run in Workflow.objects.filter(pk__in=runs):
        if run.status == "failed" or run.finished_at > run.deadline_at:
            misses.append(run.pk in flagged and flagged[run.pk] <= run.deadline_at - notice)
        else:
            others.append(run.pk in flagged)
    print(
        f"{sum(misses)} of {len(misses)} misses flagged, and {sum(others)} of {len(others)} others"
    )
    assert len(misses) >= 20
    return misses, others


@pytest.mark.slow
@pytest.mark.any_database
def test_nine_in_ten_misses_are_flagged_five_minutes_ahead_and_few_others(sim):
    chance, lengths = random.Random(1), []
    for _ in range(500):
        lengths.append([10 * chance.uniform(0.8, 1.2) for _ in range(5)])
        if chance.random() < 0.1:
            lengths[-1][chance.randrange(4)] *= 4
    misses, others = judge(play(sim, waits(*"abcde", minutes=70), lengths), 5 * MINUTE)
    assert (mean(misses) >= 0.9, mean(others) <= 0.05) == (True, True)


@durable.workflow(must_complete_within=timedelta(hours=10), even_while_waiting=True)
async def review(rounds):
    for _ in range(rounds):
        await durable.wait_for_signal("go")  # The reviewer takes hours.
        await durable.wait_for_signal("go")  # The author takes minutes.
    await durable.sleep(HOUR)


@pytest.mark.slow
@pytest.mark.any_database
def test_a_function_with_loops_and_long_waits_is_forecast_too(sim):
    chance, lengths = random.Random(2), []
    for _ in range(330):
        rounds = 1 + sum(chance.random() < 0.3 for _ in range(4))
        pairs = ((90 * chance.lognormvariate(0, 0.8), chance.uniform(5, 40)) for _ in range(rounds))
        lengths.append([minutes for pair in pairs for minutes in pair])
    play(sim, lambda waits: review.dispatch(waits // 2), lengths[:30], gap=3)
    runs = play(sim, lambda waits: review.dispatch(waits // 2), lengths[30:], gap=3)
    sim.advance(hours=2)
    misses, others = judge(runs, 30 * MINUTE)
    # Waits that vary this widely let many runs recover. The forecast is a median, so what it
    # promises is that a flagged run is more likely to miss than not.
    assert (mean(misses) >= 0.9, sum(misses) > sum(others)) == (True, True)


def test_a_delay_past_the_deadline_is_announced_once_for_each_deadline(sim):
    heard = []

    def receiver(workflow_id, **kwargs):
        heard.append(workflow_id)

    signals.workflow_at_risk.connect(receiver)
    run = flow(count).delay(hours=3).on_at_risk(alert).dispatch(deadline=HOUR)
    sim.drain()
    assert not queuety.workflow_status(run).at_risk  # Only a check marks it.
    sim.advance(minutes=30)
    snapshot = queuety.workflow_status(run)
    assert (snapshot.status, snapshot.at_risk, snapshot.expected_at) == (
        "running",
        True,
        START + 3 * HOUR,
    )
    assert ([each.state for each in trail.read("alert")], heard) == ([{"n": 1}], [run])
    assert [each.pk for each in Workflow.objects.at_risk()] == [run]
    queuety.extend_deadline(run, HOUR)
    sim.advance(minutes=5)
    queuety.extend_deadline(run, 2 * HOUR)
    assert not Workflow.objects.at_risk().exists()
    sim.advance(hours=5)
    assert (status(run), trail.alerts()) == ("completed", [run, run])


@pytest.mark.parametrize(("mode", "is_certain"), [("all", True), ("any", False)])
def test_a_retry_past_the_deadline_is_certain_if_the_step_needs_it(sim, mode, is_certain):
    built = queuety.workflow("w").parallel([handlers.explode] * 2, mode=mode, backoff=7200)
    run = built.dispatch(deadline=HOUR)
    sim.advance(minutes=2)
    snapshot = queuety.workflow_status(run)
    assert (snapshot.at_risk, snapshot.expected_at == START + 2 * HOUR) == (is_certain,) * 2
    sim.advance(hours=1)
    assert not queuety.workflow_status(run).at_risk


def test_a_run_that_cannot_expire_is_not_at_risk_until_it_can(sim):
    run = queuety.workflow("w").delay(hours=3).dispatch(deadline=HOUR)
    queuety.pause_workflow(run)
    sim.advance(minutes=5)
    assert "workflow_at_risk" not in events(run)
    queuety.resume_workflow(run)
    assert queuety.check_deadlines() == 0
    assert events(run).count("workflow_at_risk") == 1


def test_the_forecast_needs_twenty_completed_runs_and_outlasts_pruning(sim):
    built = waits("a", "b", minutes=60)
    play(sim, built, [[10, 20]] * 19)
    run = built.dispatch()
    assert queuety.workflow_status(run).expected_at is None
    queuety.cancel_workflow(run)
    play(sim, built, [[10, 20]])
    sim.advance(days=2)
    prune()
    run, began = built.dispatch(), sim.now
    assert queuety.workflow_status(run).expected_at == began + 30 * MINUTE
    sim.advance(minutes=39)
    assert not queuety.workflow_status(run).at_risk
    sim.advance(minutes=2)
    snapshot = queuety.workflow_status(run)
    assert (snapshot.at_risk, snapshot.expected_at) == (True, began + 61 * MINUTE)
    Forecast.objects.update(runs="damaged")
    assert queuety.workflow_status(run).expected_at is None


def test_a_fault_in_the_forecasts_keeps_no_handler_from_being_told(db, clock):
    built = flow(count).on_deadline(alert).on_failure(handlers.failure_hook)
    run = built.dispatch(deadline=MINUTE)
    clock.tick(HOUR)
    with mock.patch.object(risks, "horizons", side_effect=ValueError), pytest.raises(ValueError):  # noqa: PT011
        queuety.check_deadlines()
    assert (trail.alerts(), len(trail.read("on_failure"))) == ([run], 1)


def test_a_worker_warns_before_the_miss_and_counts_it_afterwards(workers):
    built = flow(count).delay(hours=1).on_at_risk(alert).on_deadline(handlers.failure_hook)
    workers.start_and_wait(DEADLINE_CHECK_INTERVAL=0.1)
    run = built.dispatch(deadline=HOUR / 2)
    wait_until(trail.alerts)
    assert (status(run), trail.read("on_failure")) == ("running", [])
    Workflow.objects.update(deadline_at=Workflow.objects.get().created_at)
    [record] = wait_until(lambda: DeadlineReport().records)
    assert (record.met, record.missed, DeadlineResult.objects.count()) == (0, 1, 0)


@pytest.fixture
def history(sim):
    """Three runs meet their deadline and two miss it, of which one is retried in vain."""
    built = waits("read", "<b>write</b>", minutes=100, name="<i>import</i>")
    runs = play(sim, built, [[5, 10], [5, 10], [50, 45], [5, 200], [20, 200]])
    queuety.retry_workflow(runs[-1])
    queuety.cancel_workflow(built.dispatch())
    flow(count).dispatch()
    sim.advance(minutes=5)


def test_the_report_counts_each_deadline_once_and_pruning_changes_nothing(sim, history):
    sim.advance(days=2)
    prune()
    assert (
        Workflow.objects.count(),
        report("deadlines", "report", "--over", "day")["workflows"],
    ) == (0, [])
    [found] = report("deadlines", "report")["workflows"]
    assert (found["met"], found["missed"]) == (3, 2)
    assert found["used"] == [0, 2, 0, 0, 0, 0, 0, 0, 0, 1, 2]
    assert [sum(each[key] for each in found["trend"]) for key in ("met", "missed")] == [3, 2]
    assert [(each["name"], each["runs"]) for each in found["longest_steps"]] == [
        ("<b>write</b>", 2)
    ]


def test_a_run_that_completes_late_between_checks_has_missed(db, clock):
    run = flow(count).dispatch(deadline=MINUTE)
    clock.tick(HOUR)
    once()
    assert (queuety.check_deadlines(), status(run)) == (0, "completed")
    assert [(each.met, each.missed) for each in DeadlineReport().records] == [(0, 1)]


@pytest.mark.any_database
def test_the_page_and_prometheus_have_the_results_and_the_runs_at_risk(sim, history, admin_client):
    run = functions.count_to.using(deadline=HOUR).dispatch(2, 7200)
    sim.advance(minutes=2)
    response = admin_client.get(f"{pages.ROOT}deadlines/")
    text = pages.words(response)
    assert "<i>import</i> 60% met their deadline: 3 did, and 2 did not." in text
    assert "the most time went to <b>write</b> in 2 runs (1 h 27 min on average)." in text
    assert "Its deadline is in 58 min, and it is expected to end 1 h after the deadline." in text
    assert "<b>write" not in response.text
    assert pages.listed(admin_client, deadline="risk") == [run]
    assert "1 at risk" in pages.words(admin_client.get(f"{pages.ROOT}overview/"))
    assert "the rest Forecast: 1 h 58 min" in pages.page(admin_client, run)
    (registry := CollectorRegistry()).register(QueuetyCollector())
    outcomes = ({"workflow": "<i>import</i>", "outcome": each} for each in ("met", "missed"))
    assert [registry.get_sample_value("queuety_deadlines_total", each) for each in outcomes] == [
        3,
        2,
    ]
    assert registry.get_sample_value("queuety_workflows_at_risk") == 1
    after = pages.Form(response, "extend").post(admin_client, more="1d")
    assert "No run is forecast to miss its deadline" in pages.words(after)


def test_a_check_that_loses_the_database_for_a_moment_is_made_again_at_once(db):
    run = queuety.workflow("doomed").delay(hours=2).must_complete_within(hours=1).dispatch()
    task = checks.Risks(on_hooks=lambda: None)

    def refuse(*args):
        raise InterfaceError

    with connection.execute_wrapper(refuse), pytest.raises(InterfaceError):
        task(database())
    while not task.has_caught_up:
        task(database())
    assert queuety.workflow_status(run).at_risk
