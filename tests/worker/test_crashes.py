"""Processes that die, freeze or hang."""

import os
import signal
import time
from datetime import timedelta

import pytest

from queuety.models import Job, LogEvent, Worker
from tests.support import handlers, trail
from tests.support.driving import (
    all_completed,
    error,
    flow,
    state,
    status,
    wait_until,
    with_row_locks,
)
from tests.support.handlers import count, gated, kill_the_process
from tests.support.processes import is_alive


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV])
def test_a_dead_childs_job_is_freed_at_once_and_its_first_crash_is_free(workers, number):
    run = flow(gated).dispatch()
    workers.start(WORKER_TIMEOUT=3600)
    [first] = wait_until(trail.read)
    os.kill(first.pid, number)
    wait_until(lambda: len(trail.steps()) == 2)
    trail.open_gate()
    wait_until(all_completed)
    assert [entry.attempt for entry in trail.read("step")] == [1, 1]
    assert number.name in LogEvent.objects.get(workflow=run, event="attempt_interrupted").message


def fork_and_die(state):
    trail.leave("step")
    if len(trail.steps()) == 1:
        if os.fork():
            os._exit(0)
        time.sleep(600)


@pytest.mark.any_database
def test_a_death_is_noticed_although_a_forked_process_keeps_its_pipes_open(workers):
    flow(fork_and_die).dispatch()
    workers.start(WORKER_TIMEOUT=3600)
    wait_until(all_completed)
    assert Job.objects.get().crashes == 1


@pytest.mark.any_database
def test_children_that_keep_dying_are_replaced_with_back_off(workers):
    worker = workers.start_and_wait()

    def kill_children():
        for child in worker.children():
            child.kill()
        return "The next starts in 1 s" in worker.output

    wait_until(kill_children)
    flow(count).dispatch()
    wait_until(all_completed)


@pytest.mark.any_database
def test_the_children_of_a_dead_supervisor_finish_their_handlers_and_stop(workers):
    quick = flow(handlers.until_told_to_stop).dispatch()
    stuck = flow(gated).dispatch()
    worker = workers.start_and_wait("--grace", 1)
    wait_until(lambda: len(trail.steps()) == 2)
    children = worker.children()
    worker.signal(signal.SIGKILL)
    wait_until(lambda: not worker.family())
    assert len(children) == 2
    assert (status(quick), Job.objects.get(workflow=stuck).status) == ("completed", "pending")
    assert not Worker.objects.exists()


@pytest.mark.any_database
def test_a_child_that_holds_the_gil_does_not_outlive_its_supervisor(workers):
    flow(handlers.hold_the_gil).dispatch({"seconds": 600})
    worker = workers.start_and_wait(WORKER_TIMEOUT=2)
    [started] = wait_until(trail.read)
    worker.signal(signal.SIGKILL)
    wait_until(lambda: not is_alive(started.pid))


def test_a_vanished_hosts_jobs_are_freed_after_the_timeout(workers):
    run = flow(gated, count).dispatch()
    vanishing = workers.start(WORKER_TIMEOUT=3)
    wait_until(trail.steps)
    workers.start_and_wait(WORKER_TIMEOUT=3)
    vanishing.kill()
    last_heard = Worker.objects.get(pid=trail.read()[0].pid).heartbeat_at
    trail.open_gate()
    wait_until(all_completed)
    assert trail.steps(run) == ["gated", "gated", "count"]
    assert LogEvent.objects.get(event="attempt_interrupted").created_at > last_heard + timedelta(
        0, 3
    )


@pytest.mark.parametrize("handler", [handlers.sleep, handlers.hold_the_gil])
@pytest.mark.parametrize("flags", [[], ["--once"]])
@pytest.mark.any_database
def test_a_job_that_lasts_five_timeouts_runs_once(workers, handler, flags):
    flow(handler).dispatch({"seconds": 10})
    workers.start(*flags, WORKER_TIMEOUT=2)
    wait_until(trail.steps)
    workers.start(WORKER_TIMEOUT=2)
    wait_until(all_completed)
    assert len(trail.steps()) == 1


def sign_when_let_through(state):
    trail.leave("step")
    trail.wait_at_gate(str(os.getpid()))
    trail.leave("passed")
    return {"by": os.getpid()}


