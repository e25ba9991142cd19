"""Tenants take turns in a queue, and any number of queues takes a fixed number of statements."""

import random
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

import queuety
from queuety.db import database
from queuety.db import jobs as stored
from queuety.db.backends.base import Lock
from queuety.db.lines import Lines
from queuety.engine.claim import Capacity, Claimant
from queuety.engine.queues import QueueSelector
from queuety.engine.turns import Position, take_turns
from queuety.engine.work_cycle import work_cycle
from queuety.jobs.lifecycle import Ending, Outcome
from queuety.models import Job
from queuety.statuses import Lane
from tests.support import jobs
from tests.support.driving import finish, flow, in_thread, once, with_row_locks
from tests.support.handlers import nothing, scripted


class Worker:
    """Polls, records and claims as a worker with quick handlers does."""

    def __init__(self):
        self.selector = QueueSelector()

    def claim(self, room, finished=()):
        selector, db = self.selector, database()
        selector.update(stored.poll(db, Lane.SHARED, None, selector.heads).heads, 0)
        capacity = Capacity(Claimant(1), Lane.SHARED, None, room, room, True)
        assert (
            work_cycle(db, capacity, selector, [Outcome(job, Ending.SUCCEEDED) for job in finished])
            == []
        )
        return [claim.job for claim in capacity.claimant.claims]


def dispatch(tenant, count, **options):
    with queuety.tenant(tenant):
        return jobs.echo.using(**options).dispatch_many([{}] * count)


def tenants(claimed):
    return [job.tenant for job in claimed]


@pytest.mark.parametrize(("large", "small"), [("a", "b"), ("b", "a"), ("", "é"), ("a", "")])
def test_a_job_does_not_wait_for_another_tenants_urgent_backlog(db, large, small):
    worker = Worker()
    dispatch(large, 50, expires=timedelta(minutes=1))
    assert tenants(worker.claim(3)) == [large] * 3
    dispatch(small, 1)
    assert small in tenants(worker.claim(1) + worker.claim(1))


def test_a_tenant_that_is_alone_gets_all_the_room_and_its_urgent_work_goes_first(db):
    worker = Worker()
    dispatch("a", 40), dispatch("b", 1)
    [urgent] = dispatch("a", 1, expires=timedelta(minutes=1))
    claimed = worker.claim(32)
    assert (claimed[0].id, Counter(tenants(claimed))) == (urgent, {"a": 31, "b": 1})


def test_a_trickle_of_higher_priority_does_not_disturb_the_turns_below_it(db):
    worker, served = Worker(), []
    for tenant in ("", "a", "b"):
        dispatch(tenant, 10)
    for _ in range(6):
        dispatch("z", 1, priority=5)
        served += tenants(worker.claim(2))
    assert served == ["z", "", "z", "a", "z", "b"] * 2


@pytest.mark.parametrize(("busy", "other"), [("a", "b"), ("b", "a"), ("", "a"), ("a", "")])
def test_one_tenants_next_steps_leave_room_for_another_tenants_job(db, busy, other):
    worker = Worker()
    with queuety.tenant(busy):
        flow(*[nothing] * 5).dispatch_many([{}] * 8)
    running = worker.claim(8)
    dispatch(other, 1)
    running = worker.claim(8, running)
    assert other in tenants(running) + tenants(worker.claim(8, running))


@pytest.mark.parametrize("seed", range(4))
def test_every_job_is_claimed_once_by_priority_and_in_order_within_its_tenant(db, seed):
    chance, worker, expected = random.Random(seed), Worker(), []
    for _ in range(15):
        tenant, priority = chance.choice(["", "a", "B", "b", "c d"]), chance.choice([0, 0, 3, -1])
        expected += dispatch(tenant, chance.choice([1, 2, 25]), priority=priority)
    claimed = []
    while len(claimed) < len(expected):
        room = chance.choice([1, 3, 20])
        claimed += (batch := worker.claim(room))
        assert len(batch) == room or len(claimed) == len(expected)
    assert sorted(job.id for job in claimed) == expected
    assert (priorities := [job.priority for job in claimed]) == sorted(priorities, reverse=True)
    for line in {(job.tenant, job.priority) for job in claimed}:
        ids = [job.id for job in claimed if (job.tenant, job.priority) == line]
        assert ids == sorted(ids)


@pytest.mark.parametrize("backlog", [5, 150])
def test_the_simulator_and_once_take_turns_too(sim, script, backlog):
    order = []
    script(lambda state: order.append(queuety.current().tenant))
    for run in (sim.drain, lambda: once("--batch-size", "4")):
        for tenant, count in [("a", backlog), ("b", 2)]:
            with queuety.tenant(tenant):
                flow(scripted).dispatch_many([{}] * count)
        run()
        assert order[:4] == ["a", "b", "a", "b"]
        order.clear()


def test_processes_that_run_one_job_each_still_reach_every_tenant(db):
    for tenant in "abc":
        dispatch(tenant, 5)
    for _ in range(3):
        once("--batch-size", "1")
    for _ in range(3):
        finish(SimpleNamespace(job=Worker().claim(1)[0]))
    done = Job.objects.filter(status="completed").order_by("finished_at")
    assert [job.tenant for job in done] == [*"abcabc"]


def test_polling_and_claiming_take_as_many_statements_for_300_queues_as_for_30(db):
    def statements(count):
        for n in range(count):
            dispatch(None, 2, queue=f"queue {n}")
        with CaptureQueriesContext(connection) as queries:
            first = worker.claim(count)
        assert len({job.queue for job in first}) == len(first) == count
        assert len(worker.claim(count + 1)) == count
        return sum(query["sql"].count("SELECT") > 0 for query in queries)

    worker = Worker()
    statements(30)
    assert statements(300) == statements(30) <= 6


@with_row_locks
def test_two_workers_on_many_queues_claim_different_jobs(transactional_db):
    ids = [i for n in range(25) for i in dispatch(None, 2, queue=f"queue {n}")]
    with database().transaction():
        selector = QueueSelector()
        selector.update(stored.poll(database(), Lane.SHARED, None).heads, 0)
        mine = selector.lock(database(), Lines.of_lane(Lane.SHARED), 25)
        theirs = in_thread(Worker().claim, 25).result(20)
    assert sorted(job.id for job in mine + theirs) == ids


def test_no_job_is_taken_twice_if_a_higher_priority_arrives_between_two_reads(db):
    lines, first = Lines.of_lane(Lane.SHARED), dispatch("b", 1, priority=5)
    taken = lines.first(database(), "default", 2, Lock.NONE)
    later, served = dispatch("c", 1, priority=5), {5: Position("a")}
    turns = take_turns(database(), lines, "default", 0, 3, served, Lock.NONE, taken=taken)
    found = taken + [job for turn in turns for job in turn.jobs]
    assert [job.id for job in found] == [*first, *later]
