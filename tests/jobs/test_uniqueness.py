import os
import signal
import time
from threading import Event

import pytest
from django.db import transaction

import queuety
from queuety.models import Job
from queuety.text import digest_of
from tests.support import trail
from tests.support.driving import (
    all_at_once,
    all_jobs_finished,
    claim,
    finish,
    in_thread,
    is_mysql,
    job_state,
    once,
    wait_until,
    with_row_locks,
)
from tests.support.jobs import echo, explode, occupy

keyed = echo.using(unique_key="k")


@pytest.mark.django_db
def test_a_key_gives_the_same_job_until_that_has_finished():
    first = keyed.dispatch(1)
    assert keyed.dispatch(2) == first
    [running] = claim()
    assert keyed.dispatch(3) == first
    finish(running)
    second = keyed.dispatch(4)
    assert second != first
    queuety.cancel_job(second)
    third = keyed.dispatch(5)
    Job.objects.filter(pk=third).delete()
    assert job_state(keyed.dispatch(6)) == "pending"


@pytest.mark.django_db
def test_keys_are_compared_exactly_and_belong_to_their_handler():
    keys = ["k", "K", "k ", "", "é", "e", "\0", "\ud800", "x" * 5000, "x" * 5001]
    ids = {echo.using(unique_key=key).dispatch() for key in keys}
    assert len(ids | {explode.using(unique_key="k").dispatch()}) == len(keys) + 1
    assert echo.using(unique_key=7).dispatch() == echo.using(unique_key="7").dispatch()


@pytest.mark.django_db
def test_a_key_can_come_from_the_arguments(django_assert_max_num_queries):
    by_value = echo.using(unique_key=lambda value: value)
    first = by_value.dispatch(1)
    with django_assert_max_num_queries(16 if is_mysql() else 14):
        ids = by_value.dispatch_many({"value": n} for n in [2, 1, 2, None, None, *range(3, 200)])
    assert (ids[1], ids[2], len(set(ids))) == (first, ids[0], 201)


@pytest.mark.django_db
def test_a_bulk_retry_reports_a_job_whose_key_is_taken_and_goes_on():
    buried = [explode.using(unique_key=key).dispatch() for key in "abc"]
    once()
    newer = explode.using(unique_key="b").dispatch()
    refusals = queuety.retry_jobs(buried)
    assert list(refusals) == [buried[1]]
    assert f"job {newer} holds its unique key" in str(refusals[buried[1]])
    assert [job_state(job) for job in buried] == ["pending", "buried", "pending"]
    assert explode.using(unique_key="a").dispatch() == buried[0]


@pytest.mark.parametrize("used_before", [False, True])
@pytest.mark.parametrize("first_rolls_back", [False, True])
def test_twenty_transactions_with_one_key_make_one_job(
    transactional_db, first_rolls_back, used_before
):
    if used_before:
        queuety.cancel_job(keyed.dispatch())
    holding = Event()

    def dispatch(n):
        if n:
            holding.wait()
        with transaction.atomic():
            job = keyed.dispatch()
            if not n:
                holding.set()
                time.sleep(0.2)
            assert Job.objects.filter(pk=job).exists()
            transaction.set_rollback(first_rolls_back and not n)
        return job

    assert set(all_at_once(20, dispatch)[1:]) == {Job.objects.get(status="pending").pk}


@with_row_locks
def test_a_dispatcher_with_an_open_transaction_holds_up_no_worker(transactional_db):
    first = keyed.dispatch()
    with transaction.atomic():
        assert keyed.dispatch() == first
        in_thread(once).result(20)
    assert job_state(first) == "completed"


def test_one_key_never_runs_twice_at_once_among_workers_that_are_killed(workers):
    started = [workers.start() for _ in range(3)]
    unique = occupy.using(unique_key=lambda key: key)

    def keep_dispatching(until):
        def dispatch():
            unique.dispatch_many({"key": key, "seconds": 0.03} for key in "ab")
            assert Job.objects.filter(finished_at=None).count() <= 2
            return len(trail.read("in")) >= until

        wait_until(dispatch)

    keep_dispatching(10)
    os.kill(victim := trail.read("in")[-1].pid, signal.SIGKILL)
    keep_dispatching(40)
    wait_until(all_jobs_finished)
    for key in "ab":
        marks = [e.what for e in trail.read() if e.key == key and e.pid != victim]
        assert marks == ["in", "out"] * (len(marks) // 2)
    assert all(worker.is_running for worker in started)


@with_row_locks
def test_transactions_that_take_keys_in_one_order_do_not_stall(transactional_db):
    by_value = echo.using(unique_key=lambda value: value)
    first, second = sorted("ab", key=lambda key: digest_of(echo.path, key))
    with transaction.atomic():
        ids = [by_value.dispatch(first)]
        both = in_thread(by_value.dispatch_many, [{"value": first}, {"value": second}])
        time.sleep(0.2)
        ids.append(by_value.dispatch(second))
    assert both.result(10) == ids


@pytest.mark.django_db
@pytest.mark.parametrize(
    "key",
    [
        lambda value, prefix="v": f"{prefix}{value}",
        lambda renamed: renamed,
        lambda *args, **kwargs: args[0],
        lambda twice, value: value,
    ],
)
def test_a_key_function_gets_the_arguments_that_it_names(key):
    dispatch = echo.using(unique_key=key).dispatch
    assert dispatch(1) == dispatch(value=1, twice=True) != dispatch(2)


def test_a_key_function_that_does_not_fit_is_refused():
    with pytest.raises(queuety.InvalidDefinition, match="key function"):
        echo.using(unique_key=lambda value, valeu: 1).dispatch(1)
