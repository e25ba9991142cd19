import os
import random
import signal
from collections import Counter
from datetime import timedelta
from itertools import accumulate

import pytest
from django.db import transaction

import queuety
from queuety import Concurrency, Rate
from queuety.db import database
from queuety.db import workers as registry
from queuety.engine import recovery
from queuety.engine.admission import admit
from queuety.jobs.lifecycle import Ending
from queuety.models import Job, Limit, Slot, Workflow
from tests.support import handlers, jobs, trail
from tests.support.driving import (
    START,
    all_completed,
    all_jobs_finished,
    claim,
    finish,
    flow,
    in_thread,
    job_state,
    once,
    wait_until,
    with_row_locks,
)
from tests.support.jobs import echo, explode, occupy, values

pytestmark = pytest.mark.django_db

ONE = Concurrency(1)


def ids(claims):
    return [each.job.id for each in claims]


def starts():
    return [round(entry.at - START.timestamp(), 3) for entry in trail.read("job")]


def test_only_so_many_run_at_once_and_the_rest_use_no_attempt():
    dispatched = echo.using(concurrency=Concurrency(2)).dispatch_many([{}] * 5)
    free = explode.dispatch()
    running = claim()
    assert ids(running) == [*dispatched[:2], free]
    assert claim() == []
    assert queuety.job_status(dispatched[2]).attempts == 0
    finish(running[1])
    assert ids(claim()) == [dispatched[2]]


def test_jobs_pass_a_limit_by_priority():
    limited = echo.using(concurrency=ONE)
    limited.dispatch("second")
    limited.dispatch("third")
    limited.using(priority=5).dispatch("first")
    once()
    assert values() == ["first", "second", "third"]
    assert not Limit.objects.exists()


def test_a_limit_is_its_handlers_own_unless_it_has_a_key():
    for key in (None, "shared"):
        for function in (echo, explode):
            function.using(concurrency=Concurrency(1, key)).dispatch()
    flow(handlers.nothing, concurrency=Concurrency(1, "shared")).dispatch()
    assert len(claim()) == 3


def test_a_key_function_sees_the_same_arguments_however_they_are_passed():
    dispatch = jobs.for_tenant.dispatch
    first, _, _, other = dispatch(1), dispatch(2, "a"), dispatch(3, tenant="a"), dispatch(4, "b")
    assert ids(claim()) == [first, other]


@pytest.mark.parametrize(
    "start",
    [
        lambda tenant: flow(jobs.step_for_tenant).dispatch({"tenant": tenant}),
        lambda tenant: flow(handlers.count, concurrency=Concurrency(1, jobs.tenant_of)).dispatch(
            {"tenant": tenant}
        ),
        lambda tenant: queuety.batch([jobs.for_tenant.call(1, tenant)]).dispatch(),
    ],
)
def test_a_workflows_job_is_limited_by_a_key_function(start):
    jobs.for_tenant.dispatch(0, "busy")
    [holder] = claim()
    held, free = start("busy"), start("idle")
    once()
    assert [run.pk for run in Workflow.objects.filter(status="completed")] == [free]
    assert Job.objects.get(workflow=held).attempts == 0
    finish(holder)
    once()
    assert all_completed()


def test_a_key_function_that_a_worker_could_not_find_is_refused():
    with pytest.raises(queuety.InvalidDefinition, match="could not import this limit's key"):
        flow(handlers.count, concurrency=Concurrency(1, key=lambda state: 1))


def test_a_key_function_that_raises_fails_its_step(sim):
    run = flow(jobs.step_for_tenant).dispatch()
    sim.advance(minutes=1)
    assert queuety.workflow_status(run).error_message == "KeyError: 'tenant'"


def test_a_hook_waits_for_no_limit(sim):
    jobs.for_tenant.dispatch(0, "busy")
    claim()
    built = flow(handlers.explode, max_attempts=1).on_failure(jobs.step_for_tenant)
    built.dispatch({"tenant": "busy"})
    assert sim.drain() == 2


@pytest.mark.parametrize("verb", [queuety.pause_workflow, queuety.cancel_workflow])
def test_a_step_that_will_not_start_gives_its_slot_to_the_next(verb):
    first, second = flow(handlers.count, concurrency=ONE).dispatch_many([{}, {}])
    admit(database())
    verb(first)
    assert [each.job.workflow_id for each in claim()] == [second]


def test_a_job_that_sleeps_between_attempts_holds_no_slot(sim):
    jobs.flaky.using(concurrency=ONE).dispatch_many([{"value": 1}, {"value": 2}])
    sim.advance(10)
    assert (values(), starts()) == ([1, 2, 1, 2], [0, 0, 10, 10])


def lose_the_worker(running):
    registry.remove(database(), [1])
    recovery.free_orphaned_jobs(database())


def test_a_job_that_is_deleted_behind_djangos_back_leaks_no_slot():
    first, second = echo.using(concurrency=ONE).dispatch_many([{}] * 2)
    admit(database())
    database().delete_ids(Job._meta.db_table, [first])
    once()
    assert job_state(second) == "completed"


def test_a_wider_limit_takes_over_without_polling(sim, django_assert_max_num_queries):
    echo.using(rate_limit=Rate(1, per=3600)).dispatch_many([{}] * 2)
    sim.drain()
    echo.using(rate_limit=Rate(100, per=3600)).dispatch_many([{}] * 10)
    with django_assert_max_num_queries(40):
        sim.advance(minutes=59)
    assert sim.advance(minutes=1) == 11


