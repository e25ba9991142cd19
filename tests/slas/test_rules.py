"""The eight rules, with clocks that are moved from outside."""

import logging
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

import queuety
from queuety import InvalidContext, InvalidDefinition, InvalidTransition, InvalidValue, Sla
from queuety.models import Job, SlaClock
from tests.slas.conftest import standing
from tests.support import handlers, trail
from tests.support.driving import HOUR, START, drain, events, flow, status
from tests.support.slas import missed, office, reply, resolve, told

WAITS = queuety.workflow("waits").wait_for_signal("go")


@pytest.mark.parametrize("state", ["running", "waiting_for_signal", "paused", "failed"])
def test_a_warning_and_a_miss_are_told_once_and_fail_nothing(sim, state, caplog):
    built = {
        "running": queuety.workflow("sleeps").delay(days=9),
        "failed": flow(handlers.explode, max_attempts=1),
    }.get(state, WAITS)
    run, sent = built.with_sla(resolve).dispatch({"n": 1, "_key": 2}), []
    if state == "paused":
        queuety.pause_workflow(run)
    queuety.signals.sla_missed.connect(receiver := lambda **given: sent.append(given))
    sim.advance(hours=4, minutes=59)
    assert told("warned") == []
    sim.advance(minutes=1)
    assert (told("warned"), told()) == (["resolve"], [])
    sim.advance(days=2)
    queuety.signals.sla_missed.disconnect(receiver)
    assert (told("warned"), told(), status(run)) == (["resolve"], ["resolve"], state)
    assert trail.read("missed")[0].state == {"n": 1}
    assert [(each["workflow_id"], each["sla"]) for each in sent] == [(run, "resolve")]
    assert events(run).count("sla_missed") == 1
    [line] = [each for each in caplog.records if getattr(each, "event", "") == "sla_missed"]
    assert line.levelno == logging.WARNING
    assert standing(run, "resolve") == ("missed", 53)


@pytest.mark.parametrize("chosen", [{"events": ["sla.missed"]}, {}], ids=["named", "by default"])
def test_a_miss_is_a_webhook(sim, settings, chosen):
    endpoint = {"url": "http://127.0.0.1/", "secret": "whsec_" + "a" * 32}
    settings.QUEUETY = {"WEBHOOKS": [endpoint | chosen]}
    sim.replace("queuety.webhooks.send", lambda **given: sent.append(given))
    run, sent = WAITS.with_sla(reply).dispatch(), []
    sim.advance(hours=5)
    assert [(e["event"], e["data"]["workflow_id"], e["data"]["sla"]) for e in sent] == [
        ("sla.missed", run, "reply")
    ]


@pytest.mark.parametrize("verb", ["meet", "pause", "cancel"])
def test_a_call_that_is_a_second_late_is_a_miss_although_no_check_has_looked(down, verb):
    early, late = WAITS.with_sla(reply).dispatch_many([{}, {}])
    down(4, seconds=-1)
    getattr(reply, verb)(early)
    down(seconds=2)
    getattr(reply, verb)(late)
    down(1)
    queuety.check_deadlines()
    assert (told(workflow=early), told(workflow=late)) == ([], ["reply"])
    assert standing(late) == ("missed", 4)


def test_a_miss_is_final_and_its_clock_counts_until_it_is_met(sim):
    run = WAITS.with_sla(reply).dispatch()
    sim.advance(hours=5)
    reply.change(run, hours=100)
    reply.start(run)
    reply.pause(run)
    sim.advance(hours=1)
    reply.resume(run)
    sim.advance(hours=2)
    reply.meet(run)
    sim.advance(hours=200)
    assert (standing(run), told()) == (("missed", 7), ["reply"])
    assert queuety.workflow_status(run).slas["reply"].due_at == START + 4 * HOUR


@pytest.mark.parametrize("is_paused", [False, True])
def test_the_time_used_counts_towards_a_new_goal(sim, is_paused):
    run = WAITS.with_sla(reply).dispatch()
    sim.advance(hours=2)
    reply.change(run, hours=3)
    found = queuety.workflow_status(run).slas["reply"]
    assert (found.due_at, found.goal) == (START + 3 * HOUR, 3 * HOUR)
    if is_paused:
        reply.pause(run)
    reply.change(run, hours=1)
    found = queuety.workflow_status(run).slas["reply"]
    assert (found.status, found.due_at) == ("missed", START + 2 * HOUR)
    sim.drain()
    assert told() == ["reply"]


def test_a_clock_keeps_its_own_calendar_until_it_is_given_another(sim):
    reply.start(run := WAITS.dispatch(), days=1, calendar=office)  # It is New Year's Day.
    assert queuety.workflow_status(run).slas["reply"].due_at == START + (24 + 17.5) * HOUR
    reply.change(run, days=2)
    sim.advance(hours=24 + 10)
    reply.change(run, calendar=None)
    found = queuety.workflow_status(run).slas["reply"]
    assert (found.used, found.goal, found.due_at) == (HOUR, 17 * HOUR, sim.now + 16 * HOUR)


