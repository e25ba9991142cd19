"""In a durable function, the recorded times decide, and no call is made twice."""

from contextlib import suppress

import pytest

import queuety
from queuety import durable
from queuety.models import Job, SlaClock
from queuety.worker.functions.cache import cache
from tests.slas.conftest import standing
from tests.support import slas, trail
from tests.support.driving import HOUR, START, drain, events, status, wait_until
from tests.support.functions import bodies, fragile, note, scripted
from tests.support.slas import office, reply, resolve, ticket, told


@durable.workflow(sla=reply)
async def report(body):
    await bodies[body](None)


def measurements():
    return list(SlaClock.objects.order_by("pk").values_list("status", flat=True))


@pytest.mark.parametrize("first", [queuety.check_deadlines, drain])
@pytest.mark.parametrize("has_begun", [True, False])
@pytest.mark.parametrize(("hours", "expected"), [(3, "met"), (4.5, "missed")])
def test_a_reply_counts_from_when_it_was_sent_although_every_worker_was_down(
    down, first, has_begun, hours, expected
):
    run = ticket.dispatch()
    if has_begun:
        drain()
    down(hours)
    queuety.signal(run, "agent_replied")
    queuety.signal(run, "status", "asked_customer")
    down(100)
    first()
    queuety.check_deadlines()
    assert [standing(run), standing(run, "resolve")] == [(expected, hours), ("paused", hours)]
    assert (told(), told("warned")) == (["reply"] * (expected == "missed"), [])


def test_a_function_that_never_ran_has_its_miss_told_by_a_check_alone(down):
    run = ticket.dispatch()
    down(11)
    queuety.check_deadlines()
    assert sorted(told()) == ["reply", "resolve"]
    assert status(run) == "waiting_for_signal"


@pytest.mark.parametrize("through", ["a sleep", "a child", "a gather", "a timeout", "a race"])
def test_what_ended_in_time_during_an_outage_raises_no_alarm(down, write, through):
    async def child(_):
        await durable.sleep(3600)

    async def body(_):
        with reply, suppress(durable.TimedOut):
            await {
                "a sleep": lambda: durable.sleep(3600),
                "a child": lambda: scripted.call("child"),
                "a gather": lambda: durable.gather([scripted.call("child"), note.call()]),
                "a race": lambda: durable.first(a=scripted.call("child"), b=durable.sleep(10**6)),
                "a timeout": lambda: durable.wait_for_signal("never", timeout=3600),
            }[through]()

    write(child)
    run = scripted.dispatch(write(body))
    drain()
    down(100)
    queuety.check_deadlines()
    drain()
    queuety.check_deadlines()
    assert (standing(run), told()) == (("met", 1), [])


def test_a_step_that_waits_for_a_worker_does_not_keep_back_the_alarm(down, write):
    async def child(_):
        await note.using(queue="unserved").call()

    async def body(_):
        with reply:
            await scripted.call("child")

    write(child)
    scripted.dispatch(write(body))
    queuety.worker.once.work_once(("default",))
    queuety.worker.once.work_once(("default",))
    down(5)
    queuety.check_deadlines()
    assert told() == ["reply"]


def test_a_blocked_function_does_not_keep_back_the_alarm(start, write, sim):
    async def body(_):
        with reply:
            await durable.wait_for_signal("go")

    run = start(body)

    async def body(_):
        await durable.wait_for_signal("other")

    write(body)
    queuety.signal(run, "go")
    sim.advance(hours=5)
    assert (told(), "job_blocked" in events(run)) == (["reply"], True)


def test_calls_from_outside_keep_their_order_among_those_of_a_function_that_is_behind(down, write):
    async def body(_):
        while True:
            reply.start()
            await durable.wait_for_signal("customer_wrote")

    run = scripted.dispatch(write(body))
    down(1)
    reply.change(run, hours=3)
    reply.meet(run)
    down(1)
    queuety.signal(run, "customer_wrote")
    down(2)
    reply.meet(run)
    down(100)
    queuety.check_deadlines()
    assert (measurements(), standing(run), told()) == (["met", "met"], ("met", 2), [])