def test_a_deleted_job_keeps_its_slot_until_its_handler_or_its_worker_is_gone():
    dispatched = echo.using(concurrency=ONE).dispatch_many([{}] * 4)
    admit(database())
    Job.objects.filter(pk=dispatched[0]).delete()
    for stop in (finish, lose_the_worker):
        [running] = claim()
        Job.objects.filter(pk=running.job.id).delete()
        assert claim() == []
        stop(running)
    assert ids(claim()) == [dispatched[3]]


def test_a_rate_lets_so_many_start_in_any_period(sim):
    limited = echo.using(rate_limit=Rate(3, per=timedelta(minutes=1)))
    limited.dispatch()
    sim.advance(50)
    limited.dispatch_many([{}] * 6)
    sim.advance(hours=1)
    assert starts() == [0, 50, 50, 60, 110, 110, 120]
    assert (Limit.objects.count(), Slot.objects.count()) == (0, 0)


def test_a_rate_saves_up_no_burst_while_nothing_can_run(sim):
    queuety.pause_queue("default")
    echo.using(rate_limit=Rate(2, per=10)).dispatch_many([{}] * 5)
    sim.advance(100)
    queuety.resume_queue("default")
    sim.advance(100)
    assert starts() == [100, 100, 110, 110, 120]


def test_a_rate_counts_starts_however_long_they_run(sim):
    echo.using(rate_limit=Rate(1, per=10)).dispatch_many([{}] * 2)
    claim()
    sim.advance(11)
    assert len(starts()) == 1


def test_a_claim_that_is_given_back_spends_none_of_a_rate(sim):
    first, _ = echo.using(rate_limit=Rate(1, per=86_400)).dispatch_many([{}] * 2)
    finish(claim()[0], Ending.UNSTARTED)
    assert ids(claim()) == [first]


def test_a_limit_wider_than_one_batch_fills_up():
    echo.using(concurrency=Concurrency(700)).dispatch_many([{}] * 800)
    assert len(claim()) == 700


@pytest.mark.parametrize("seed", range(4))
def test_whatever_happens_no_limit_is_passed_and_no_slot_leaks(clock, seed):
    choose, running, began = random.Random(seed), [], []
    limited = echo.using(
        concurrency=Concurrency(2, key=lambda value: value), rate_limit=Rate(4, per=10), backoff=1
    )
    dispatched = limited.dispatch_many({"value": choose.choice("ab")} for _ in range(20))
    endings = [Ending.SUCCEEDED, Ending.FAILED, Ending.CRASHED, Ending.POSTPONED]
    for turn in range(1000):
        calm = turn > 50
        running += (fresh := claim(choose.randint(1, 3)))
        began += [each.job.started_at for each in fresh]
        assert max(Counter(each.job.arguments for each in running).values(), default=0) <= 2
        if running and choose.random() < 0.7:
            ending = Ending.SUCCEEDED if calm else choose.choice(endings)
            finish(running.pop(choose.randrange(len(running))), ending)
        if not calm and job_state(job := choose.choice(dispatched)) != "completed":
            (queuety.retry_job if job_state(job) == "buried" else queuety.cancel_job)(job)
        Job.objects.update(lane="shared")
        clock.tick(choose.choice([0, 1, 4]))
        if calm and not running and all_jobs_finished():
            break
    assert all_jobs_finished()
    assert all(b - a >= timedelta(seconds=10) for a, b in zip(began, began[4:], strict=False))
    clock.tick(11)
    claim()
    assert (Limit.objects.count(), Slot.objects.count()) == (0, 0)


@with_row_locks
def test_a_dispatchers_open_transaction_holds_up_no_limit(transactional_db):
    limited = echo.using(concurrency=ONE)
    limited.dispatch_many([{}] * 3)
    with transaction.atomic():
        limited.dispatch()
        in_thread(once).result(20)
    assert len(values()) == 3


@with_row_locks
def test_a_waiting_job_that_was_locked_is_admitted_later(transactional_db):
    run = flow(handlers.count, concurrency=ONE).dispatch()
    with transaction.atomic():
        queuety.pause_workflow(run)
        in_thread(once).result(20)
        transaction.set_rollback(True)
    wait_until(lambda: once() or all_completed())


def test_four_workers_obey_limits_however_the_holder_ends(workers):
    for _ in range(4):
        workers.start("--grace", 0)
    limited = occupy.using(concurrency=ONE, max_attempts=1)
    ways = {
        "cancel": queuety.cancel_job,
        "deletion": lambda job: Job.objects.filter(pk=job).delete(),
        "kill": lambda job: os.kill(trail.read("in")[0].pid, signal.SIGKILL),
        "timeout": lambda job: None,
    }
    for way, end in ways.items():
        holder = limited.using(timeout=1 if way == "timeout" else None).dispatch(hold=True)
        wait_until(lambda: trail.read("alive"))
        others = limited.dispatch_many([{"seconds": 0.01}] * 6)
        end(holder)
        wait_until(lambda: len([e for e in trail.read("out") if e.job in others]) == 6)  # noqa: B023
        marks = trail.read()
        order = [mark.job for mark in marks]
        assert order == sorted(order), way
        wait_until(all_jobs_finished)
        (trail.folder() / "trail").unlink()

    both = occupy.using(concurrency=Concurrency(3), rate_limit=Rate(10, per=0.5))
    both.dispatch_many([{"seconds": 0.03}] * 40)
    wait_until(lambda: len(trail.read("out")) > 12)
    os.kill(victim := trail.read("in")[-1].pid, signal.SIGKILL)
    wait_until(all_jobs_finished)
    changes = [1 if mark.what == "in" else -1 for mark in trail.read() if mark.pid != victim]
    assert max(accumulate(changes)) <= 3
    began = sorted(Job.objects.filter(limits__contains="0.5").values_list("started_at", flat=True))
    assert min(b - a for a, b in zip(began, began[10:], strict=False)) >= timedelta(seconds=0.5)
