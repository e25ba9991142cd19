"""Debounced jobs against open transactions, other dispatchers, workers and crashes."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from itertools import pairwise
from threading import Event

import pytest
from django.db import transaction

import queuety
from queuety import Debounce
from queuety.db import database, debounced
from queuety.db.backends.base import Lock
from queuety.engine.complete import record_outcomes
from queuety.jobs.lifecycle import Ending, Outcome
from queuety.models import Job, Slot
from queuety.schedules import ticker
from tests.support import jobs, trail
from tests.support.driving import (
    all_at_once,
    all_jobs_finished,
    claim,
    drain,
    finish,
    in_thread,
    job_state,
    prune,
    wait_until,
    with_row_locks,
)

pytestmark = pytest.mark.django_db(transaction=True)

at_once = jobs.echo.using(debounce=Debounce(0), backoff=0)


@contextmanager
def left_open(work, *, commit=True):
    """Do `work` in another connection's transaction, which ends with this block."""
    is_done, may_end = Event(), Event()

    def hold():
        with transaction.atomic():
            try:
                work()
            finally:
                is_done.set()
            may_end.wait()
            transaction.set_rollback(not commit)

    holder = in_thread(hold)
    is_done.wait()
    try:
        yield
    finally:
        may_end.set()
        holder.result()


@with_row_locks
@pytest.mark.parametrize("commit", [True, False])
@pytest.mark.parametrize("is_ready", [True, False])
def test_workers_pass_over_a_job_until_its_dispatchers_transaction_ends(commit, is_ready):
    queuety.pause_queue("default")
    at_once.dispatch("old")
    if is_ready:
        drain()
    queuety.resume_queue("default")
    with left_open(lambda: at_once.dispatch("new"), commit=commit):
        jobs.echo.dispatch("other")
        drain()
        assert jobs.values() == ["other"]
    wait_until(lambda: drain() or all_jobs_finished())
    assert jobs.values() == ["other", "new" if commit else "old"]


@with_row_locks
@pytest.mark.parametrize("commit", [True, False])
def test_a_run_is_recorded_and_retried_while_a_dispatchers_transaction_is_open(commit):
    at_once.dispatch("old")
    [running] = claim()
    with left_open(lambda: at_once.dispatch("new"), commit=commit):
        finish(running, Ending.FAILED)
        drain()
        assert jobs.values() == ["old"]
    drain()
    assert jobs.values() == (["old", "new"] if commit else ["old"])


@with_row_locks
def test_a_dispatcher_keeps_no_lock_on_a_job_that_was_claimed_just_before_it_locked():
    job_id = at_once.dispatch()
    [running] = claim()
    with left_open(lambda: debounced.lock_waiting(database(), [job_id])):
        assert (
            record_outcomes(database(), [Outcome(running.job, Ending.SUCCEEDED)], Lock.SKIP) == []
        )


@with_row_locks
@pytest.mark.parametrize("is_pruned", [False, True])
def test_a_retry_that_neither_transaction_saw_superseded_is_cancelled_at_its_claim(is_pruned):
    older = at_once.using(queue="slow").dispatch("old")
    [running] = claim()
    with left_open(lambda: at_once.using(priority=1).dispatch("new")):
        finish(running, Ending.FAILED)
    queuety.pause_queue("slow")
    drain()
    assert (jobs.values(), job_state(older)) == (["new"], "pending")
    if is_pruned:
        assert prune({"completed": timedelta(0)}) == {"completed jobs": 1}
    queuety.resume_queue("slow")
    drain()
    assert (jobs.values(), queuety.job_status(older).cancelled) == (["new"], True)


@with_row_locks
def test_schedules_go_on_ticking_while_a_dispatcher_holds_the_key_of_one(clock):
    queuety.schedule("debounced", at_once.call("tick"), every=60)
    queuety.schedule("plain", jobs.echo.call("plain"), every=60)
    ticker.Ticker(database(), runs_project_code=False).tick_all()
    clock.tick(60)
    with left_open(lambda: at_once.dispatch("edit"), commit=False):
        ticker.Ticker(database(), runs_project_code=False).tick_all()
    drain()
    assert sorted(jobs.values()) == ["plain", "tick"]


