"""The simple worker, and what the other workers do differently on Windows and macOS."""

import os
import re
import signal
import socket
import subprocess
import sys

import pytest

import queuety
from queuety import durable
from queuety.models import Job, Worker
from queuety.worker.processes.ipc import Link
from tests.support import jobs, trail
from tests.support.driving import flow, job_state, status, wait_until
from tests.support.handlers import alert, count, gated
from tests.support.processes import LIKE_WINDOWS, ROOT, environment_for


def test_a_simple_worker_has_timers_limits_schedules_and_deadlines_in_one_process(workers):
    worker = workers.start_and_wait("--simple", "--threads", 9, DEADLINE_CHECK_INTERVAL=0.1)
    assert "cannot stop a sync handler at its timeout" in worker.output
    assert "--threads has no effect with --simple" in worker.output
    delayed = flow(count).delay(0.1).then(count, concurrency=queuety.Concurrency(1)).dispatch()
    wait_until(lambda: status(delayed) == "completed")

    busy = flow(gated).dispatch()
    wait_until(lambda: trail.steps(busy))
    late = flow(count).must_complete_within(0.1).on_deadline(alert).dispatch()
    queuety.set_schedule("often", jobs.echo.call(1), every=1)
    wait_until(lambda: status(late) == "failed" and Job.objects.filter(workflow=None).exists())
    assert [each.pid for each in worker.family()] == [worker.pid]
    trail.open_gate()
    wait_until(lambda: trail.alerts() == [late] and trail.read("job"))
    assert {entry.pid for entry in trail.read()} == {worker.pid}

    worker.signal(signal.SIGINT)
    assert worker.wait() == 0
    assert not Worker.objects.exists()


@pytest.mark.any_database
def test_a_second_stop_signal_gives_the_running_job_back_and_a_drain_then_finishes_it(workers):
    run = flow(gated).dispatch()
    worker = workers.start("--simple")
    wait_until(trail.steps)
    worker.signal(signal.SIGINT)
    worker.signal(signal.SIGTERM)  # Two of one kind could arrive as one.
    assert worker.wait() == 0
    assert (status(run), Job.objects.get().attempts) == ("running", 0)
    trail.open_gate()
    workers.drain("--simple")
    assert status(run) == "completed"


@queuety.job(timeout=0.01)
def pause_here(value):
    breakpoint()  # The test types here.
    return value


@queuety.job
async def pause_here_async(value):
    breakpoint()
    return value


@durable.workflow
async def pause_in_a_function(value):
    breakpoint()
    return value


@pytest.mark.any_database
def test_a_breakpoint_in_any_kind_of_handler_has_the_terminal(transactional_db):
    calls = [pause_here.dispatch(1), pause_here_async.dispatch(2)]
    run = pause_in_a_function.dispatch(3)
    done = subprocess.run(
        [sys.executable, ROOT / "manage.py", "queuety_work", "--simple", "--drain"],
        input="import time; time.sleep(0.05)\np f'saw {value}'\ncontinue\n" * 3,
        env=environment_for({}) | {"PYTHONBREAKPOINT": "pdb.set_trace"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert sorted(re.findall(r"'saw (\d)'", done.stdout)) == ["1", "2", "3"], done.stderr
    assert [*map(job_state, calls), status(run)] == ["completed"] * 3


@pytest.mark.any_database
def test_with_no_fork_one_batch_runs_and_keeps_its_heartbeat(workers):
    run = flow(gated, timeout=60).dispatch()
    once = workers.start("--once", env=LIKE_WINDOWS, WORKER_TIMEOUT=1)
    wait_until(trail.steps)
    first = Worker.objects.get().heartbeat_at
    wait_until(lambda: Worker.objects.get().heartbeat_at > first)
    trail.open_gate()
    assert (once.wait(), status(run)) == (0, "completed")


NOTE_CONNECTIONS = """
import os, runpy, sys
from django.db.backends.signals import connection_created

def note(**kwargs):
    print("Connected in", os.getpid(), flush=True)

connection_created.connect(note)
sys.path.insert(0, {root!r})
runpy.run_path({root!r} + "/manage.py", run_name="__main__")
"""


def test_the_supervisor_never_connects(workers, tmp_path):
    (script := tmp_path / "noting.py").write_text(NOTE_CONNECTIONS.format(root=str(ROOT)))
    worker = workers.drain(script=script)
    pids = set(map(int, re.findall(r"Connected in (\d+)", worker.output)))
    assert pids
    assert worker.pid not in pids


@pytest.mark.any_database
@pytest.mark.timeout(20)
def test_posting_to_a_child_that_does_not_read_returns_even_if_the_flag_is_ignored(monkeypatch):
    monkeypatch.setattr(socket, "MSG_DONTWAIT", 0)
    ours, theirs = Link.pair()
    ours.post(message := os.urandom(2**22))
    received = []
    while not received:
        ours.flush()
        received = theirs.receive()
    assert received == [message]
