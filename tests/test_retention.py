from datetime import timedelta

import pytest
from django.core.checks import run_checks

import queuety
from queuety.db import database, deleting, pruning
from queuety.engine.retention import Pruning
from queuety.models import Job, Workflow
from tests.support import handlers
from tests.support.driving import all_rows, claim, flow, once, prune, state
from tests.support.jobs import echo, explode

DAY = timedelta(days=1)
quick = flow(handlers.count)
failing = flow(handlers.explode, max_attempts=1)


def workflows():
    return set(Workflow.objects.values_list("id", flat=True))


def test_nothing_is_deleted_by_default(sim):
    quick.dispatch(), echo.dispatch()
    sim.advance(days=3650)
    before = all_rows()
    once()
    assert all_rows() == before


def test_only_the_statuses_that_have_an_age_go_and_only_at_that_age(sim, settings):
    settings.QUEUETY = {"RETENTION": {"completed": DAY}}
    runs, jobs = [quick.dispatch(), failing.dispatch()], [echo.dispatch(), explode.dispatch()]
    sim.advance(hours=23)
    once()
    assert workflows() == set(runs)
    sim.advance(hours=1)
    once()
    assert workflows() == {runs[1]}
    assert [job.pk for job in Job.objects.filter(workflow=None)] == [jobs[1]]


def test_every_row_of_a_pruned_workflow_or_job_goes(sim):
    failing.dispatch(idempotency_key="k")
    queuety.workflow("f").for_each("items", handlers.double, max_parallel=1).dispatch(
        {"items": ["bad", 1, 2]}
    )
    queuety.signal(cancelled := quick.dispatch(), "unread")
    queuety.cancel_workflow(cancelled)
    explode.using(unique_key="k").dispatch()
    sim.advance(days=2)
    expected = {"failed workflows": 2, "cancelled workflows": 1, "buried jobs": 1}
    before = all_rows()
    assert (prune(dry_run=True), all_rows()) == (expected, before)
    assert prune() == expected
    assert {name for name, rows in all_rows().items() if rows} <= {"Definition", "Tally"}


def test_a_workflow_that_still_waits_is_whole_and_gets_what_it_waits_for(sim):
    early, ahead, parked = quick.dispatch(), quick.dispatch(), quick.wait_for_input().dispatch()
    built = quick.wait_for_workflows([early, parked], result_key="both")
    waiter = built.wait_for_workflow("_later", "later").dispatch({"_later": ahead})
    sim.advance(days=7)
    before = all_rows()
    assert (prune(), all_rows()) == ({}, before)
    queuety.submit_input(parked)
    sim.drain()
    assert (state(waiter)["both"][0], state(waiter)["later"]) == ({"n": 1}, {"n": 1})
    assert prune() == {"completed workflows": 2}


def test_children_stay_while_their_parent_may_go_on(sim):
    parent = queuety.workflow("parent").run_workflow(quick).run_workflow(failing).dispatch()
    sim.advance(days=2)
    assert prune({"completed": DAY}) == {}
    assert prune({"failed": DAY}, dry_run=True) == {"failed workflows": 2, "child workflows": 1}
    queuety.cancel_workflow(parent)
    sim.advance(days=2)
    prune()
    assert workflows() == set()


def test_a_workflow_stays_while_its_step_runs_or_its_compensation_is_owed(sim):
    undoing = quick.compensate_with(handlers.undo, queue="undo").wait_for_input().dispatch()
    sim.drain()
    in_flight, job = quick.dispatch(), echo.dispatch()
    claim()
    queuety.pause_queue("undo")
    queuety.cancel_workflow(undoing), queuety.cancel_workflow(in_flight), queuety.cancel_job(job)
    sim.advance(days=2)
    assert prune() == {}


def test_a_long_history_goes_in_several_transactions_and_cannot_be_revived(sim, monkeypatch):
    monkeypatch.setattr(deleting, "ROWS_AT_ONCE", 2)
    run = flow(*[handlers.count] * 5).then(handlers.explode, max_attempts=1).dispatch()
    sim.advance(days=2)
    assert Pruning(database(), {"failed": DAY}).next_batch()
    with pytest.raises(queuety.WorkflowNotFound):
        queuety.retry_workflow(run)
    assert (prune(), Job.objects.count()) == ({"failed workflows": 1}, 0)


def test_rows_that_are_kept_do_not_hide_those_behind_them(sim, monkeypatch):
    monkeypatch.setattr(pruning, "WORKFLOWS_AT_ONCE", 2)
    runs = quick.dispatch_many([{}] * 7)
    waiter = quick.wait_for_input().wait_for_workflows(runs[:4]).dispatch()
    sim.advance(days=2)
    prune()
    assert workflows() == {*runs[:4], waiter}


@pytest.mark.parametrize("given", [{"running": DAY}, {"completed": 7}, {"buried": -DAY}, DAY])
def test_a_bad_retention_is_a_check_error(settings, given, db):
    settings.QUEUETY = {"RETENTION": given}
    assert ["RETENTION" in each.msg for each in run_checks() if each.id == "queuety.E001"] == [True]


def test_what_a_future_child_will_wait_for_stays(sim):
    child = queuety.workflow("child").wait_for_workflow("needed")
    built = queuety.workflow("parent").delay(days=10).run_workflow(child)
    parent = built.dispatch({"needed": quick.dispatch()})
    sim.advance(days=8)
    assert prune() == {}
    sim.advance(days=2)
    assert state(parent)["n"] == 1


def test_a_workflow_with_a_buried_compensation_stays(sim):
    run = quick.compensate_with(handlers.explode).wait_for_input().dispatch()
    sim.drain()
    queuety.cancel_workflow(run)
    sim.advance(days=2)
    assert prune() == {}