@with_row_locks
def test_a_job_that_stays_locked_gets_a_successor():
    older = at_once.dispatch("old")
    with left_open(lambda: Job.objects.select_for_update().get(pk=older)):
        assert at_once.dispatch("new") != older
    wait_until(lambda: drain() or all_jobs_finished())
    assert jobs.values() == ["new"]


def test_dispatchers_that_race_make_one_job():
    assert len(set(all_at_once(6, at_once.dispatch))) == Job.objects.count() == 1


@queuety.job(
    debounce=Debounce(0.03, key=lambda key: key, max_wait=0.1), backoff=[0, 0.05], max_attempts=99
)
def save(key, revision, seed):
    """Works for a moment. Then, by chance, it fails, asks to run later or kills its process."""
    earlier = sum(each.key == key for each in trail.read("in"))
    chance = random.Random(f"{seed} {key} {earlier}")
    trail.leave("in", key=key, revision=revision)
    time.sleep(chance.uniform(0, 0.05))
    fate = chance.choices(["saved", "failed", "postponed"], [3, 2, 1])[0]
    if key == 0 and earlier % 8 == 2:
        fate = "crashed"
    trail.leave("out", key=key, revision=revision, fate=fate)
    if fate == "crashed":
        os.kill(os.getpid(), signal.SIGKILL)
    if fate != "saved":
        raise queuety.RetryLater(0.02) if fate == "postponed" else ValueError("boom")


KEYS = range(4)


def has_seen_every_case():
    fates = Counter(each.fate for each in trail.read("out"))
    superseded = Job.objects.filter(error_message__contains="superseded").count()
    return min(superseded, *(fates[fate] for fate in ("saved", "failed", "postponed"))) >= 5 and (
        fates["crashed"] >= 2
    )


def test_the_last_arguments_always_run_and_no_two_runs_of_a_key_overlap(workers, request):
    seed, long = request.config.getoption("seed"), request.config.getoption("long")
    committed = {key: [] for key in KEYS}
    workers.start()
    workers.start()
    has_had_enough = Event()

    def edit(key, editor):
        """Dispatch revisions. Some transactions stay open for a while, and some roll back."""
        chance, count = random.Random(f"{seed} {key} {editor}"), 0
        while count < (1000 if long else 20) or not has_had_enough.is_set():
            count += 1
            with transaction.atomic():
                save.dispatch(key, revision := f"{editor}{count}", seed)
                time.sleep(chance.choice([0, 0, 0, 0.02]))
                if chance.random() < 0.2:
                    transaction.set_rollback(True)
                else:  # The key is still locked, so this is the order of the commits.
                    committed[key].append(revision)
            time.sleep(chance.choice([0, 0.005, 0.04, 0.1, 0.3]))

    editors = [in_thread(edit, key, editor) for key in KEYS for editor in "ab"]
    try:
        wait_until(has_seen_every_case)
    finally:
        has_had_enough.set()
        for editor in editors:
            editor.result()
    wait_until(lambda: all_jobs_finished() and not Slot.objects.exists())

    killed = {each.pid: each.at for each in trail.read("out") if each.fate == "crashed"}
    for key in KEYS:
        marks = [each for each in trail.read() if each.key == key]
        assert {each.revision for each in marks} <= set(committed[key])
        positions = [committed[key].index(each.revision) for each in marks]
        assert positions == sorted(positions)
        assert (marks[-1].revision, marks[-1].fate) == (committed[key][-1], "saved")
        for mark, following in pairwise(marks):
            if mark.what == "out":
                assert following.what == "in"
            elif following.what == "out":
                assert (following.job, following.pid) == (mark.job, mark.pid)
            else:  # The run never ended, so its process must have died before the next began.
                assert killed[mark.pid] < following.at
    assert Job.objects.count() < sum(map(len, committed.values()))
