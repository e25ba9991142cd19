"""Urgent work goes first, and a deadline reaches everything that it bounds."""

import random
from datetime import timedelta

import pytest

import queuety
from queuety import durable
from queuety.db import database
from queuety.db import jobs as stored
from queuety.db.lines import Lines
from queuety.engine.claim import Capacity, Claimant
from queuety.engine.queues import QueueSelector
from queuety.engine.work_cycle import work_cycle
from queuety.jobs.lifecycle import EXPIRED, Ending, Outcome
from queuety.models import Job, LogEvent
from queuety.statuses import UNRANKED, Lane
from queuety.worker.once import work_once
from tests.support import functions, handlers, jobs, trail
from tests.support.driving import HOUR, START, claim, drain, finish, flow, job_state, state
from tests.support.handlers import count

MINUTE = timedelta(minutes=1)
one, two = flow(count), flow(count, count)


def in_line(queue="default"):
    """The workflow of each ready job, or else the job's id negated, as a worker would take them."""
    found = Lines.of_lane(Lane.SHARED).first(database(), queue, 1000, stored.Lock.NONE)
    return [job.workflow_id or -job.id for job in found]


def cycle(outcomes, room):
    """Poll, record and claim as a worker with quick handlers does."""
    polled, selector = stored.poll(database(), Lane.SHARED, None), QueueSelector()
    selector.update(polled.heads, 0)
    capacity = Capacity(Claimant(1), Lane.SHARED, None, room, room, True)
    assert (
        work_cycle(
            database(),
            capacity,
            selector,
            [Outcome(each.job, Ending.SUCCEEDED) for each in outcomes],
        )
        == []
    )
    return capacity.claimant.claims


@pytest.mark.parametrize("window", [3600, 600, 0])
def test_jobs_go_by_priority_and_then_by_deadline_or_due_time_plus_the_window(
    db, clock, settings, window
):
    settings.QUEUETY = {"URGENCY_WINDOW": window}
    chance, keys = random.Random(window), {}
    for _ in range(80):
        now = clock.tick(timedelta(minutes=chance.randrange(1, 4))).replace(tzinfo=START.tzinfo)
        left, priority = timedelta(seconds=chance.randrange(1, 7200)), chance.choice([0, 0, 0, 1])
        built = flow(count, priority=priority)
        kind = chance.choice(["none", "hard", "soft", "both", "job"])
        if kind == "job":
            key = -jobs.echo.using(expires=left, priority=priority).dispatch()
        else:
            built = built.should_complete_within(left) if kind in ("soft", "both") else built
            key = built.dispatch(deadline={"hard": left, "both": 2 * left}.get(kind))
        latest = now + timedelta(seconds=window)
        keys[key] = (-priority, latest if kind == "none" else min(latest, now + left), now)
    assert in_line() == sorted(keys, key=keys.get)


def test_an_urgent_run_passes_a_backlog_at_every_step_and_at_a_limit(db):
    limited = flow(count, count, concurrency=queuety.Concurrency(1))
    backlog = limited.dispatch_many([{}] * 5)
    urgent = limited.dispatch(deadline=timedelta(seconds=30))
    drain()
    assert [entry.workflow for entry in trail.read("step")][:3] == [urgent, urgent, backlog[0]]


def test_a_next_step_is_not_handed_off_past_more_urgent_work(db):
    relaxed = two.dispatch()
    [first] = cycle([], 1)
    one.dispatch()
    urgent, later = two.dispatch(deadline=MINUTE), two.dispatch(deadline=2 * MINUTE)
    order, running = [], first
    for _ in range(4):
        [running] = cycle([running], 1)
        order.append(running.job.workflow_id)
    assert order == [urgent, urgent, later, later]
    assert relaxed in in_line()


def test_the_queue_with_urgent_work_is_served_first(db):
    flow(count, queue="a").dispatch()
    urgent = flow(count, queue="b").dispatch(deadline=MINUTE)
    assert cycle([], 1)[0].job.workflow_id == urgent


def test_a_lost_deadline_gives_no_advantage_and_an_extension_moves_the_job(db, clock):
    late = two.dispatch(deadline=MINUTE)
    clock.tick(2 * MINUTE)
    waiting = one.dispatch()
    clock.tick(MINUTE)
    work_once(batch_size=1)  # A worker would expire the run instead.
    assert in_line() == [waiting, late]
    queuety.extend_deadline(late, MINUTE)
    assert in_line() == [late, waiting]
    queuety.extend_deadline(late, days=1)
    assert in_line() == [waiting, late]


def test_a_retry_keeps_its_urgency_while_it_sleeps(db, clock):
    urgent = flow(count, backoff=10).dispatch(deadline=MINUTE)
    finish(claim()[0], Ending.FAILED)
    one.dispatch()
    clock.tick(timedelta(seconds=20))
    assert claim(1)[0].job.workflow_id == urgent


