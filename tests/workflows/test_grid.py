"""Every kind of step against pause, cancel, retry, a missed deadline and a killed worker."""

import os
import signal

import pytest

import queuety
from queuety.models import Job, Step, Workflow
from tests.support import trail
from tests.support.driving import drain, error, state, status, wait_until
from tests.workflows.grid import DELAY, KINDS, dispatch, interference


class Cell:
    """Interferes with the step either before its work starts or, where it has any, during it."""

    def __init__(self, kind, in_flight, clock):
        self.kind, self.in_flight, self.clock = kind, in_flight, clock
        trail.open_gate()
        self.run = dispatch(kind)

    def interfere(self, action):
        interference.append(action) if self.in_flight else action()
        drain()
        assert not interference

    def expire(self):
        self.clock.tick(1)
        assert queuety.check_deadlines() == 1

    def let_go(self):
        self.kind.release(self.run)
        self.clock.tick(DELAY)
        drain()

    def assert_stands_still(self, expected):
        assert status(self.run) == expected
        assert len(trail.read("work")) == self.in_flight
        assert trail.steps() == []

    def hooks(self):
        return [e.what for e in trail.read(workflow=self.run) if e.what not in ("work", "step")]


CELLS = [(name, False) for name in KINDS] + [(name, True) for name in KINDS if KINDS[name].calls]


@pytest.fixture(params=CELLS, ids=lambda cell: cell[0] + " in flight" * cell[1])
def cell(request, db, clock):
    name, in_flight = request.param
    return Cell(KINDS[name], in_flight, clock)


def test_pause(cell):
    cell.interfere(lambda: queuety.pause_workflow(cell.run))
    cell.let_go()
    cell.assert_stands_still("paused")
    assert queuety.check_deadlines() == 0
    queuety.resume_workflow(cell.run)
    drain()
    assert (status(cell.run), trail.steps()) == ("completed", ["after"])
    assert len(trail.read("work")) == cell.kind.calls


def test_cancel(cell):
    cell.interfere(lambda: queuety.cancel_workflow(cell.run))
    cell.clock.tick(DELAY)
    drain()
    cell.assert_stands_still("cancelled")
    assert cell.hooks() == ["undo", "on_cancel"]
    assert not Job.objects.filter(status__in=["pending", "processing"]).exists()


def test_a_missed_deadline(cell):
    cell.interfere(cell.expire)
    cell.let_go()
    cell.assert_stands_still("failed")
    assert (error(cell.run), cell.hooks()) == ("Deadline exceeded", ["alert", "on_failure"])
    assert "worked" not in state(cell.run)


@pytest.mark.parametrize("at_once", [False, True])
def test_retry(cell, at_once):
    def retry():
        queuety.retry_workflow(cell.run, extend_deadline=600)

    cell.interfere(lambda: (cell.expire(), at_once and retry()))
    at_once or retry()
    cell.let_go()
    assert (status(cell.run), trail.steps()) == ("completed", ["after"])
    new_child = cell.in_flight and cell.kind is KINDS["run_workflow"]  # The first was cancelled.
    assert len(trail.read("work")) == cell.kind.calls + new_child
    assert set(Step.objects.filter(workflow=cell.run).values_list("status")) == {("completed",)}


def test_a_killed_worker(workers):
    runs = {dispatch(kind, deadline=600): kind for kind in KINDS.values()}
    first_jobs = Job.objects.filter(role="step").count()
    workers.start("--threads", 20)
    wait_until(lambda: len(trail.read("work")) == first_jobs)
    os.kill(trail.read("work")[0].pid, signal.SIGKILL)
    trail.open_gate()
    for run, kind in runs.items():
        kind.release(run)
    wait_until(
        lambda: not Workflow.objects.filter(pk__in=runs).exclude(status="completed").exists()
    )
    # Only the step after the delay can have been running at the kill, and so run twice.
    assert all(trail.steps(run) == ["after"] for run in runs if runs[run] is not KINDS["delay"])
    assert Step.objects.filter(name="after").count() == len(KINDS)
    calls = sum(kind.calls for kind in KINDS.values())
    assert len({entry.job for entry in trail.read("work")}) == calls
    assert len(trail.read("work")) == calls + first_jobs
