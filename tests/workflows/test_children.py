import pytest

import queuety
from queuety.engine import definitions, launch, unit_of_work
from queuety.models import Workflow
from tests.support import trail
from tests.support.driving import drain, error, flow, once, state, status
from tests.support.handlers import count, explode_until_mended, nothing, scripted, undo

pytestmark = pytest.mark.django_db


def child_of(parent):
    return Workflow.objects.filter(parent=parent).latest("id").pk


def test_a_child_runs_on_the_public_state_and_its_public_state_is_merged(script, monkeypatch):
    script(lambda state: {"saw": sorted(state), "_childs": 1})
    grandchild = queuety.workflow("grandchild").then(count)
    child = queuety.workflow("child").then(scripted).run_workflow(grandchild)
    run = flow(count).run_workflow(child).then(count).dispatch({"_secret": 1})
    monkeypatch.setattr(definitions, "_definitions", {})
    once()
    assert (status(run), queuety.workflow_status(run).step_name) == ("running", "child")
    drain()
    assert state(run) == {"n": 3, "saw": ["n"]}
    assert "_childs" not in Workflow.objects.get(pk=run).encoded_state


def test_a_child_that_needs_no_job_is_over_in_the_same_transaction():
    assert status(flow().run_workflow(flow().then(count, when="no")).dispatch()) == "completed"


def test_a_childs_failure_fails_the_parent_and_a_retry_goes_on_in_the_same_child():
    run = flow().run_workflow(flow(count, explode_until_mended, max_attempts=1)).dispatch()
    drain()
    assert error(run) == f"The child workflow {child_of(run)} failed: ValueError: boom"
    trail.open_gate("mended")
    queuety.retry_workflow(run)
    drain()
    assert (state(run), Workflow.objects.count()) == ({"n": 2}, 2)


def test_the_childs_own_deadline_holds(clock):
    run = flow().run_workflow(flow().delay(60).must_complete_within(5)).dispatch()
    clock.tick(5)
    assert queuety.check_deadlines() == 1
    assert error(run).endswith("failed: Deadline exceeded")


def test_the_parents_expiry_cancels_a_waiting_child_and_a_retry_starts_another(clock):
    child = flow(count).compensate_with(undo).wait_for_signal("go")
    run = flow().run_workflow(child).must_complete_within(5).dispatch()
    drain()
    first = child_of(run)
    clock.tick(5)
    queuety.check_deadlines()
    assert (error(run), status(first)) == ("Deadline exceeded", "cancelled")
    queuety.retry_workflow(run, 60)
    drain()
    queuety.signal(child_of(run), "go")
    drain()
    assert (status(run), [entry.workflow for entry in trail.read("undo")]) == ("completed", [first])


def test_cancelling_reaches_every_generation_and_a_failed_child():
    run = (
        flow()
        .run_workflow(flow().run_workflow(flow(explode_until_mended, max_attempts=1)))
        .dispatch()
    )
    drain()
    queuety.cancel_workflow(run)
    assert list(Workflow.objects.values_list("status", flat=True)) == ["cancelled"] * 3


def test_a_late_child_never_revives_its_parent(clock, script):
    @script
    def outlast_the_parent(state):
        clock.tick(5)
        queuety.check_deadlines()
        return {"late": True}

    run = flow().run_workflow(flow(scripted)).then(count).must_complete_within(5).dispatch()
    drain()
    assert (error(run), state(run), trail.steps()) == ("Deadline exceeded", {}, ["scripted"])


def test_a_child_is_paused_and_resumed_with_its_parent():
    run = flow().run_workflow(flow(count)).dispatch()
    queuety.pause_workflow(run)
    drain()
    assert (status(child_of(run)), trail.steps()) == ("paused", [])
    queuety.resume_workflow(run)
    drain()
    assert status(run) == "completed"


