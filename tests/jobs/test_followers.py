"""An admission claims what it admits, and quick jobs follow one another through one slot."""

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
from queuety.engine.claim import Capacity
from queuety.engine.claiming_admission import ClaimingAdmission
from queuety.jobs.context import Place, running_claim
from queuety.jobs.lifecycle import Ending, Outcome
from queuety.models import Job, Limit, Slot
from queuety.statuses import Lane
from queuety.worker.followers import MIN_STREAK, Followers, Streaks
from tests.support import handlers, trail
from tests.support.driving import START, all_jobs_finished, claim, finish, flow, wait_until
from tests.support.jobs import echo

pytestmark = pytest.mark.django_db

ONE = Concurrency(1)
#: On a busy machine no job is quick enough to get followers, so workers allow ten times as long.
EAGER = {"QUEUETY_TEST_EAGER_FOLLOWERS": "1"}


def admit_and_claim(followers=0, room=100, min_priority=-100, queues=None):
    wanted = dict.fromkeys(Slot.objects.values_list("gate", flat=True), followers)
    capacity = Capacity(1, Lane.SHARED, queues, room, 4, True)
    admission = ClaimingAdmission(database(), capacity, min_priority, wanted)
    admission.commit()
    return admission.claims


def ids(claims):
    return [each.job.id for each in claims]


def test_what_does_not_fit_in_the_process_is_left_ready_for_others():
    dispatched = echo.using(concurrency=Concurrency(3)).dispatch_many([{}] * 5)
    assert ids(admit_and_claim(followers=5, room=2)) == dispatched[:2]
    assert ids(claim()) == dispatched[2:3]


def test_a_step_is_claimed_with_its_state():
    flow(handlers.count, concurrency=ONE).dispatch_many([{"n": 1}, {"n": 2}])
    assert [each.state for each in admit_and_claim(followers=1)] == ['{"n":1}', '{"n":2}']


@pytest.mark.parametrize("reason", ["paused", "unserved", "outranked", "two limits", "debounced"])
def test_a_job_that_must_go_through_its_queue_is_admitted_and_not_claimed(reason):
    options = {
        "two limits": {"concurrency": ONE, "rate_limit": Rate(1, per=1)},
        "debounced": {"debounce": Debounce(0)},
    }.get(reason, {"concurrency": ONE})
    first, _ = echo.using(**options).dispatch_many([{}] * 2)
    if reason == "paused":
        queuety.pause_queue("default")
    given = {"unserved": {"queues": ["other"]}, "outranked": {"min_priority": 1}}.get(reason, {})
    assert admit_and_claim(5, **given) + admit_and_claim(5, **given) == []
    assert [job.pk for job in Job.objects.filter(ready=True)] == [first]


def test_nobody_else_is_admitted_until_the_last_follower_has_ended():
    dispatched = echo.using(concurrency=ONE).dispatch_many([{}] * 5)
    claims = admit_and_claim(followers=3)
    assert ids(claims) == dispatched[:4]
    assert [each.place for each in claims] == [Place.HELD, *[Place.AWAITED] * 3]
    queuety.cancel_job(dispatched[2])
    Job.objects.filter(pk=dispatched[3]).delete()
    for each in claims:
        assert claim() == []
        finish(each)
    [last] = claim()
    finish(last)
    admit(database())
    assert (Limit.objects.count(), Slot.objects.count()) == (0, 0)


def test_followers_that_are_given_back_keep_their_places_and_use_no_attempt():
    dispatched = echo.using(concurrency=ONE).dispatch_many([{}] * 4)
    running, *followers = admit_and_claim(followers=2)
    for each in followers:
        finish(each, Ending.UNSTARTED)
    assert claim() == []
    finish(running)
    again = admit_and_claim(followers=5)
    assert [(each.job.id, each.job.attempts) for each in again] == [(i, 1) for i in dispatched[1:]]


@pytest.mark.parametrize("options", [{"max_attempts": 1}, {"queue": "paused"}])
def test_followers_stop_at_a_job_that_may_not_be_prefetched(options):
    queuety.pause_queue("paused")
    limited = echo.using(concurrency=ONE)
    dispatched = limited.dispatch_many([{}] * 2)
    limited.using(**options).dispatch()
    limited.dispatch()
    assert ids(admit_and_claim(followers=5)) == dispatched


def test_a_job_with_a_narrower_limit_does_not_follow():
    dispatched = echo.using(concurrency=Concurrency(2)).dispatch_many([{}] * 3)
    echo.using(concurrency=ONE).dispatch()
    assert ids(admit_and_claim(followers=5)) == dispatched


def test_a_rate_has_no_followers_and_counts_the_start_of_what_is_claimed(clock):
    dispatched = echo.using(rate_limit=Rate(2, per=10)).dispatch_many([{}] * 4)
    assert ids(admit_and_claim(followers=5)) == dispatched[:2]
    clock.tick(10)
    assert admit_and_claim(followers=5) == []
    clock.tick(1)
    assert ids(admit_and_claim(followers=5)) == dispatched[2:]


