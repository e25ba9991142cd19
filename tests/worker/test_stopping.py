"""Stopping on a signal, retiring, and reloading."""

import gc
import signal
from datetime import timedelta

import pytest
from django.db.backends.base.base import BaseDatabaseWrapper

from queuety.models import Job, Step, Worker
from tests.support import handlers, trail
from tests.support.driving import (
    all_completed,
    error,
    flow,
    job_statuses,
    state,
    status,
    wait_until,
)
from tests.support.editable import STEP, editable_app
from tests.support.handlers import alert, count, gated, nothing
from tests.support.processes import is_alive

pytestmark = pytest.mark.any_database


def stop_and_wait(worker, number=signal.SIGTERM):
    worker.signal(number)
    wait_until(lambda: "Stopping" in worker.output)


@pytest.mark.parametrize(
    ("number", "send"),
    [(signal.SIGTERM, "signal"), (signal.SIGTERM, "signal_group"), (signal.SIGINT, "signal_group")],
)
def test_a_signal_lets_running_handlers_finish_and_starts_nothing_more(workers, number, send):
    running, waiting = flow(handlers.until_told_to_stop, count).dispatch_many([{}, {}])
    worker = workers.start_and_wait("--threads", 1)
    wait_until(trail.steps)
    children = worker.children()
    getattr(worker, send)(number)
    assert worker.wait() == 0
    assert (job_statuses(running), job_statuses(waiting)) == (["completed", "pending"], ["pending"])
    assert len(trail.steps()) == 1
    assert not Worker.objects.exists()
    assert not any(is_alive(child.pid) for child in children)
    assert "Traceback" not in worker.output


def test_a_stop_under_load_gives_back_what_has_not_started(workers):
    flow(count, count, count).dispatch_many([{}] * 5000)
    worker = workers.start()
    wait_until(lambda: Step.objects.count() > 1000)
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert set(Job.objects.values_list("status", "attempts")) <= {("completed", 1), ("pending", 0)}
    assert len(trail.steps()) == Step.objects.count()


@pytest.mark.parametrize("handler", [gated, handlers.async_hang, handlers.hold_the_gil])
def test_a_handler_that_outlasts_the_grace_is_given_back_with_its_attempt(workers, handler):
    flow(handler).dispatch({"seconds": 600})
    worker = workers.start("--grace", 0.3)
    [started] = wait_until(lambda: trail.read("step"))
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert list(Job.objects.values_list("status", "attempts", "crashes")) == [("pending", 0, 0)]
    assert not is_alive(started.pid)


def test_a_second_signal_skips_the_wait(workers):
    flow(gated).dispatch()
    worker = workers.start("--grace", 600)
    wait_until(trail.steps)
    stop_and_wait(worker)
    assert worker.is_running
    worker.signal(signal.SIGINT)
    assert worker.wait() == 0
    assert list(Job.objects.values_list("status", "attempts")) == [("pending", 0)]


def test_a_job_that_may_run_only_once_is_buried_if_it_outlasts_the_grace(workers):
    run = flow(gated, max_attempts=1).dispatch()
    worker = workers.start("--grace", 0)
    wait_until(trail.steps)
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert error(run) == "Its worker was stopped (not run again, because max_attempts is 1)"


def test_a_signal_during_start_up_exits_cleanly(workers):
    worker = workers.start()
    wait_until(worker.children)
    worker.signal_group(signal.SIGTERM)
    assert worker.wait() == 0
    assert not Worker.objects.exists()


def test_max_jobs_replaces_the_child_and_the_check_keeps_its_rhythm(workers):
    flow(count).dispatch_many([{}] * 25)
    workers.start("--max-jobs", 10, DEADLINE_CHECK_INTERVAL=0.2)
    wait_until(all_completed)
    pids = [entry.pid for entry in trail.read()]
    assert sorted(map(pids.count, set(pids))) == [5, 10, 10]
    late = flow().delay(600).on_deadline(alert).dispatch(deadline=timedelta(seconds=0.1))
    wait_until(lambda: trail.alerts() == [late])


def test_max_memory_replaces_the_child_which_still_finishes_its_long_handler(workers):
    slow = flow(gated, max_attempts=1).dispatch()
    workers.start("--max-memory", 200, "--grace", 0)
    [first] = wait_until(trail.read)
    grown = flow(handlers.grow).delay(0.5).then(count).dispatch({"megabytes": 250})
    wait_until(lambda: status(grown) == "completed")
    assert [entry.pid == first.pid for entry in trail.read("step", grown)] == [True, False]
    trail.open_gate()
    wait_until(lambda: status(slow) == "completed" and not is_alive(first.pid))


def count_kept_statements(state):
    gc.unfreeze()  # The engine's connection is among the objects that the worker has frozen.
    found = [each for each in gc.get_objects() if issubclass(type(each), BaseDatabaseWrapper)]
    kept = [query["sql"] for each in found for query in list(each.queries_log)]
    return {"connections": len(found), "statements": sum("queuety_job" in sql for sql in kept)}


def test_memory_is_flat_with_debug_on(workers):
    worker = workers.start_and_wait(settings={"DEBUG": True})
    sizes = []
    # A leak grows in every round. The prefetch and SQLite's page cache grow only a few times, but
    # when they do so depends on the machine's load.
    while len(sizes) < 3 or sizes[-1] - sizes[-3] >= 10 * 2**20:
        assert len(sizes) < 8, sizes
        flow(nothing, nothing, nothing).dispatch_many([{"padding": "x" * 1000}] * 2500)
        wait_until(all_completed, seconds=90)
        sizes.append(worker.children()[0].memory_info().rss)
    run = flow(count_kept_statements).dispatch()
    wait_until(all_completed)
    assert (state(run)["connections"] > 1, state(run)["statements"]) == (True, 0)


def test_reload_restarts_the_worker_when_a_handler_changes(workers, tmp_path):
    source, options = editable_app(tmp_path, "steps")
    worker = workers.start("--reload", **options)
    flow("editable.steps.step").dispatch()
    [first] = wait_until(lambda: trail.read("first"))
    wait_until(lambda: source.write_text(STEP.format("second")) and not is_alive(first.pid))
    flow("editable.steps.step").dispatch()
    wait_until(lambda: trail.read("second"))
    assert worker.is_running
