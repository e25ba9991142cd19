"""A worker claims the jobs that it admits at a limit, and the limit holds however they end."""

import os
import signal
import time
from datetime import timedelta
from itertools import accumulate

import pytest

import queuety
from queuety import Concurrency, Debounce, Rate
from queuety.db import database
from queuety.engine.admission import admit
from queuety.engine.claim import Capacity, Claimant
from queuety.models import Job, Limit, Slot
from queuety.statuses import Lane
from tests.support import handlers, trail
from tests.support.driving import START, all_jobs_finished, claim, flow, wait_until
from tests.support.jobs import echo

pytestmark = pytest.mark.django_db

ONE = Concurrency(1)


def admit_and_claim(room=100, queues=None, **more):
    claimant = Claimant(1)
    admit(database(), Capacity(claimant, Lane.SHARED, queues, room, 4, True, **more))
    return claimant.claims


def ids(claims):
    return [each.job.id for each in claims]


def test_what_does_not_fit_in_the_process_is_left_ready_for_others():
    dispatched = echo.using(concurrency=Concurrency(3)).dispatch_many([{}] * 5)
    assert ids(admit_and_claim(room=2)) == dispatched[:2]
    assert ids(claim()) == dispatched[2:3]


def test_a_step_is_claimed_with_its_state():
    flow(handlers.count, concurrency=Concurrency(2)).dispatch_many([{"n": 1}, {"n": 2}, {}])
    assert [each.state for each in admit_and_claim()] == ['{"n":1}', '{"n":2}']


@pytest.mark.parametrize(
    ("options", "capacity"),
    [
        ({"concurrency": ONE}, {"paused": frozenset(["default"])}),
        ({"concurrency": ONE}, {"queues": ["other"]}),
        ({"concurrency": ONE}, {"min_priority": 1}),
        ({"concurrency": ONE, "rate_limit": Rate(1, per=1)}, {}),
        ({"debounce": Debounce(0)}, {}),
    ],
)
def test_a_job_that_must_go_through_its_queue_is_admitted_and_not_claimed(options, capacity):
    first, _ = echo.using(**options).dispatch_many([{}] * 2)
    assert admit_and_claim(**capacity) + admit_and_claim(**capacity) == []
    assert [job.pk for job in Job.objects.filter(ready=True)] == [first]


def test_a_rate_counts_the_start_of_what_is_claimed(clock):
    dispatched = echo.using(rate_limit=Rate(2, per=10)).dispatch_many([{}] * 3)
    assert ids(admit_and_claim()) == dispatched[:2]
    assert min(Slot.objects.values_list("free_at", flat=True)) >= START + timedelta(seconds=10)


@queuety.job(backoff=0)
def quick():
    """Once the test has asked for it, the next job stays until it is stopped."""
    trail.leave("in")
    if (request := trail.folder() / "stay").exists():
        request.unlink()
        while not queuety.current().should_stop():
            trail.leave("alive")
            time.sleep(0.02)
    trail.leave("out")


@queuety.job
async def quick_async():
    trail.leave("in")
    trail.leave("out")


def test_the_limit_holds_for_every_kind_of_handler_however_a_job_ends(workers):
    for _ in range(2):
        workers.start("--grace", 0)
    ways = {
        "cancel": lambda mark: queuety.cancel_job(mark.job),
        "deletion": lambda mark: Job.objects.filter(pk=mark.job).delete(),
        "kill": lambda mark: os.kill(mark.pid, signal.SIGKILL),
        "timeout": lambda mark: None,
    }
    for way, end in ways.items():
        (trail.folder() / "stay").touch()
        quick.using(concurrency=ONE, timeout=1 if way == "timeout" else None).dispatch_many(
            [{}] * 6
        )
        end(wait_until(lambda: trail.read("alive"))[0])
        wait_until(all_jobs_finished)
        running = None
        for mark in (marks := trail.read()):
            running = mark.job if mark.what == "in" else running
            assert mark.job == running, way
        first_starts = list(dict.fromkeys(mark.job for mark in marks))
        assert first_starts == sorted(first_starts), way
        (trail.folder() / "trail").unlink()
    for job in (quick, quick.using(timeout=60), quick.using(atomic=True), quick_async):
        job.using(concurrency=Concurrency(3, key="shared")).dispatch_many([{}] * 20)
    wait_until(all_jobs_finished)
    assert max(accumulate(1 if mark.what == "in" else -1 for mark in trail.read())) <= 3
    wait_until(lambda: not (Limit.objects.exists() or Slot.objects.exists()))
