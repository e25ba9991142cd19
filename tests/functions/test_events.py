"""Events by key, signals that arrive twice, and one live run for a key."""

import json
import time
from datetime import timedelta
from threading import Event
from uuid import UUID

import pytest
from django.db import connection, transaction

import queuety
from queuety import durable
from queuety.db import database
from queuety.engine import timers
from queuety.models import EventWait, LogEvent, PublishedEvent, Signal, Workflow
from tests.support import handlers
from tests.support.driving import (
    HOUR,
    START,
    all_at_once,
    all_rows,
    drain,
    error,
    flow,
    in_thread,
    prune,
    state,
    status,
    with_row_locks,
)
from tests.support.functions import double, patient

waiting = queuety.workflow("waiting").wait_for_event("key", "got")
timed = queuety.workflow("timed").wait_for_event("key", "got", timeout=HOUR)
asking = queuety.workflow("asking").wait_for_signal("go")


def test_every_run_gets_the_first_event_whenever_it_began_to_wait(start, sim):
    async def body(_):
        return [await durable.wait_for_event(7), (durable.now() - START) / HOUR]

    before, built = start(body), waiting.dispatch({"key": "7"})
    assert queuety.workflow_status(built).waiting_for == ["7"]
    sim.advance(hours=1)
    assert [queuety.publish("7", {"paid": True}), queuety.publish(7, "again")] == [True, False]
    sim.advance(hours=1)
    after = start(body)
    assert state(before)["result"] == [{"paid": True}, 1]
    assert state(after)["result"] == [{"paid": True}, 2]
    assert state(built)["got"] == {"paid": True}
    assert not EventWait.objects.exists()


def test_more_waiters_than_a_batch_go_on_beside_those_of_other_events(sim):
    waiting.dispatch_many([{"key": "many"}] * 600 + [{"key": n} for n in range(300)])
    sim.drain()
    for key in ["many", *range(299)]:
        queuety.publish(key)
    sim.drain()
    assert [run.state for run in Workflow.objects.exclude(status="completed")] == [{"key": 299}]


def test_keys_belong_to_the_tenant(sim):
    with queuety.tenant("a"):
        ours, live = waiting.dispatch({"key": "k"}), asking.dispatch(unique_key="k")
    theirs = waiting.dispatch({"key": "k"})
    assert queuety.publish("k", "nobody's")
    assert asking.find("k") is None
    sim.drain()
    assert (status(ours), state(theirs)["got"]) == ("waiting_for_signal", "nobody's")
    with queuety.tenant("a"):
        assert queuety.publish("k", "a's")
        assert asking.find("k") == live
    sim.drain()
    assert state(ours)["got"] == "a's"


def test_an_event_ends_a_wait_only_if_it_came_before_the_timeout(db, clock):
    early, late = timed.dispatch({"key": "early"}), timed.dispatch({"key": "late"})
    queuety.publish("early", 1)
    clock.tick(HOUR)
    queuety.publish("late", 2)
    clock.tick(HOUR)
    drain()
    assert state(early)["got"] == 1
    assert error(late).startswith("Timed out after 3600 s of waiting for the event")
    queuety.retry_workflow(late)
    assert state(late)["got"] == 2


def test_an_event_counts_from_its_commit_so_that_an_outage_changes_nothing(transactional_db, clock):
    run = timed.dispatch({"key": "k"})
    with transaction.atomic():
        queuety.publish("k")
        clock.tick(2 * HOUR)
    drain()
    assert error(run).startswith("Timed out")


def test_a_rollback_takes_the_event_back_and_a_repeat_spares_the_transaction(sim):
    with transaction.atomic():
        queuety.publish("k", "undone")
        transaction.set_rollback(True)
    with transaction.atomic():
        assert [queuety.publish("k", "kept"), queuety.publish("k")] == [True, False]
        run = waiting.dispatch({"key": "k"})
    assert state(run)["got"] == "kept"


