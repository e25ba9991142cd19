from datetime import timedelta

import pytest
from asgiref.sync import sync_to_async

import queuety
from tests.support import handlers, trail
from tests.support.driving import drain, error, flow, status, wait_until
from tests.support.handlers import count, gated
from tests.support.models import Write
from tests.support.processes import is_alive

pytestmark = pytest.mark.any_database

TIMED_OUT = "TimeoutError: The handler ran past its timeout of 0.5 s"


@pytest.mark.parametrize(
    "handler",
    [
        handlers.read_a_silent_socket,
        handlers.swallow_everything,
        handlers.async_swallow_everything,
        handlers.hold_the_gil,
    ],
)
def test_a_handler_is_really_stopped_before_its_next_attempt(workers, handler):
    run = flow(handler, timeout=0.5, max_attempts=2, backoff=0).dispatch({"seconds": 600})
    workers.start("--threads", 1)
    wait_until(lambda: len(trail.steps()) == 2)
    first, second = trail.read("step")
    assert not is_alive(first.pid)
    assert all(entry.at < second.at for entry in trail.read() if entry.pid == first.pid)
    wait_until(lambda: status(run) == "failed" and not is_alive(second.pid))
    assert (error(run), second.attempt) == (TIMED_OUT, 2)
    after = flow(count).dispatch()
    wait_until(lambda: status(after) == "completed")


def test_the_attempt_fails_at_once_and_a_new_process_works_while_neighbours_finish(workers):
    neighbour = flow(gated).dispatch()
    run = flow(handlers.swallow_everything, timeout=0.5, max_attempts=1).dispatch()
    workers.start("--grace", 600)
    wait_until(lambda: status(run) == "failed")
    queuety.retry_workflow(run)
    after = flow(count).dispatch()
    wait_until(lambda: status(after) == "completed")
    assert len(trail.steps(run)) == 1  # Not while its first attempt still runs.
    trail.open_gate()
    wait_until(lambda: len(trail.steps(run)) == 2)
    assert (status(neighbour), trail.steps(neighbour)) == ("completed", ["gated"])


def test_an_async_handler_is_cancelled_and_its_process_carries_on(workers):
    run = flow(handlers.async_hang, timeout=0.5, max_attempts=2, backoff=0).dispatch()
    workers.drain()
    assert [entry.what for entry in trail.read()] == ["step", "cancelled"] * 2
    assert (error(run), len({entry.pid for entry in trail.read()})) == (TIMED_OUT, 1)


@pytest.mark.django_db
def test_once_cancels_an_async_handler():
    run = flow(handlers.async_hang, timeout=0.5, max_attempts=1).dispatch()
    drain()
    assert error(run) == TIMED_OUT


def write_before_and_after_the_gate(state):
    handlers.write_then_wait(state)
    try:
        handlers.write(state)
    finally:
        trail.leave("done")


def test_an_atomic_step_that_times_out_fails_at_once_and_writes_nothing(workers):
    neighbour = flow(gated).dispatch({"gate": "never"})
    built = flow(write_before_and_after_the_gate, atomic=True, timeout=0.5, max_attempts=1)
    run = built.dispatch()
    workers.start("--grace", 600)
    wait_until(lambda: status(run) == "failed")
    trail.open_gate()
    wait_until(lambda: trail.read("done"))
    assert (error(run), Write.objects.count(), status(neighbour)) == (TIMED_OUT, 0, "running")


async def hang_in_a_sync_call(state):
    await sync_to_async(handlers.read_a_silent_socket)(state)


def test_an_async_handler_that_hangs_in_a_sync_call_is_really_stopped(workers):
    run = flow(hang_in_a_sync_call, timeout=0.5, max_attempts=2, backoff=0).dispatch()
    workers.drain()
    assert (error(run), len({entry.pid for entry in trail.read()})) == (TIMED_OUT, 2)


async def async_alert(state):
    await sync_to_async(handlers.alert)(state)


def test_an_async_hook_that_hangs_in_a_sync_call_holds_up_no_other(workers):
    workers.start(DEADLINE_CHECK_INTERVAL=0.2)
    flow().delay(600).on_deadline(hang_in_a_sync_call).dispatch(deadline=timedelta(0, 0.01))
    wait_until(trail.steps)
    run = flow().delay(600).on_deadline(async_alert).dispatch(deadline=timedelta(0, 0.01))
    wait_until(lambda: trail.alerts() == [run])


def test_a_handler_that_ends_in_time_is_left_alone(workers):
    flow(count, timeout=0.5).delay(1).then(count).dispatch()
    workers.start()
    wait_until(lambda: len(trail.steps()) == 2)
    assert len({entry.pid for entry in trail.read()}) == 1