def test_an_adjustment_from_outside_shows_at_once_and_outlasts_a_functions_earlier_one(down, write):
    async def body(_):
        reply.start()
        await durable.wait_for_signal("asked_customer")
        reply.pause()
        reply.change(hours=9)
        await durable.wait_for_signal("never")

    run = scripted.dispatch(write(body))
    drain()
    queuety.signal(run, "asked_customer")
    down(1)
    reply.resume(run)
    reply.change(run, hours=5)
    assert queuety.workflow_status(run).slas["reply"].goal == 5 * HOUR
    down(2)
    drain()
    assert standing(run) == ("running", 2)
    assert queuety.workflow_status(run).slas["reply"].goal == 5 * HOUR


def test_a_call_that_waits_for_a_function_makes_it_urgent_and_then_takes_it_from_its_queue(down):
    run = ticket.dispatch()
    resolve.change(run, hours=1)
    assert Job.objects.get().rank_at < START
    down(minutes=1)
    queuety.check_deadlines()
    assert SlaClock.objects.get(name="resolve").due_at == START + HOUR


def test_a_late_start_by_a_function_does_not_undo_a_reply_from_outside(down, write):
    async def body(_):
        while True:
            reply.start()
            await durable.wait_for_signal("customer_wrote")

    run = scripted.dispatch(write(body))
    drain()
    down(1)
    queuety.signal(run, "customer_wrote")
    down(1)
    reply.meet(run)
    assert standing(run) == ("met", 2)
    down(100)
    drain()
    assert (measurements(), told()) == (["met"], [])


def test_a_late_call_from_outside_raises_no_alarm_for_a_pause_that_came_in_time(down):
    run = ticket.dispatch()
    drain()
    down(1)
    queuety.signal(run, "agent_replied")
    queuety.signal(run, "status", "asked_customer")
    down(100)
    resolve.change(run, hours=20)
    drain()
    assert (standing(run, "resolve"), told()) == (("paused", 1), [])
    assert queuety.workflow_status(run).slas["resolve"].goal.total_seconds() == 20 * 3600


def test_an_exception_that_is_caught_cancels_a_clock_and_ends_a_pause(start, sim):
    async def body(_):
        resolve.start()
        with suppress(durable.TimedOut), reply, resolve.paused():
            await durable.wait_for_signal("never", timeout=3600)
        await durable.wait_for_signal("go")

    run = start(body)
    sim.advance(hours=3)
    assert [standing(run), standing(run, "resolve")] == [("cancelled", 1), ("running", 2)]


def test_the_calls_after_a_caught_exception_count_although_the_function_then_fails(start, sim):
    async def body(_):
        resolve.start()
        try:
            with reply:
                await durable.wait_for_signal("never", timeout=3600)
        except durable.TimedOut:
            resolve.meet()
            raise queuety.Fail("Nobody replied") from None

    run = start(body)
    sim.advance(hours=20)
    assert [standing(run), standing(run, "resolve"), told()] == [("cancelled", 1), ("met", 1), []]


@pytest.mark.parametrize("cause", ["a step", "the function"])
def test_a_retry_goes_on_with_the_same_clocks(start, sim, cause):
    async def body(_):
        await note.call()
        with resolve:
            pass
        with reply:
            if cause == "a step":
                await fragile.call()
            elif not (trail.folder() / "mended").exists():
                raise queuety.Fail("no")

    run = start(body)
    sim.advance(hours=1)
    queuety.retry_workflow(run)
    sim.advance(hours=1)
    assert (status(run), standing(run)) == ("failed", ("running", 2))
    trail.open_gate("mended")
    queuety.retry_workflow(run)
    sim.drain()
    assert (status(run), standing(run), measurements()) == ("completed", ("met", 2), ["met"] * 2)


def test_an_event_that_was_published_in_time_during_an_outage_raises_no_alarm(down, write):
    async def body(_):
        with reply:
            await durable.wait_for_event("paid:7")

    run = scripted.dispatch(write(body))
    drain()
    down(1)
    queuety.publish("paid:7")
    down(100)
    queuety.check_deadlines()
    assert (standing(run), told()) == (("met", 1), [])