def test_repeating_a_call_changes_nothing_and_a_new_start_measures_again(sim):
    run = WAITS.dispatch()
    for verb, hours in [("start", 1), ("pause", 1), ("resume", 2), ("meet", 2), ("start", 1)]:
        getattr(reply, verb)(run)
        sim.advance(hours=1)
        before = list(SlaClock.objects.values())
        getattr(reply, verb)(str(run))
        assert list(SlaClock.objects.values()) == before
        assert standing(run)[1] == hours
    assert list(SlaClock.objects.order_by("pk").values_list("status", flat=True)) == [
        "met",
        "running",
    ]


def test_an_ending_meets_the_runs_own_slas_and_cancels_the_rest(sim):
    done, cancelled = runs = WAITS.with_sla(resolve).dispatch_many([{}, {}])
    for run in runs:
        reply.start(run)
    sim.advance(hours=1)
    queuety.signal(done, "go")
    queuety.cancel_workflow(cancelled)
    sim.advance(days=1)
    assert [standing(done, "resolve"), standing(done)] == [("met", 1), ("cancelled", 1)]
    assert standing(cancelled, "resolve") == ("cancelled", 1)
    assert trail.read() == []
    resolve.meet(done)
    with pytest.raises(InvalidTransition, match="it is completed"):
        reply.start(done)


def rank(run):
    return Job.objects.get(workflow=run, status="pending", role="step").rank_at


def test_the_nearest_running_sla_makes_a_run_and_its_children_urgent(down):
    urgent = Sla("urgent", seconds=30)
    as_deadline = rank(flow(handlers.count).must_complete_within(30).dispatch())
    assert as_deadline < START
    child = queuety.workflow("middle").run_workflow(flow(handlers.count))
    parent = queuety.workflow("parent").run_workflow(child).with_sla(resolve, urgent).dispatch()
    grandchild = parent + 2
    assert rank(grandchild) == as_deadline
    urgent.pause(parent)
    assert rank(grandchild) == START
    urgent.resume(parent)
    assert rank(grandchild) == as_deadline
    down(seconds=30)
    queuety.check_deadlines()
    assert rank(grandchild) == START


def test_starting_an_sla_ranks_a_waiting_job_again(down):
    run, urgent = flow(handlers.count).dispatch(), Sla("urgent", seconds=30)
    urgent.start(run)
    assert rank(run) < START
    urgent.meet(run)
    assert rank(run) == START


@pytest.mark.parametrize("fails_inside", [True, False])
def test_a_handlers_retry_does_not_measure_again(sim, script, fails_inside):
    @script
    def answer(state):
        is_first = queuety.current().attempt == 1
        with reply:
            assert not (is_first and fails_inside)
        assert not is_first

    run = flow(handlers.scripted, backoff=3600).dispatch()
    sim.advance(hours=2)
    assert (status(run), SlaClock.objects.count()) == ("completed", 1)
    assert standing(run) == ("met", int(fails_inside))


def test_a_call_is_part_of_the_callers_transaction(sim):
    run = WAITS.with_sla(reply).dispatch()
    with transaction.atomic():
        reply.meet(run)
        transaction.set_rollback(True)
    assert standing(run) == ("running", 0)
    async_to_sync(reply.apause)(run)
    assert standing(run) == ("paused", 0)


def test_an_atomic_step_may_meet_a_clock(sim, script):
    script(lambda state: reply.meet())
    run = flow(handlers.scripted, atomic=True).wait_for_signal("go").with_sla(reply).dispatch()
    drain()
    assert (standing(run), status(run)) == (("met", 0), "waiting_for_signal")


def test_a_hook_that_fails_is_retried_as_it_asks_and_then_reported(sim):
    sla = Sla("reply", hours=1, on_missed=handlers.explode, max_attempts=2, backoff=60)
    run = WAITS.with_sla(sla).dispatch()
    sim.advance(hours=2)
    assert (len(trail.steps()), events(run)[-1]) == (2, "hook_failed")
    assert status(run) == "waiting_for_signal"


def test_mistakes_are_refused_with_their_causes(sim):
    run = WAITS.dispatch()
    for error, message, call in [
        (InvalidValue, "more than zero", lambda: Sla("x")),
        (InvalidValue, "name must be", lambda: Sla("", 1)),
        (InvalidDefinition, "between 0 and 1", lambda: Sla("x", 1, warn_at=75)),
        (InvalidValue, "timedelta", lambda: Sla("x", timedelta(days=1), calendar=office)),
        (InvalidValue, "BusinessHours", lambda: Sla("x", 1, calendar="office")),
        (InvalidDefinition, "lambda", lambda: Sla("x", 1, on_missed=lambda state: None)),
        (InvalidDefinition, "takes a queuety.Sla", lambda: WAITS.with_sla("reply")),
        (InvalidDefinition, "one name", lambda: WAITS.with_sla(reply, reply)),
        (InvalidDefinition, "cannot pause", lambda: WAITS.delay(1, sla=reply, pauses=reply)),
        (InvalidDefinition, "no option 'slas'", lambda: WAITS.delay(1, slas=reply)),
        (InvalidContext, "needs the workflow's id", reply.meet),
        (queuety.WorkflowNotFound, "no workflow", lambda: reply.meet(run + 1)),
        (InvalidValue, "needs a duration", lambda: reply.change(run)),
        (InvalidValue, "more than zero", lambda: reply.change(run, hours=-1)),
        (InvalidTransition, "has not started", lambda: reply.change(run, hours=1)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert Sla("x", 1, on_missed=missed).name == "x"
    assert queuety.workflow_status(run).slas == {}