def test_retention_deletes_old_events_except_those_that_a_paused_run_is_owed(sim):
    queuety.pause_workflow(run := waiting.dispatch({"key": "owed"}))
    queuety.publish("owed", 1), queuety.publish("old")
    sim.advance(days=2)
    queuety.publish("new")
    ages = {"events": timedelta(days=1)}
    assert prune(ages, dry_run=True) == prune(ages) == {"events": 1}
    assert sorted(map(str, PublishedEvent.objects.all())) == ["new", "owed"]
    queuety.resume_workflow(run)
    assert state(run)["got"] == 1


def test_a_damaged_event_blocks_only_its_own_waiters(sim):
    bad, good = waiting.dispatch_many([{"key": "bad"}, {"key": "good"}])
    queuety.publish("bad"), queuety.publish("good")
    PublishedEvent.objects.filter(text="bad").update(encoded_data="{")
    sim.drain()
    assert status(good) == "completed"
    assert LogEvent.objects.filter(workflow=bad, event="job_blocked").exists()


@pytest.mark.parametrize("given", [{}, {"key": None}, {"key": ["a"]}, {"key": "x" * 1001}])
def test_a_builder_fails_if_its_state_names_no_event(db, given):
    assert "'key'" in error(waiting.dispatch(given))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda _: queuety.publish("k" * 1001), "at most 1,000 characters"),
        (lambda _: queuety.publish(None), "must be a string"),
        (lambda _: queuety.publish("a\0b"), "control characters"),
        (lambda _: queuety.publish("k", "x" * 2**18), "over the limit of 256 KiB"),
        (lambda _: queuety.publish("k", object()), "the event's data"),
        (lambda run: queuety.signal(run, "go", idempotency_key="k" * 1001), "at most 1,000"),
        (lambda _: asking.dispatch(unique_key="k" * 1001), "at most 1,000"),
        (lambda _: double.using(unique_key="k").dispatch_many([]), "cannot use the unique_key"),
    ],
)
def test_what_cannot_be_stored_is_refused_and_nothing_is_written(db, call, words):
    run = asking.dispatch()
    before = all_rows()
    with pytest.raises(queuety.QueuetyError, match=words):
        call(run)
    assert all_rows() == before


def at_level(level, work):
    """Run `work` in a transaction of another connection, whose snapshot is taken at once."""
    began, may_go_on = Event(), Event()

    def run():
        if connection.vendor == "mysql":
            options = connection.settings_dict["OPTIONS"] | {"isolation_level": level.lower()}
            connection.settings_dict = connection.settings_dict | {"OPTIONS": options}
        with transaction.atomic():
            if connection.vendor == "postgresql":
                database().execute(f"SET TRANSACTION ISOLATION LEVEL {level}")
            Signal.objects.filter(pk=0).exists()
            return work(lambda: began.set() or may_go_on.wait(20))

    future = in_thread(run)
    assert began.wait(20)
    return lambda: may_go_on.set() or future.result()


LEVELS = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]


@with_row_locks
@pytest.mark.parametrize("level", LEVELS)
def test_a_wait_that_begins_while_its_event_is_uncommitted_is_woken(transactional_db, level):
    commit = at_level(level, lambda pause: [queuety.publish("k", 1), pause()][0])
    began = time.monotonic()
    run = waiting.dispatch({"key": "k"})
    timers.run_all_due(database())
    assert status(run) == "waiting_for_signal"
    assert time.monotonic() - began < 15, "the waiter was held up by the publisher"
    assert commit() is True
    drain()
    assert state(run)["got"] == 1


@with_row_locks
@pytest.mark.parametrize("level", LEVELS[:2])
def test_an_event_that_comes_while_its_wait_is_uncommitted_wakes_it(transactional_db, level):
    commit = at_level(level, lambda pause: [waiting.dispatch({"key": "k"}), pause()][0])
    assert queuety.publish("k", 1)
    drain()
    run = commit()
    drain()
    assert state(run)["got"] == 1


@with_row_locks
def test_a_worker_that_is_looking_at_the_waiters_holds_up_no_publisher(transactional_db):
    old, new = waiting.dispatch_many([{"key": "old"}, {"key": "new"}])
    queuety.publish("old", 1)
    commit = at_level(LEVELS[0], lambda pause: timers.run_all_due(database()) or pause())
    with transaction.atomic():
        assert [queuety.publish("old", 2), queuety.publish("new", 3)] == [False, True]
    assert commit(), "the publisher was held up until the worker gave up"
    drain()
    assert [state(old)["got"], state(new)["got"]] == [1, 3]


