import pytest
from django.db import connection, transaction

import queuety
from queuety.models import Job, Signal, Wait, Workflow
from tests.support.driving import all_rows, drain, error, flow, once, only_on, state, status
from tests.support.handlers import count, explode

pytestmark = pytest.mark.django_db


def test_a_delay_costs_no_job_and_ends_when_it_is_due(clock):
    run = flow().delay(minutes=1, seconds=30).then(count).dispatch()
    clock.tick(89.999)
    drain()
    assert (status(run), Job.objects.count()) == ("running", 0)
    clock.tick(0.001)
    once()
    assert status(run) == "completed"


def test_a_delay_goes_on_through_a_pause(clock):
    run = flow().delay(60).dispatch()
    clock.tick(30)
    queuety.pause_workflow(run)
    queuety.resume_workflow(run)
    assert status(run) == "running"
    queuety.pause_workflow(run)
    clock.tick(30)
    drain()
    assert status(run) == "paused"
    queuety.resume_workflow(run)
    assert status(run) == "completed"


def test_a_signal_ends_its_wait_in_the_callers_transaction():
    run = flow().wait_for_signal("go", result_key="answer").then(count).dispatch()
    queuety.signal(run, "Go")
    assert queuety.workflow_status(run).waiting_for == ["go"]
    with transaction.atomic():
        queuety.signal(run, "go", "rolled back")
        assert status(run) == "running"
        transaction.set_rollback(True)
    assert status(run) == "waiting_for_signal"
    queuety.signal(run, "go", {"by": "ann"})
    drain()
    assert state(run) == {"answer": {"by": "ann"}, "n": 1}


@pytest.mark.parametrize(
    ("data", "merged"), [({"a": 1, "_b": 2}, {"a": 1}), (None, {}), ([1], {"go": [1]})]
)
def test_without_a_result_key_the_public_keys_are_merged(data, merged):
    run = flow().wait_for_signal("go").dispatch()
    queuety.signal(run, "go", data)
    assert queuety.codec.decode(Workflow.objects.get().encoded_state) == merged


def test_early_signals_are_consumed_once_oldest_first():
    built = flow(count).wait_for_signal("go", "a").wait_for_signal("go", "b")
    run = built.wait_for_signal("go", "c").dispatch()
    queuety.signal(run, "go", 1)
    queuety.signal(run, "go", 2)
    drain()
    assert (status(run), state(run)) == ("waiting_for_signal", {"n": 1, "a": 1, "b": 2})
    assert not Signal.objects.exists()


def test_a_signal_is_kept_for_a_resume():
    run = flow().wait_for_signal("go").dispatch()
    queuety.pause_workflow(run)
    queuety.resume_workflow(run)
    assert status(run) == "waiting_for_signal"
    queuety.pause_workflow(run)
    queuety.signal(run, "go")
    assert status(run) == "paused"
    queuety.resume_workflow(run)
    assert status(run) == "completed"


def test_a_signal_is_kept_for_a_retry(clock):
    run = flow().wait_for_signal("go").must_complete_within(1, even_while_waiting=True).dispatch()
    clock.tick(1)
    queuety.check_deadlines()
    queuety.signal(run, "go")
    queuety.retry_workflow(run)
    assert status(run) == "completed"


def test_a_signal_that_the_state_cannot_hold_is_refused(settings):
    settings.QUEUETY = {"MAX_STATE_BYTES": 100}
    run = flow().wait_for_signal("go").dispatch({"a": "x" * 60})
    rows = all_rows()
    with pytest.raises(queuety.InvalidState, match="100 bytes"):
        queuety.signal(run, "go", {"b": "x" * 60})
    assert all_rows() == rows


def waiter_for(target):
    return flow().wait_for_workflow("other", result_key="result").dispatch({"other": target})


def test_a_wait_gives_the_other_workflows_public_state():
    target = flow(count, count).dispatch({"_secret": 1})
    waiter = waiter_for(target)
    once()
    snapshot = queuety.workflow_status(waiter)
    assert (snapshot.status, snapshot.waiting_for) == ("waiting_for_workflows", [target])
    once()
    assert (status(waiter), state(waiter)["result"]) == ("completed", {"n": 2})
    assert not Wait.objects.exists()


def test_a_wait_for_a_workflow_that_is_done_goes_on_at_once():
    target = flow(count).dispatch()
    drain()
    assert state(flow().wait_for_workflow(target).dispatch()) == {"n": 1}


def test_a_chain_of_waits_unwinds():
    runs = [flow(count).dispatch()]
    for _ in range(5):
        runs.append(flow().wait_for_workflow(runs[-1]).dispatch())
    once()
    assert [status(run) for run in runs] == ["completed"] * 6


@pytest.mark.parametrize("parked_first", [False, True])
@pytest.mark.parametrize(
    ("end", "said"),
    [
        (queuety.cancel_workflow, "was cancelled"),
        (lambda run: queuety.signal(run, "go"), "failed: ValueError: boom"),
        (lambda run: Workflow.objects.filter(pk=run).delete(), "does not exist"),
    ],
)
def test_a_workflow_that_does_not_complete_fails_its_waiter(end, said, parked_first):
    target = flow().wait_for_signal("go").then(explode, max_attempts=1).dispatch()
    waiter = waiter_for(target)
    if parked_first:
        drain()
    end(target)
    drain()
    assert error(waiter) == f"The awaited workflow {target} {said}"


@pytest.mark.parametrize(
    ("given", "said"),
    [({}, "no key 'other'"), ({"other": [1]}, "must be a workflow's id, not [1]")],
)
def test_a_wrong_id_in_the_state_fails_the_workflow_at_once(given, said):
    assert said in error(flow().wait_for_workflow("other").dispatch(given))


def own_id(state):
    return {"other": queuety.current().workflow_id}


def test_waiting_for_itself_is_an_error():
    run = flow(own_id).wait_for_workflow("other").dispatch()
    drain()
    assert "cannot wait for itself" in error(run)


def test_a_workflow_that_ends_during_its_waiters_pause_is_found_at_the_resume():
    waiter = waiter_for(flow(count).dispatch())
    queuety.pause_workflow(waiter)
    drain()
    assert status(waiter) == "paused"
    queuety.resume_workflow(waiter)
    assert status(waiter) == "completed"


@only_on("mysql")
def test_a_wake_up_above_the_packet_limit_fails_the_waiter_naming_it(settings):
    with connection.cursor() as cursor:
        cursor.execute("SELECT @@max_allowed_packet")
        [limit] = cursor.fetchone()
    settings.QUEUETY = {"MAX_STATE_BYTES": 2 * limit}
    half = "'" * (limit // 4)
    waiter = flow().wait_for_workflow(flow(count).dispatch({"a": half})).dispatch({"b": half})
    drain()
    assert "max_allowed_packet" in error(waiter)