def test_a_job_whose_slot_is_free_already_starts_no_follower_of_the_next_admission():
    echo.using(concurrency=ONE).dispatch_many([{}] * 4)
    followers = Followers()
    *_, earlier = claims = admit_and_claim(followers=1)
    assert followers.pass_place(*followers.keep(claims)) is earlier
    for each in claims:
        finish(each)  # As an atomic job does, before its thread has returned.
    [later] = followers.keep(claims := admit_and_claim(followers=1))
    assert followers.pass_place(earlier) is None
    assert followers.pass_place(later) is claims[-1]


def test_tenants_take_turns_among_followers():
    for tenant in "abc":
        with queuety.tenant(tenant):
            echo.using(concurrency=ONE).dispatch_many([{}] * 5)
    served = []
    for _ in range(2):
        for each in admit_and_claim(followers=3):
            served.append(each.job.tenant)
            finish(each)
    assert "".join(served) == "abcabcab"


@pytest.mark.any_database
def test_followers_are_wanted_only_after_a_streak_of_quick_jobs():
    echo.using(concurrency=ONE).dispatch()
    [running], streaks = admit_and_claim(), Streaks()

    def wanted_after(count, seconds):
        outcome = Outcome(running.job, Ending.SUCCEEDED)
        outcome.started_at, outcome.finished_at = START, START + timedelta(seconds=seconds)
        streaks.note([outcome] * count)
        return sum(streaks.followers_wanted().values())

    assert wanted_after(MIN_STREAK - 1, 0.001) == 0
    assert wanted_after(1, 0.001) == 2 * MIN_STREAK
    assert wanted_after(100, 0.001) == 25
    assert wanted_after(100, 0.005) == 0
    assert wanted_after(1000, 0) > 100
    assert wanted_after(1, 1) == 0
    assert wanted_after(MIN_STREAK, 0) > 0
    streaks.note([Outcome(running.job, Ending.UNSTARTED)])
    assert streaks.followers_wanted() == {}


_last_token = None


def enter():
    """Leave a mark, and return whether this job came in one claim with the last that ran here."""
    global _last_token
    token = running_claim.get().job.token
    follows, _last_token = token == _last_token, token
    trail.leave("in", token=token)
    return follows


@queuety.job(backoff=0)
def quick():
    """Once the test has asked for it, the next follower stays until it is stopped."""
    if enter() and (request := trail.folder() / "stay").exists():
        request.unlink()
        while not queuety.current().should_stop():
            trail.leave("alive")
            time.sleep(0.02)
    trail.leave("out")


@queuety.job
async def quick_async():
    enter()
    trail.leave("out")


def keep_busy(job, condition):
    """Dispatch more whenever all has finished, since a busy machine may see no quick streak."""

    def dispatch_unless_met():
        if not (value := condition()) and all_jobs_finished():
            job.dispatch_many([{}] * 60)
        return value

    return wait_until(dispatch_unless_met)


def test_one_job_runs_at_a_time_however_a_follower_ends(workers):
    for _ in range(2):
        workers.start("--grace", 0, env=EAGER)
    ways = {
        "cancel": lambda mark: queuety.cancel_job(mark.job),
        "deletion": lambda mark: Job.objects.filter(pk=mark.job).delete(),
        "kill": lambda mark: os.kill(mark.pid, signal.SIGKILL),
        "timeout": lambda mark: None,
    }
    for way, end in ways.items():
        limited = quick.using(concurrency=ONE, timeout=1 if way == "timeout" else None)
        (trail.folder() / "stay").touch()
        stuck = keep_busy(limited, lambda: trail.read("alive"))[0]
        limited.dispatch_many([{}] * 5)
        if way != "timeout":  # The followers behind it are given back.
            wait_until(lambda: Job.objects.filter(status="processing").count() == 1)
        end(stuck)
        wait_until(all_jobs_finished)
        marks = trail.read()
        running = None
        for mark in marks:
            running = mark.job if mark.what == "in" else running
            assert mark.job == running, way
        first_starts = list(dict.fromkeys(mark.job for mark in marks))
        assert way == "timeout" or first_starts == sorted(first_starts), way
        (trail.folder() / "trail").unlink()
    wait_until(lambda: not (Limit.objects.exists() or Slot.objects.exists()))


def test_followers_keep_to_a_wider_limit_on_threads_in_processes_and_on_the_loop(workers):
    for _ in range(2):
        workers.start(env=EAGER)

    def some_have_followed():
        tokens = [mark.token for mark in trail.read("in")]
        return any(tokens.count(token) > 3 for token in set(tokens))

    for job in (quick, quick.using(timeout=60), quick.using(atomic=True), quick_async):
        keep_busy(job.using(concurrency=Concurrency(3, key="shared")), some_have_followed)
        wait_until(all_jobs_finished)
        assert max(accumulate(1 if mark.what == "in" else -1 for mark in trail.read())) <= 3
        (trail.folder() / "trail").unlink()
    assert set(Job.objects.values_list("status", "attempts")) == {("completed", 1)}
