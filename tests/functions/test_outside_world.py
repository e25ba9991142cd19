"""Signals and events that meet waits as they begin and end, under workers that are killed."""

import random
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
from django.db import transaction

import queuety
from queuety.models import EventWait, Signal, Step, Workflow
from tests.support.collectors import EVENTS, collector, follower
from tests.support.driving import all_completed, in_thread, state, wait_until

NAMES = ("a", "b", "c")


@contextmanager
def slow_transaction(chance, *, commits):
    with transaction.atomic():
        yield
        time.sleep(chance.uniform(0, 0.02))
        transaction.set_rollback(not commits)


def tries(chance):
    """Yield whether each try commits. Some are rolled back first, and some are repeated."""
    time.sleep(chance.uniform(0, 0.15))
    yield from [False] * chance.randint(0, 1) + [True] * chance.randint(1, 2)


def send(chance, run):
    for number in range(EVENTS):
        for commits in tries(chance):
            with slow_transaction(chance, commits=commits):
                queuety.signal(run, "number", number if commits else -1, idempotency_key=number)


def publish(chance, name):
    for number in range(EVENTS):
        is_first = True
        for commits in tries(chance):
            with slow_transaction(chance, commits=commits):
                data = number if commits and is_first else -1
                assert queuety.publish(f"{name}:{number}", data) is is_first
            is_first = is_first and not commits


def follow(chance, name):
    for number in range(EVENTS):
        for commits in tries(chance):
            with slow_transaction(chance, commits=commits):
                follower.dispatch({"key": f"{name}:{number}", "number": number})


@pytest.mark.parametrize("seed", [1])
def test_no_signal_or_event_is_lost_or_consumed_twice(workers, seed):
    def start():
        return workers.start_and_wait("--processes", "2", WORKER_TIMEOUT=2)

    worker, chance = start(), random.Random(seed)
    runs = [collector.dispatch(name) for name in NAMES]
    senders = [
        in_thread(function, random.Random(chance.random()), given)
        for name, run in zip(NAMES, runs, strict=True)
        for function, given in ((send, run), (publish, name), (follow, name))
    ]
    for steps in (10, 30):
        wait_until(lambda steps=steps: Step.objects.count() >= steps)
        with suppress(psutil.NoSuchProcess):
            chance.choice(wait_until(lambda: worker.named("shared"))).kill()
    wait_until(lambda: Step.objects.count() >= 60)
    worker.kill()
    start()
    for sender in senders:
        sender.result()

    def has_seen_every_outcome():
        states = [state(run) for run in runs]
        winners = {winner for each in states for winner in each["winners"]}
        return len(winners) == 5 and all(len(each["events"]) == EVENTS for each in states)

    wait_until(has_seen_every_outcome, 90)
    for run in runs:
        queuety.signal(run, "number", "stop")
    wait_until(all_completed, 90)

    every = list(range(EVENTS))
    assert [state(run)["result"] for run in runs] == [{"signals": every, "events": every}] * 3
    followers = [run.state for run in Workflow.objects.filter(name="follower")]
    assert len(followers) >= 3 * EVENTS
    assert [each for each in followers if each["got"] != each["number"]] == []
    assert not Signal.objects.exists()
    wait_until(lambda: not EventWait.objects.exists())
