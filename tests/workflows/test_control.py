from datetime import timedelta

import pytest

import queuety
from queuety.models import Job, Step
from tests.support import trail
from tests.support.driving import (
    all_rows,
    drain,
    error,
    events,
    flow,
    job_statuses,
    once,
    state,
    status,
)
from tests.support.handlers import count, explode, explode_until_mended, scripted

pytestmark = pytest.mark.django_db

CALLS = {
    "pause": queuety.pause_workflow,
    "resume": queuety.resume_workflow,
    "cancel": queuety.cancel_workflow,
    "retry": queuety.retry_workflow,
    "signal": lambda run: queuety.signal(run, "other"),
    "extend": lambda run: queuety.extend_deadline(run, 60),
}
SAME, REFUSED = "same", "refused"
ACTIVE = ["paused", SAME, "cancelled", REFUSED, SAME, SAME]
TABLE = {
    "running": ACTIVE,
    "waiting_for_signal": ACTIVE,
    "waiting_for_workflows": ACTIVE,
    "paused": [SAME, "running", "cancelled", REFUSED, SAME, SAME],
    "failed": [REFUSED, REFUSED, "cancelled", "running", SAME, SAME],
    "completed": [REFUSED] * 6,
    "cancelled": [REFUSED] * 6,
}


def workflow_that_is(wanted):
    if wanted == "waiting_for_signal":
        return flow().wait_for_signal("go").dispatch()
    if wanted == "waiting_for_workflows":
        return flow().wait_for_workflow(flow(count).dispatch()).dispatch()
    run = flow(explode if wanted == "failed" else count, max_attempts=1).dispatch()
    if wanted in ("failed", "completed"):
        drain()
    elif wanted != "running":
        CALLS["pause" if wanted == "paused" else "cancel"](run)
    return run


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("before", TABLE)
def test_each_call_in_each_status(before, call):
    run, expected = workflow_that_is(before), TABLE[before][list(CALLS).index(call)]
    assert status(run) == before
    if expected == REFUSED:
        rows = all_rows()
        with pytest.raises(queuety.InvalidTransition, match=f"its status is {before}"):
            CALLS[call](run)
        assert all_rows() == rows
    else:
        CALLS[call](run)
        assert status(run) == (before if expected == SAME else expected)


@pytest.mark.parametrize("call", [*CALLS.values(), queuety.workflow_status])
@pytest.mark.parametrize("bad", [10**9, 0, -1, 2**63, 10**5000, None, True, 1.0, "1; --"], ids=type)
def test_an_unknown_id_is_not_found(call, bad):
    flow(count).dispatch()
    rows = all_rows()
    with pytest.raises(queuety.WorkflowNotFound):
        call(bad)
    assert all_rows() == rows


def test_an_id_may_be_the_digits_from_a_url():
    run = flow(count).dispatch()
    assert queuety.workflow_status(str(run)).id == run


@pytest.mark.parametrize(
    "call",
    [
        lambda run: queuety.extend_deadline(run),
        lambda run: queuety.extend_deadline(run, hours=-1),
        lambda run: queuety.retry_workflow(run, extend_deadline=timedelta(0)),
        lambda run: queuety.signal(run, ""),
        lambda run: queuety.signal(run, "go", {"a": {1}}),
    ],
)
def test_a_bad_argument_writes_nothing(call):
    run, rows = workflow_that_is("failed"), all_rows()
    with pytest.raises(queuety.InvalidValue):
        call(run)
    assert all_rows() == rows


def test_no_step_starts_between_a_pause_and_its_resume():
    run = flow(count, count).dispatch()
    once()
    queuety.pause_workflow(run)
    drain()
    assert state(run) == {"n": 1}
    queuety.resume_workflow(run)
    drain()
    assert trail.steps() == ["count", "count_2"]
    assert events(run)[1:] == ["workflow_paused", "workflow_resumed", "workflow_completed"]


def pause_myself(state):
    queuety.pause_workflow(queuety.current().workflow_id)
    return {"kept": True}


def test_a_step_in_flight_is_kept_through_a_pause():
    run = flow(pause_myself, count).dispatch()
    drain()
    assert (status(run), state(run)) == ("paused", {"kept": True})
    queuety.resume_workflow(run)
    drain()
    assert state(run) == {"kept": True, "n": 1}


def test_a_step_in_flight_may_complete_a_paused_workflow():
    run = flow(pause_myself).dispatch()
    drain()
    assert status(run) == "completed"


@pytest.mark.parametrize(("attempts", "expected"), [(1, "failed"), (2, "paused")])
def test_a_failure_in_flight_fails_a_paused_workflow_or_waits_for_the_resume(
    script, attempts, expected
):
    script(lambda state: pause_myself(state)["missing"])
    run = flow(scripted, max_attempts=attempts, backoff=0).dispatch()
    drain()
    assert (status(run), len(trail.steps())) == (expected, 1)


def test_a_pause_and_resume_during_a_step_does_not_run_it_twice(script):
    @script
    def pause_and_resume(state):
        pause_myself(state)
        queuety.resume_workflow(queuety.current().workflow_id)

    run = flow(scripted).dispatch()
    drain()
    assert (job_statuses(run), len(trail.steps())) == (["completed"], 1)


def test_a_pause_does_not_shorten_a_backoff(clock):
    run = flow(explode, backoff=60).dispatch()
    drain()
    queuety.pause_workflow(run)
    queuety.resume_workflow(run)
    drain()
    assert len(trail.steps()) == 1
    clock.tick(60)
    drain()
    assert len(trail.steps()) == 2


def test_cancel_buries_pending_jobs():
    run = flow(count, count).dispatch()
    once()
    queuety.cancel_workflow(run)
    drain()
    assert (job_statuses(run), state(run)) == (["completed", "buried"], {"n": 1})
    assert events(run) == ["workflow_started", "workflow_cancelled"]


def test_retry_runs_the_failed_step_again_with_fresh_attempts():
    run = flow(count, explode_until_mended, max_attempts=2, backoff=0).dispatch()
    drain()
    queuety.retry_workflow(run)
    assert (status(run), error(run)) == ("running", None)
    drain()
    queuety.retry_workflow(run)
    trail.open_gate("mended")
    drain()
    assert [entry.attempt for entry in trail.read()] == [1, 1, 2, 1, 2, 1]
    assert (state(run), Job.objects.count()) == ({"n": 2}, 2)
    assert list(Step.objects.values_list("status", flat=True)) == ["completed", "completed"]
    assert events(run).count("workflow_retried") == 2