def test_jobs_from_before_the_upgrade_keep_their_order_and_are_not_urgent(db, clock):
    runs = [clock.tick(MINUTE) and one.dispatch() for _ in range(3)]
    Job.objects.update(rank_at=UNRANKED)
    Job.objects.filter(workflow=runs[2]).update(run_at=START)
    assert stored.poll(database(), Lane.SHARED, None).heads["default"].urgent_at is None
    assert [*in_line(), newer := one.dispatch()] == in_line() == [runs[2], *runs[:2], newer]


@pytest.mark.parametrize(
    ("own", "expected"), [(None, HOUR / 2), (2 * HOUR, HOUR / 2), (MINUTE, MINUTE)]
)
def test_a_child_sees_the_earlier_deadline_and_takes_its_place_by_it(sim, script, own, expected):
    script(lambda state: {"left": queuety.current().time_left()})
    child = flow(handlers.scripted)
    child = child.must_complete_within(own) if own else child
    middle = queuety.workflow("middle").run_workflow(child)
    backlog = one.dispatch()
    parent = queuety.workflow("parent").run_workflow(middle).dispatch(deadline=HOUR / 2)
    assert in_line() == [parent + 2, backlog]
    sim.drain()
    assert state(parent)["left"] == expected


def test_an_independent_workflow_does_not_inherit_a_deadline(db):
    queuety.workflow("parent").start_workflows("xs", one).delay(9).dispatch(
        {"xs": [1]}, deadline=MINUTE
    )
    assert claim()[0].deadline_at is None


def test_an_extension_reaches_the_children_of_a_function(sim, monkeypatch):
    async def body(_):
        await durable.gather([flow(count, queue="slow").call()])

    monkeypatch.setitem(functions.bodies, "body", body)
    queuety.pause_queue("slow")
    backlog = flow(count, queue="slow").dispatch()
    parent = functions.scripted.using(deadline=MINUTE).dispatch("body")
    assert in_line() == [parent]
    sim.advance(1)
    assert in_line("slow") == [parent + 1, backlog]
    queuety.extend_deadline(parent, days=1)
    queuety.resume_queue("slow")
    assert [each.deadline_at for each in claim()] == [None, START + MINUTE + 24 * HOUR]


@pytest.mark.parametrize("expires", [60, MINUTE, START + MINUTE])
def test_a_job_that_has_not_started_in_time_is_buried_and_can_be_retried(db, clock, expires):
    job = jobs.echo.using(expires=expires).dispatch()
    clock.tick(MINUTE)
    drain()
    snapshot = queuety.job_status(job)
    assert (snapshot.error_message, snapshot.attempts, trail.read()) == (EXPIRED, 0, [])
    assert list(LogEvent.objects.values_list("event", flat=True)) == ["job_buried"]
    queuety.retry_job(job)
    drain()
    assert job_state(job) == "completed"


def test_a_check_buries_an_expired_job_that_no_worker_reaches(sim):
    queuety.pause_queue("default")
    limited = jobs.for_tenant.using(expires=90, unique_key="k")
    expiring = [jobs.echo.using(expires=90).dispatch(), limited.dispatch(1)]
    sim.advance(60)
    assert {job_state(job) for job in expiring} == {"pending"}
    sim.advance(60)
    assert {queuety.job_status(job).error_message for job in expiring} == {EXPIRED}
    again = limited.dispatch(2)
    queuety.resume_queue("default")
    sim.drain()
    assert job_state(again) == "completed"


@queuety.job(expires=60)
def send_code(wait, backs_off):
    trail.leave("step")
    if len(trail.steps()) == 1:
        raise ConnectionError("down") if backs_off else queuety.RetryLater(wait)


@pytest.mark.parametrize("backs_off", [False, True])
@pytest.mark.parametrize(("wait", "queue_stops"), [(30, False), (30, True), (600, False)])
def test_no_attempt_starts_after_the_expiry(sim, wait, queue_stops, backs_off):
    job = send_code.using(backoff=wait).dispatch(wait, backs_off)
    sim.drain()
    if queue_stops:
        queuety.pause_queue("default")
        sim.advance(59)
        sim._frozen.tick(1)
        queuety.resume_queue("default")
    sim.advance(hours=1)
    if wait < 60 and not queue_stops:
        assert (job_state(job), len(trail.steps())) == ("completed", 2)
        return
    message = queuety.job_status(job).error_message
    assert (job_state(job), len(trail.steps())) == ("buried", 1)
    assert message.startswith("It expired before")
    assert ("ConnectionError: down" in message) == backs_off


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jobs.echo.using(expires=0), "more than zero"),
        (lambda: jobs.echo.using(expires="1h"), "number of seconds or a timedelta"),
        (lambda: jobs.echo.using(expires=START.replace(tzinfo=None)), "needs a time zone"),
        (lambda: queuety.job(expires=START), "belongs to one dispatch"),
        (lambda: jobs.echo.using(expires=5, delay=10).dispatch(), "would expire before it is due"),
        (lambda: queuety.chain([jobs.echo.using(expires=5).call()]), "has expires"),
    ],
)
def test_a_mistake_with_expires_is_explained(mistake, message):
    with pytest.raises(queuety.InvalidValue, match=message):
        mistake()
