"""What is logged as workflows start, and how many one transaction starts."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

import queuety
from queuety.engine import unit_of_work
from queuety.engine.unit_of_work import apply
from queuety.jobs.lifecycle import Ending, Outcome
from queuety.models import Wait, Workflow
from queuety.workflows import commands
from tests.support import trail
from tests.support.driving import (
    HOUR,
    START,
    claim,
    drain,
    error,
    finish,
    flow,
    state,
    status,
    turn,
)
from tests.support.handlers import count, double, nothing

pytestmark = pytest.mark.django_db

doomed = queuety.workflow("doomed").for_each("missing", double)


@pytest.fixture
def limit(monkeypatch):
    return lambda name, value: monkeypatch.setattr(f"queuety.workflows.workload.{name}", value)


@pytest.mark.parametrize(
    "start",
    [
        doomed.dispatch,
        lambda: doomed.dispatch(idempotency_key="k"),
        lambda: doomed.dispatch_many([{}, {"missing": []}, {}]),
        lambda: queuety.fork_workflow(doomed.dispatch()),
        flow().run_workflow(flow().run_workflow(doomed)).dispatch,
        lambda: flow(count).start_workflows("xs", doomed).dispatch({"xs": [1, 2]}),
    ],
)
def test_a_workflow_that_fails_as_it_starts_is_logged_once(start, caplog):
    start()
    drain()
    failed = sorted(Workflow.objects.filter(status="failed").values_list("id", flat=True))
    errors = [record for record in caplog.records if record.levelname == "ERROR"]
    assert sorted(record.workflow_id for record in errors) == failed != []
    assert all("no key 'missing'" in record.getMessage() for record in errors)


def nested(levels):
    built = flow(count)
    for _ in range(levels):
        built = flow().run_workflow(built)
    return built


@pytest.mark.any_database
def test_children_that_are_nested_too_deeply_are_refused():
    with pytest.raises(queuety.InvalidDefinition, match="more than 50 levels deep"):
        nested(2000).dispatch()


def test_children_that_are_nested_as_deeply_as_allowed_can_be_controlled():
    run = nested(50).dispatch()
    for control in (queuety.pause_workflow, queuety.resume_workflow, queuety.cancel_workflow):
        control(run)
    assert Workflow.objects.filter(status="cancelled").count() == 51


@pytest.mark.timeout(20)
def test_a_child_that_is_named_twice_at_every_level_is_read_once():
    built = flow(count)
    for _ in range(40):
        built = flow().wait_for_input().run_workflow(built).run_workflow(built)
    assert len(queuety.export_workflow(built.dispatch())["definitions"]) == 41


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"xs": [0] * 20_000, "shared": "x" * 2**20}, "can start 256 MiB. Pass inherit_state"),
        ({"xs": [0] * 100_001}, "more than the 100,000 that one step can start"),
    ],
)
def test_a_step_that_would_start_too_much_fails_and_the_step_before_runs_once(given, said):
    run = flow(count).start_workflows("xs", flow(nothing)).dispatch(given)
    drain()
    assert said in error(run)
    queuety.retry_workflow(run)
    assert (status(run), Workflow.objects.count(), trail.steps()) == ("failed", 1, ["count"])


def test_a_step_whose_children_begin_with_too_many_jobs_starts_none(limit):
    limit("MAX_CHILD_JOBS", 5)
    built = flow().start_workflows("xs", flow().for_each("ys", double))
    assert "more than the 5 jobs" in error(built.dispatch({"xs": [1, 2], "ys": [1, 2, 3]}))
    assert Workflow.objects.count() == 1


@pytest.mark.parametrize("name", ["STEPS_AT_ONCE", "CHILDREN_AT_ONCE", "BYTES_AT_ONCE"])
def test_a_transaction_that_has_started_enough_leaves_the_rest_to_later_ones(limit, name):
    limit(name, 1)
    built = flow().start_workflows("xs", nested(1), "ids").wait_for_workflows("ids", "all", "all")
    runs = built.dispatch_many([{"xs": [{"n": 1}, {"n": 2}]}] * 2)
    assert Workflow.objects.count() == 4
    drain()
    assert [state(run)["all"] for run in runs] == [[{"n": 2}, {"n": 3}]] * 2
    assert Workflow.objects.count() == 10


def test_a_postponed_child_is_started_once_after_a_pause_or_an_expiry(limit, sim):
    limit("STEPS_AT_ONCE", 1)
    built = nested(1).must_complete_within(5)
    _, paused, expired = built.dispatch_many([{}] * 3)
    Workflow.objects.filter(pk=expired).update(deadline_at=START)
    queuety.check_deadlines()
    queuety.pause_workflow(paused)
    queuety.resume_workflow(paused)
    queuety.retry_workflow(expired, 60)
    sim.drain()
    assert [Workflow.objects.filter(parent=run).count() for run in (paused, expired)] == [1, 1]
    assert state(paused) == state(expired) == {"n": 1}


def finish_together(built, states):
    """Record the first step of each run in one work cycle. Return the runs and its statements."""
    runs = built.dispatch_many(states)
    outcomes = [Outcome(each.job, Ending.SUCCEEDED) for each in claim()]
    with CaptureQueriesContext(connection) as queries:
        turn(outcomes, 0)
    return runs, len(queries)


@pytest.mark.parametrize(
    "built",
    [flow(nothing).run_workflow(nested(1)), flow(nothing).start_workflows("xs", flow(count))],
)
def test_the_children_of_one_work_cycle_share_their_statements(built):
    statements = []
    for parents in (2, 2, 20):  # The first cycle also reads the definitions.
        runs, made = finish_together(built, [{"xs": [1]}] * parents)
        statements.append(made)
        assert Workflow.objects.filter(parent__in=runs).count() == parents
        Workflow.objects.all().delete()
    assert statements[1] == statements[2]


def test_the_cycle_that_starts_independent_children_claims_the_parents_next_step():
    run = flow(nothing).start_workflows("xs", flow(count)).then(count).dispatch({"xs": [1]})
    [claimed] = turn([Outcome(claim()[0].job, Ending.SUCCEEDED)], 1)
    assert (claimed.job.workflow_id, claimed.job.visit) == (run, 2)


def test_children_that_start_together_each_follow_their_own_parent():
    built = flow(nothing).run_workflow(flow(count))
    for n, name in enumerate(("a", "b")):
        with queuety.tenant(name):
            built.dispatch({"n": 10 * n}, deadline=(n + 1) * HOUR)
    turn([Outcome(each.job, Ending.SUCCEEDED) for each in claim()], 0)
    parents = Workflow.objects.filter(parent=None).order_by("id")
    for parent in parents:
        child = parent.children.get()
        assert (child.tenant, child.parents_deadline_at) == (parent.tenant, parent.deadline_at)
    drain()
    assert [state(parent.pk) for parent in parents] == [{"n": 1}, {"n": 11}]


def test_a_new_child_is_awaited_at_once_so_its_wait_is_due_only_when_it_ends():
    run = nested(1).dispatch()
    assert [(wait.due, wait.target.awaited) for wait in Wait.objects.all()] == [(None, True)]
    finish(claim()[0])
    assert (Wait.objects.get().due, status(run)) == (True, "running")
    drain()
    assert (Wait.objects.count(), status(run)) == (0, "completed")


def test_a_child_that_is_refused_fails_its_own_parent_and_no_other(limit):
    limit("MAX_CHILD_JOBS", 5)
    built = flow(nothing).run_workflow(flow().for_each("ys", double))
    runs, _ = finish_together(built, [{"ys": [1]}, {}, {"ys": []}, {"ys": [1] * 6}, {"ys": [1]}])
    drain()
    assert [*map(status, runs)] == ["completed", "failed", "completed", "failed", "completed"]
    assert "no key 'ys'" in error(runs[1])
    assert "more than the 5 jobs" in error(runs[3])
    assert [Workflow.objects.filter(parent=run).count() for run in runs] == [1, 1, 1, 0, 1]


def test_children_with_too_many_jobs_to_start_together_start_in_turn(limit):
    limit("MAX_CHILD_JOBS", 5)
    limit("CHILDREN_AT_ONCE", 4)
    built = flow(nothing).run_workflow(flow().for_each("ys", double))
    runs, _ = finish_together(built, [{"ys": [1] * 4}] * 3)
    assert Workflow.objects.exclude(parent=None).count() == 1
    drain()
    assert [*map(status, runs)] == ["completed"] * 3
    assert Workflow.objects.exclude(parent=None).count() == 3


@pytest.mark.parametrize(("command", "children"), [(commands.pause, 1), (commands.cancel, 0)])
def test_a_parent_that_is_stopped_in_the_same_transaction_starts_no_child(command, children):
    run = flow().wait_for_signal("go").run_workflow(flow(count)).dispatch()
    apply(run, lambda ctx: (commands.deliver(ctx, "go", "{}"), command(ctx)))
    assert Workflow.objects.count() == 1
    if status(run) == "paused":
        queuety.resume_workflow(run)
    drain()
    assert Workflow.objects.filter(parent=run, status="completed").count() == children


@pytest.mark.any_database
def test_a_process_remembers_a_bounded_number_of_damaged_rows(monkeypatch, caplog):
    monkeypatch.setattr(unit_of_work, "_reported", reported := set())
    monkeypatch.setattr(unit_of_work, "MAX_REPORTED", 3)
    for row_id in (1, 2, 3, 1, 4, 5, 5):
        unit_of_work.log_and_skip(row_id, ValueError())
    assert ([record.args[0] for record in caplog.records], len(reported)) == ([1, 2, 3, 4, 5], 3)