@pytest.mark.parametrize("second_has_finished", [True, False])
def test_a_worker_that_was_given_up_for_dead_has_its_result_dropped(workers, second_has_finished):
    run = flow(sign_when_let_through, count).dispatch()
    frozen = workers.start_and_wait(WORKER_TIMEOUT=2)
    [first] = wait_until(trail.read)
    frozen.freeze()
    other = workers.start(WORKER_TIMEOUT=2)
    second = wait_until(lambda: trail.read("step")[1:])[0]
    if second_has_finished:
        trail.open_gate(str(second.pid))
        wait_until(all_completed)
    trail.open_gate(str(first.pid))
    frozen.signal_group(signal.SIGCONT)
    wait_until(lambda: "sign_when_let_through succeeded" in frozen.output)
    wait_until(Worker.objects.filter(pid=first.pid).exists)
    trail.open_gate(str(second.pid))
    wait_until(all_completed)
    assert state(run) == {"by": second.pid, "n": 1}
    assert trail.steps().count("count") == 1
    other.kill()
    flow(count).dispatch()
    wait_until(all_completed)


@pytest.mark.any_database
def test_a_job_that_always_kills_its_process_is_buried_and_its_neighbours_complete(workers):
    neighbours = flow(handlers.sleep).dispatch_many([{"seconds": 0.3}] * 3)
    poison = flow(kill_the_process, max_attempts=2, backoff=0).dispatch()
    workers.drain()
    assert error(poison) == "WorkerLost: Its process was killed by SIGKILL"
    assert [entry.attempt for entry in trail.read("step", poison)] == [1, 1, 1, 2]
    assert [status(run) for run in neighbours] == ["completed"] * 3
    assert set(Job.objects.filter(workflow__in=neighbours).values_list("attempts")) == {(1,)}


@pytest.mark.any_database
def test_a_deadline_handler_that_always_kills_its_process_is_given_up(workers):
    flow().delay(600).on_deadline(kill_the_process).dispatch(deadline=timedelta(microseconds=1))
    workers.drain()
    assert "SIGKILL" in LogEvent.objects.get(event="hook_failed").message


@pytest.mark.any_database
def test_a_job_that_may_run_only_once_is_never_prefetched_and_is_buried_in_a_crash(workers):
    flow(count, priority=9).dispatch_many([{}] * 200)
    first, *rest = flow(gated, max_attempts=1).dispatch_many([{}] * 5)
    workers.start("--threads", 1)
    [started] = wait_until(lambda: trail.read("step", first))
    assert set(Job.objects.filter(workflow__in=rest).values_list("started_at")) == {(None,)}
    os.kill(started.pid, signal.SIGKILL)
    wait_until(lambda: status(first) == "failed")
    trail.open_gate()
    wait_until(lambda: all(status(run) == "completed" for run in rest))
    assert error(first).endswith("SIGKILL (not run again, because max_attempts is 1)")
    assert trail.steps(first) == ["gated"]


@with_row_locks
@pytest.mark.parametrize("skew", [600, -600])
def test_a_worker_whose_clock_is_off_warns_and_declares_nobody_dead(workers, skew):
    flow(handlers.sleep).dispatch({"seconds": 5})
    sound = workers.start(WORKER_TIMEOUT=2)
    wait_until(trail.steps)
    skewed = workers.start(WORKER_TIMEOUT=2, env={"QUEUETY_TEST_CLOCK_SKEW": str(skew)})
    wait_until(all_completed)
    assert len(trail.steps()) == 1
    assert f"clock is 600 s {'ahead of' if skew > 0 else 'behind'}" in skewed.output
    assert "Giving up" not in sound.output + skewed.output


@with_row_locks
def test_a_worker_that_freezes_inside_a_turn_does_not_keep_its_locks(workers):
    run = flow(handlers.freeze_in_the_next_turn, count).dispatch()
    workers.start(WORKER_TIMEOUT=2)
    wait_until(trail.steps)
    workers.start(WORKER_TIMEOUT=2)
    wait_until(all_completed)
    assert state(run) == {"n": 2}


@pytest.mark.any_database
def test_a_long_suspect_does_not_hold_up_the_other_suspects(workers):
    flow(gated).dispatch()
    quick = flow(count).dispatch()
    Job.objects.update(lane="alone", crashes=2)
    workers.start(WORKER_TIMEOUT=6)
    # Their processes start at the same time, so the quick job may end before the other begins.
    wait_until(lambda: status(quick) == "completed" and "gated" in trail.steps())
    assert len({entry.pid for entry in trail.read()}) == 2