def test_clocks_carry_on_when_a_run_continues_as_new(start, sim):
    async def body(rounds):
        with resolve:
            with reply:
                await note.call()
                await durable.sleep(3600)
            if (rounds or 0) < 2:
                await durable.continue_as_new("body", (rounds or 0) + 1)

    run = start(body)
    sim.advance(hours=9)
    assert (standing(run, "resolve"), measurements()) == (("met", 3), ["met"] * 4)


@pytest.mark.parametrize(("hour", "expected"), [(5.5, "met"), (6.5, "missed")])
def test_a_tenants_report_that_starts_at_two_is_due_by_six(down, write, hour, expected):
    async def body(_):
        await durable.sleep_until(START + hour * HOUR)

    with queuety.tenant("acme"):
        queuety.set_schedule("report", report, payload={"body": write(body)}, cron="0 2 * * *")
    for wait in (3, 9):
        down(wait)
        drain()
        queuety.check_deadlines()
    clock = SlaClock.objects.get()
    assert (clock.status, clock.due_at, clock.tenant) == (expected, START + 6 * HOUR, "acme")
    assert told() == ["reply"] * (expected == "missed")


def test_a_replay_starts_no_clock_again(start, sim):
    async def body(_):
        for _ in range(3):
            with reply:
                await durable.wait_for_signal("go")
            await note.call()

    run = start(body)
    for _ in range(3):
        cache.clear()
        sim.advance(hours=1)
        queuety.signal(run, "go")
    sim.drain()
    assert measurements() == ["met"] * 3


async def conversation(_):
    with reply:
        await note.call()
    resolve.start()
    await durable.wait_for_signal("first")
    with reply, resolve.paused():
        await durable.wait_for_signal("second")


def test_a_rewind_takes_back_what_the_discarded_steps_began(start, sim):
    run = start(conversation)
    queuety.signal(run, "first")
    sim.advance(hours=1)
    queuety.rewind_workflow(run, "note")
    sim.advance(hours=2)
    assert [standing(run), standing(run, "resolve")] == [("cancelled", 1), ("running", 2)]


def test_a_fork_starts_afresh_the_clocks_that_were_open(start, sim):
    run = start(conversation)
    queuety.signal(run, "first")
    sim.advance(hours=1)
    copy = queuety.fork_workflow(run)
    sim.advance(hours=2)
    assert [standing(copy), standing(copy, "resolve")] == [("running", 2), ("paused", 0)]
    assert (standing(run), SlaClock.objects.filter(workflow=copy).count()) == (("running", 3), 2)


def test_an_export_has_its_clocks_which_raise_no_alarm_until_the_copy_is_resumed(start, sim):
    run = start(conversation)
    queuety.signal(run, "first")
    sim.advance(hours=1)
    copy = queuety.replay_workflow(queuety.export_workflow(run))
    assert queuety.workflow_status(copy).slas == queuety.workflow_status(run).slas
    sim.advance(hours=4)
    assert told(workflow=copy) == []
    queuety.resume_workflow(copy)
    queuety.signal(copy, "second")
    sim.drain()
    assert (standing(copy), told(workflow=copy)) == (("missed", 5), ["reply"])
    assert SlaClock.objects.filter(workflow=copy).count() == 3


def test_a_change_that_the_clocks_calendar_cannot_take_is_logged_and_fails_nothing(start):
    async def body(_):
        uneven = queuety.BusinessHours("UTC", {"mon": "09:00-17:00", "sat": "09:00-12:00"})
        reply.start(calendar=uneven)
        reply.change(days=1)
        return office.add(durable.now(), hours=1).isoformat()

    run = start(body)
    assert "sla_call_dropped" in events(run)
    assert queuety.workflow_status(run).result == "2030-01-02T10:00:00+00:00"


def test_a_worker_that_does_not_serve_the_queue_still_tells_a_miss_from_a_reply(workers):
    answered, ignored = slas.neglected.dispatch_many([{}, {}])
    queuety.signal(answered, "agent_replied")
    wait_until(lambda: SlaClock.objects.filter(due_at__lt=queuety.clock.now()).count() == 2)
    workers.start("--queue", "default")
    wait_until(lambda: told() and standing(answered, "quick")[0] == "met")
    assert [entry.workflow for entry in trail.read("missed")] == [ignored]
    assert Job.objects.get(workflow=answered, status="pending").queue == "unserved"
