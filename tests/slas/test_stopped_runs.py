"""A reply that came in time raises no alarm if its run stops, and a real miss is still told."""

from datetime import timedelta

import pytest

import queuety
from queuety import durable
from queuety.db import database
from queuety.engine import recovery
from queuety.engine.deadlines import DeadlineCheck
from queuety.models import SlaClock
from tests.slas.conftest import standing
from tests.support import handlers, slas
from tests.support.driving import HOUR, START, drain, flow, status, wait_until
from tests.support.functions import note, scripted
from tests.support.slas import reply, resolve, told

BUILT = (
    queuety.workflow("built")
    .wait_for_signal("agent_replied", sla=reply)
    .then(handlers.count)
    .with_sla(resolve)
)


async def answered(_):
    resolve.start()
    with reply:
        await durable.wait_for_signal("agent_replied")
    await note.call()


async def raced(_):
    resolve.start()
    with reply:
        await durable.first(a=durable.wait_for_signal("agent_replied"), b=durable.sleep(10**7))
    await note.call()


@pytest.fixture(params=[answered, raced, None], ids=["function", "race", "builder"])
def run(request, down, write):
    """A ticket that has waited for an hour."""
    run = scripted.dispatch(write(request.param)) if request.param else BUILT.dispatch()
    drain()
    down(1)
    return run


def look(down, hours):
    down(hours)
    for _ in range(2):  # The first check runs the function, and the second judges the clocks.
        queuety.check_deadlines()


@pytest.mark.parametrize("is_paused_first", [False, True])
def test_a_paused_run_meets_the_clock_that_a_reply_ends_and_misses_the_other(
    run, down, is_paused_first
):
    if is_paused_first:
        queuety.pause_workflow(run)
    queuety.signal(run, "agent_replied")
    queuety.pause_workflow(run)
    look(down, 100)
    assert (status(run), standing(run), told()) == ("paused", ("met", 1), ["resolve"])
    queuety.resume_workflow(run)
    drain()
    assert (status(run), standing(run), SlaClock.objects.count()) == ("completed", ("met", 1), 2)


@pytest.mark.parametrize(("signal", "hours"), [("other", 0), ("agent_replied", 4)])
def test_a_paused_run_misses_if_no_reply_came_in_time(run, down, signal, hours):
    queuety.pause_workflow(run)
    down(hours)
    queuety.signal(run, signal)
    look(down, 4)
    assert (standing(run)[0], told()) == ("missed", ["reply"])


@pytest.mark.parametrize(("hours", "missed"), [(5, []), (20, ["resolve"])])
def test_a_run_that_is_cancelled_in_an_outage_keeps_its_reply(run, down, hours, missed):
    queuety.signal(run, "agent_replied")
    down(hours)
    queuety.cancel_workflow(run)
    look(down, 100)
    assert (standing(run), told()) == (("met", 1), missed)
    assert queuety.workflow_status(run).slas["resolve"].ended_at == START + (1 + hours) * HOUR


@pytest.mark.parametrize("minutes", [30, 90])
def test_a_run_that_expires_keeps_its_reply(run, down, minutes):
    queuety.set_deadline(run, START + timedelta(minutes=minutes))
    queuety.signal(run, "agent_replied")
    look(down, 100)
    assert (status(run), standing(run), told()) == ("failed", ("met", 1), ["resolve"])
    queuety.retry_workflow(run, 3600)
    drain()
    assert (status(run), SlaClock.objects.count()) == ("completed", 2)


@pytest.mark.parametrize(("event", "expected"), [("answer", "met"), ("unknown", "missed")])
def test_a_paused_machine_meets_the_clock_of_a_state_that_an_event_leaves(sim, event, expected):
    built = queuety.machine("m").state("new", sla=reply).on("answer", "done")
    queuety.pause_workflow(run := built.state("done", final=True).dispatch())
    queuety.signal(run, event)
    sim.advance(hours=5)
    assert (status(run), standing(run)[0]) == ("paused", expected)


def test_a_clock_that_a_paused_function_would_start_is_told_when_it_is_missed(start, sim):
    async def body(_):
        resolve.start()
        await durable.wait_for_signal("customer_wrote")
        with reply:
            await durable.wait_for_signal("agent_replied")

    run = start(body)
    queuety.pause_workflow(run)
    queuety.signal(run, "customer_wrote")
    sim.advance(hours=4)
    assert told() == ["reply"]


def test_a_cancelled_function_that_cannot_be_replayed_has_its_clocks_cancelled(start, sim, write):
    run = start(answered)

    async def changed(_):
        await durable.wait_for_signal("other")

    changed.__name__ = "answered"
    write(changed)
    queuety.signal(run, "agent_replied")
    queuety.cancel_workflow(run)
    sim.advance(hours=20)
    assert (standing(run), told()) == (("cancelled", 0), [])


@pytest.mark.parametrize("is_child", [False, True])
@pytest.mark.parametrize(("seconds", "expected"), [(-1, []), (2, ["reply"])])
def test_a_check_gives_a_worker_time_to_record_a_job_that_finished_as_it_was_due(
    down, script, monkeypatch, is_child, seconds, expected
):
    def record_after_a_check(*given, **named):
        monkeypatch.setattr(recovery, "record_through_outages", record)
        down(seconds=2)
        DeadlineCheck(database()).advance()
        return record(*given, **named)

    record = recovery.record_through_outages
    monkeypatch.setattr(recovery, "record_through_outages", record_after_a_check)
    script(lambda state: down(4, seconds=seconds) and None)
    built = flow(handlers.scripted)
    built = queuety.workflow("parent").run_workflow(built) if is_child else built
    run = built.with_sla(reply).dispatch()
    drain()
    look(down, 1)
    assert (standing(run)[0], told()) == ("missed" if expected else "met", expected)


def test_a_real_worker_looks_ahead_for_a_paused_run(workers):
    run = slas.ticket.dispatch()
    workers.start()
    wait_until(lambda: status(run) == "waiting_for_signal")
    queuety.pause_workflow(run)
    queuety.signal(run, "agent_replied")
    wait_until(lambda: standing(run)[0] == "met")
    assert status(run) == "paused"


def test_a_job_that_goes_on_running_has_its_miss_told(sim, script):
    seen = []
    script(lambda state: seen.extend(sim.advance(hours=4, minutes=1) and told()))
    flow(handlers.scripted).with_sla(reply).dispatch()
    sim.drain()
    assert seen == ["reply"]