@with_row_locks
@pytest.mark.parametrize("level", LEVELS)
def test_a_repeat_that_the_snapshot_hides_returns_false(transactional_db, level):
    commit = at_level(level, lambda pause: pause() and [queuety.publish(k) for k in ("k", "new")])
    assert queuety.publish("k")
    drain()
    assert commit() == [False, True]


def test_of_several_publishers_or_dispatchers_at_once_only_one_succeeds(transactional_db):
    def publish(_):
        with transaction.atomic():
            return queuety.publish("k")

    assert sorted(all_at_once(4, publish)) == [False, False, False, True]
    for _ in range(3):
        [run] = set(all_at_once(4, lambda _: asking.dispatch(unique_key="k")))
        all_at_once(4, lambda _, run=run: queuety.signal(run, "go", idempotency_key="once"))
    assert [run.status for run in Workflow.objects.all()] == ["completed"] * 3


def test_a_signal_with_a_known_key_does_nothing_even_after_the_end_or_an_import(sim):
    run, other = (asking.wait_for_signal("go").dispatch() for _ in range(2))
    for each in (run, run, other):
        queuety.signal(each, "go", idempotency_key=UUID(int=1))
    assert [queuety.workflow_status(each).current_step for each in (run, other)] == [1, 1]
    copy = queuety.replay_workflow(json.dumps(queuety.export_workflow(run)))
    queuety.signal(copy, "go", idempotency_key=UUID(int=1))
    assert not Signal.objects.exists()
    queuety.signal(run, "go", idempotency_key="second")
    queuety.signal(run, "go", idempotency_key="second")
    with pytest.raises(queuety.InvalidTransition, match="completed"):
        queuety.signal(run, "go", idempotency_key="third")


def test_a_run_that_ends_with_unread_signals_says_so(db):
    run = asking.dispatch()
    for name in ("og", "og", "go"):
        queuety.signal(run, name)
    assert LogEvent.objects.get(event="signals_unread").message == (
        "No wait has read 2 of its signals"
    )


def test_a_unique_key_is_held_until_its_run_ends(sim):
    assert patient.find(7) is None
    first = patient.using(unique_key=7).dispatch("a")
    queuety.pause_workflow(first)
    assert patient.using(unique_key="7").dispatch("b") == patient.find("7") == first
    assert asking.dispatch(unique_key=7) != first
    queuety.cancel_workflow(first)
    assert patient.find(7) == first
    second = patient.using(unique_key=7).dispatch("c")
    sim.advance(days=2)
    assert prune()["cancelled workflows"] == 1
    assert patient.using(unique_key=7).dispatch("d") == patient.find(7) == second
    third = patient.using(idempotency_key="7").dispatch("e")
    assert first < second < third == patient.find(7)


def test_a_repeated_request_gets_the_run_that_held_the_unique_key_the_first_time(db):
    run = asking.dispatch(unique_key="k")
    assert asking.dispatch(unique_key="k", idempotency_key="request") == run
    queuety.cancel_workflow(run)
    assert asking.dispatch(unique_key="k", idempotency_key="request") == run


@pytest.mark.parametrize(
    "revive", [queuety.retry_workflow, lambda run: queuety.rewind_workflow(run, "count")]
)
def test_an_ended_run_is_revived_only_while_its_unique_key_is_free(sim, revive):
    flaky = flow(handlers.count).wait_for_signal("go", timeout=HOUR)
    old = flaky.dispatch(unique_key="k")
    sim.advance(hours=2)
    new = flaky.dispatch(unique_key="k")
    with pytest.raises(queuety.InvalidTransition, match=f"workflow {new} has its unique key"):
        revive(old)
    fork = queuety.fork_workflow(new)
    queuety.cancel_workflow(new)
    revive(old)
    assert flaky.dispatch(unique_key="k") == old != fork
