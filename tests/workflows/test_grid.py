"""Every kind of step against pause, cancel, retry, a missed deadline and a killed worker."""

import os
import signal
from collections.abc import Callable
from dataclasses import dataclass

import pytest

import queuety
from queuety.models import Job, Step, Workflow
from tests.support import trail
from tests.support.driving import drain, error, flow, state, status, wait_until
from tests.support.handlers import alert, cancel_hook, count, failure_hook, undo

DELAY = 2


def work(state, item=None, index=None):
    trail.leave("work", job=queuety.current().job_id)
    if interference:
        interference.pop()()
    trail.wait_at_gate()
    return {"worked": True}


def holds(state):
    return bool(work(state))


def reduce(state, outcomes):
    return work(state)


def jump(state):
    return work(state) | {"_next_step": "after"}


interference = []


def send(*names):
    return lambda run: [queuety.signal(run, name) for name in names]


def end_the_other(run):
    queuety.signal(state(run)["other"], "go")


@dataclass
class Kind:
    add: Callable
    #: How many calls of handlers it makes.
    calls: int = 0
    release: Callable = lambda run: None


KINDS = {
    "then": Kind(lambda b: b.then(work), 1),
    "when": Kind(lambda b: b.then(work, when=holds), 2),
    "jump": Kind(lambda b: b.then(jump).then(work), 1),
    "parallel": Kind(lambda b: b.parallel([work, work]), 2),
    "for_each": Kind(lambda b: b.for_each("xs", work, "ys", max_parallel=2), 3),
    "reducer": Kind(lambda b: b.for_each("none", work, reducer=reduce), 1),
    "repeat_until": Kind(lambda b: b.repeat_until("before", holds), 1),
    "run_workflow": Kind(lambda b: b.run_workflow(flow(work)), 1),
    "start_workflows": Kind(
        lambda b: b.start_workflows("xs", flow().wait_for_signal("go"), "ids").wait_for_workflows(
            "ids"
        ),
        release=lambda run: [queuety.signal(child, "go") for child in state(run)["ids"]],
    ),
    "delay": Kind(lambda b: b.delay(DELAY)),
    "signal": Kind(lambda b: b.wait_for_signal("a", timeout=3600), release=send("a")),
    "signals": Kind(lambda b: b.wait_for_signals(["a", "b"]), release=send("a", "b")),
    "approval": Kind(lambda b: b.wait_for_approval(), release=queuety.approve),
    "decision": Kind(lambda b: b.wait_for_decision(), release=queuety.reject),
    "input": Kind(lambda b: b.wait_for_input(), release=queuety.submit_input),
    "workflow": Kind(lambda b: b.wait_for_workflow("other"), release=end_the_other),
}


def dispatch(kind, deadline=1):
    """It stands at the step, having left one before it that has a compensation."""
    before = flow().wait_for_signal("start", name="before").compensate_with(undo)
    built = (
        kind.add(before)
        .then(count, "after")
        .must_complete_within(deadline, even_while_waiting=True)
    )
    built = built.on_deadline(alert).on_failure(failure_hook).on_cancel(cancel_hook)
    other = flow().wait_for_signal("go").dispatch()
    run = built.dispatch({"xs": [1, 2, 3], "none": [], "other": other})
    queuety.signal(run, "start")
    return run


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