@pytest.mark.parametrize(("inherit", "shared"), [(True, {"shared": 1}), (False, {})])
def test_start_workflows_starts_one_for_each_item(inherit, shared):
    built = flow().start_workflows(
        "xs", flow(nothing), "ids", payload_key="x", inherit_state=inherit
    )
    run = built.dispatch({"xs": [{"a": 1}, 2, [3]], "shared": 1, "_secret": 1})
    assert status(run) == "completed"
    assert [state(child) for child in state(run)["ids"]] == [
        shared | own for own in ({"a": 1}, {"x": 2}, {"x": [3]})
    ]
    assert not Workflow.objects.filter(parent=run, encoded_state__contains="_secret").exists()


def test_started_workflows_are_independent_and_can_be_awaited():
    built = (
        flow().start_workflows("xs", flow(count), "ids").wait_for_workflows("ids", result_key="all")
    )
    kept, cancelled = built.dispatch_many([{"xs": [{"n": 10}, {"n": 20}]}] * 2)
    queuety.cancel_workflow(cancelled)
    drain()
    assert state(kept)["all"] == [{"n": 11}, {"n": 21}]
    assert Workflow.objects.filter(parent=cancelled, status="completed").count() == 2


def test_no_workflow_is_started_by_a_step_that_fails(settings, monkeypatch):
    monkeypatch.setattr(launch, "LAUNCH_ROWS", 1)
    built = flow().start_workflows("xs", flow(nothing), "ids").max_state_bytes(20)
    assert "max_state_bytes" in error(built.dispatch({"xs": [1, 2]}))
    settings.QUEUETY = {"MAX_STATE_BYTES": 60}
    built = flow().start_workflows("xs", flow(nothing), payload_key="k" * 40)
    assert "60 bytes" in error(built.dispatch({"xs": [1, "x" * 30]}))
    assert Workflow.objects.count() == 2


def happenings():
    return [(entry.what, entry.step) for entry in trail.read()]


def test_a_parent_is_undone_only_after_its_childs_step_has_ended_and_been_undone(script):
    @script
    def be_cancelled(state):
        queuety.cancel_workflow(run)
        drain()
        trail.leave("ended")

    child = flow().then(scripted, "inner").compensate_with(undo)
    run = flow().then(nothing, "outer").compensate_with(undo).run_workflow(child).dispatch()
    drain()
    assert happenings()[1:] == [("ended", "inner"), ("undo", "inner"), ("undo", "outer")]


def test_a_new_child_starts_only_once_the_old_one_has_been_undone(script, clock):
    @script
    def outlast_the_first_parent(state):
        if len(trail.steps()) == 1:
            clock.tick(5)
            queuety.check_deadlines()
            queuety.retry_workflow(run, 60)
            drain()

    run = (
        flow().run_workflow(flow(scripted).compensate_with(undo)).must_complete_within(5).dispatch()
    )
    drain()
    assert ([what for what, _ in happenings()], status(run)) == (
        ["step", "undo", "step"],
        "completed",
    )


def test_a_parent_that_compensates_on_failure_undoes_its_failed_child_first():
    child = (
        flow()
        .then(nothing, "inner")
        .compensate_with(undo)
        .then(explode_until_mended, max_attempts=1)
    )
    flow().then(nothing, "outer").compensate_with(undo).run_workflow(
        child
    ).compensate_on_failure().dispatch()
    drain()
    assert happenings()[1:] == [("undo", "inner"), ("undo", "outer")]


def test_a_child_that_is_locked_for_an_instant_at_its_parents_end_is_still_cancelled(monkeypatch):
    run = flow().run_workflow(flow().delay(600)).dispatch()
    lock_others, busy = unit_of_work.UnitOfWork.lock_others, iter([True])
    monkeypatch.setattr(
        unit_of_work.UnitOfWork,
        "lock_others",
        lambda *args: {} if next(busy, False) else lock_others(*args),
    )
    queuety.cancel_workflow(run)
    drain()
    assert status(child_of(run)) == "cancelled"
