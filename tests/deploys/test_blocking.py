"""A mismatch between what is stored and the deployed code blocks a job, and never fails it."""

import json
from contextlib import suppress
from datetime import timedelta

import pytest
from django.core.checks import run_checks
from django.db import DatabaseError, connection

import queuety
from queuety.db import database, workflows
from queuety.engine import definitions, unblocking
from queuety.engine.complete import record_outcomes
from queuety.jobs.lifecycle import Ending, Outcome
from queuety.models import Definition, Job, Join, LogEvent, Workflow
from queuety.statuses import Lane
from queuety.workflows import job_outcomes
from tests.deploys.checking import warnings
from tests.support import handlers, jobs, trail
from tests.support.driving import (
    HOUR,
    PAST,
    blocked_jobs,
    drain,
    events,
    flow,
    job_state,
    only_on,
    prune,
    state,
    status,
    wait_until,
)
from tests.support.handlers import alert, count, nothing

pytestmark = pytest.mark.django_db


def undo(state):
    trail.leave("undo")


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]


def rewrite_definition(run, change):
    """Store a copy of the run's definition as a later version of queuety might have written it."""
    row = Definition.objects.get(digest=Workflow.objects.get(pk=run).definition_digest)
    change(content := json.loads(row.content))
    later = Definition.objects.create(digest="f" * 32, content=json.dumps(content))
    Workflow.objects.filter(pk=run).update(definition_digest=later.digest)
    return lambda: Definition.objects.filter(pk=later.pk).update(content=row.content)


def with_an_unknown_kind(run):
    return rewrite_definition(run, lambda content: content["steps"][-1].update(kind="teleport"))


def with_an_unknown_field(run):
    return rewrite_definition(run, lambda content: content.update(max_teleports=3))


def with_columns(**damage):
    def apply(run):
        row = Workflow.objects.filter(pk=run)
        before = row.values(*damage).get()
        row.update(**damage)
        return lambda: row.update(**before)

    return apply


without_its_definition = with_columns(definition_digest="gone")
UNREADABLE = [with_an_unknown_kind, with_an_unknown_field, without_its_definition]


def test_a_renamed_step_is_blocked_without_compensation_until_the_rollback(monkeypatch, caplog):
    built = flow(nothing).compensate_with(undo).wait_for_input().then(count, max_attempts=1)
    run = built.compensate_on_failure().dispatch()
    drain()
    with monkeypatch.context() as deploy:
        deploy.delattr(handlers, "count")
        queuety.submit_input(run)
        for _ in range(3):
            drain()
        [job] = blocked_jobs()
        assert (job.status, job.attempts, status(run)) == ("pending", 0, "running")
        assert "Cannot import the handler tests.support.handlers.count" in job.error_message
        assert (len(errors(caplog)), events(run).count("job_blocked")) == (1, 1)
        assert "(flow): blocked at count: Cannot import" in errors(caplog)[0]
        assert warnings()[0].startswith("1 job is blocked")
    drain()
    assert (status(run), trail.read("undo"), warnings()) == ("completed", [], [])


def test_no_probe_is_lost_if_the_database_fails_while_a_worker_looks(monkeypatch):
    runs = [flow(handler).dispatch() for handler in (count, nothing)]
    with monkeypatch.context() as deploy:
        deploy.delattr(handlers, "count")
        deploy.delattr(handlers, "nothing")
        drain()
    claim_probe, failures = unblocking.claim_probe, iter([False, True])

    def fail_the_second_time(*args):
        if next(failures, False):
            raise DatabaseError
        return claim_probe(*args)

    monkeypatch.setattr(unblocking, "claim_probe", fail_the_second_time)
    unblocker, probes = unblocking.Unblocker(database(), 1, Lane.SHARED, None), []
    unblocker.note_poll(any_blocked=True)
    for _ in range(3):
        with suppress(DatabaseError):
            probes += unblocker.look(room=4)
    assert sorted(probe.job.workflow_id for probe in probes) == runs


def test_a_probe_that_found_its_job_locked_or_was_given_back_is_soon_made_again(monkeypatch):
    runs = flow("old.place.count").dispatch_many([{}, {}])
    drain()
    unblocker = unblocking.Unblocker(database(), 1, Lane.SHARED, None)
    unblocker.note_poll(any_blocked=True)
    with monkeypatch.context() as locked:
        locked.setattr(unblocking, "UNCLAIMED_INTERVAL", 0)
        locked.setattr(unblocking, "claim_probe", lambda *args: None)
        assert unblocker.look(room=1) == []
    for run in runs:
        [probe] = unblocker.look(room=1)
        assert probe.job.workflow_id == run
        unblocker.note(given_back := [Outcome(probe.job, Ending.UNSTARTED)])
        record_outcomes(database(), given_back)


@pytest.mark.parametrize(
    "renamed",
    [
        {"old.place.count": "tests.support.handlers.count"},
        {"old.place": "tests.support.handlers"},
        {"old.place": "elsewhere.handlers", "elsewhere": "tests.support"},
    ],
)
def test_renamed_takes_a_function_a_module_or_a_package(settings, renamed):
    run = flow("old.place.count").dispatch()
    drain()
    settings.QUEUETY = {"RENAMED": renamed}
    drain()
    assert (state(run), run_checks()) == ({"n": 1}, [])


def test_a_renaming_to_nothing_is_a_check_error(settings):
    settings.QUEUETY = {"RENAMED": {"old.place": "tests.support.handlres"}}
    [problem] = run_checks()
    assert "tests.support.handlres" in problem.msg


def test_a_job_whose_function_takes_other_arguments_is_blocked(monkeypatch):
    job = jobs.echo.dispatch(value=3)
    with monkeypatch.context() as deploy:
        deploy.setattr(jobs.echo, "function", lambda renamed: None)
        drain()
        drain()
        assert "The handler has changed" in blocked_jobs().get().error_message
    drain()
    assert (queuety.job_status(job).result, Job.objects.get().attempts) == (3, 1)


def test_a_type_error_of_the_handlers_own_is_a_failure(script):
    script(lambda state: len(3))
    run = flow(handlers.scripted, max_attempts=1).dispatch()
    drain()
    assert status(run) == "failed"


@pytest.mark.parametrize(
    "later", [{"options": '{"from_the_future":1}'}, {"role": "teleport"}, {"arguments": "{"}]
)
def test_a_job_that_only_a_later_version_can_read_is_left_for_it(later):
    newer, sound = jobs.echo.dispatch(1), jobs.echo.dispatch(2)
    row = Job.objects.filter(pk=newer)
    before = row.values(*later).get()
    row.update(**later)
    drain()
    assert (blocked_jobs().get().attempts, job_state(sound)) == (0, "completed")
    row.update(**before)
    drain()
    assert queuety.job_status(newer).result == 1


def test_a_blocked_job_can_be_cancelled_and_a_blocked_workflow_expires():
    job = jobs.echo.dispatch()
    Job.objects.update(handler="gone.job")
    cancelled, late = flow("gone.step").on_deadline(alert).dispatch_many([{}] * 2)
    drain()
    assert blocked_jobs().count() == 3
    queuety.cancel_job(job)
    queuety.cancel_workflow(cancelled)
    Workflow.objects.filter(pk=late).update(deadline_at=PAST)
    assert (queuety.check_deadlines(), trail.alerts(), warnings()) == (1, [late], [])


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize(
    "damage", [*UNREADABLE, with_columns(status="teleporting"), with_columns(step_index=9)]
)
def test_an_unreadable_workflow_alone_is_blocked_and_its_step_counts_once(damage, atomic, caplog):
    victim, sound = flow(count, count, atomic=atomic).dispatch_many([{}] * 2)
    repair = damage(victim)
    drain()
    drain()
    assert (blocked_jobs().get().workflow_id, status(sound)) == (victim, "completed")
    assert (len(errors(caplog)), len(warnings())) == (1, 1)
    repair()
    drain()
    assert (state(victim), warnings()) == ({"n": 2}, [])
    assert atomic or len(trail.steps(victim)) == 2
    assert set(Job.objects.values_list("attempts", flat=True)) == {1}


@pytest.mark.parametrize("damage", UNREADABLE)
@pytest.mark.parametrize("waits_for", ["a timer", "a workflow"])
def test_an_unreadable_workflow_that_is_woken_is_blocked(clock, caplog, damage, waits_for):
    target = flow().delay(hours=1).dispatch()
    built = flow().delay(hours=1) if waits_for == "a timer" else flow().wait_for_workflow(target)
    victim, sound = built.then(count).dispatch_many([{}] * 2)
    drain()
    repair = damage(victim)
    clock.tick(HOUR)
    drain()
    drain()
    assert (blocked_jobs().get().workflow_id, status(sound)) == (victim, "completed")
    assert len(errors(caplog)) == 1
    repair()
    drain()
    drain()
    assert (state(victim), warnings()) == ({"n": 1}, [])


@pytest.mark.parametrize(
    "damage", [*UNREADABLE[:2], with_columns(memo="{"), with_columns(step_index=9)]
)
def test_an_unreadable_workflow_expires_and_its_handler_is_told(damage):
    run = flow(count, count).on_deadline(alert).on_failure(nothing).dispatch(deadline=PAST)
    damage(run)
    assert (queuety.check_deadlines(), trail.alerts()) == (1, [run])


def test_the_handler_of_a_workflow_without_a_definition_is_told_once_that_is_back():
    built = flow(count).on_deadline(alert).on_failure(handlers.failure_hook)
    run = built.dispatch(deadline=PAST)
    Definition.objects.all().delete()
    definitions._definitions.clear()
    assert (queuety.check_deadlines(), status(run), len(warnings())) == (1, "failed", 1)
    built.dispatch()
    drain()
    drain()
    assert (trail.alerts(), len(trail.read("on_failure")), warnings()) == ([run], 1, [])


@pytest.mark.parametrize("damage", [*UNREADABLE, with_columns(memo="[]")])
def test_an_unreadable_workflow_can_be_cancelled(damage):
    run = flow(count).wait_for_approval().dispatch()
    damage(run)
    drain()
    queuety.cancel_workflow(run)
    assert (status(run), warnings()) == ("cancelled", [])


def test_a_signal_that_this_version_cannot_deliver_is_refused_and_not_lost():
    run = flow().wait_for_input().dispatch()
    with_an_unknown_kind(run)
    with pytest.raises(queuety.QueuetyError, match="no kind of step called 'teleport'"):
        queuety.submit_input(run)


@pytest.mark.parametrize("damage", UNREADABLE)
@pytest.mark.parametrize("copy", [queuety.fork_workflow, queuety.export_workflow])
def test_an_unreadable_workflow_is_not_copied(damage, copy):
    damage(run := flow().wait_for_input().dispatch())
    with pytest.raises(queuety.QueuetyError, match="definition"):
        copy(run)


def test_what_a_later_version_has_noted_survives_a_write():
    run = flow(count).repeat_until("count", "never", 3).dispatch()
    Workflow.objects.update(memo='{"teleports":[1],"unknown":2}')
    queuety.extend_deadline(run, hours=1)
    drain()
    assert state(run) == {"n": 3}
    assert json.loads(Workflow.objects.get().memo) == {"teleports": [1], "unknown": 2}


def test_an_unreadable_workflow_does_not_stop_retention(clock):
    done = flow(count).dispatch()
    unreadable = flow().wait_for_input().wait_for_workflows("ids").then(count).dispatch()
    drain()
    with_an_unknown_kind(unreadable)
    clock.tick(timedelta(days=2))
    prune()
    assert not Workflow.objects.filter(pk=done).exists()


def test_items_whose_join_is_gone_are_blocked_and_not_deleted():
    flow().for_each("xs", handlers.double).dispatch({"xs": [1, 2]})
    Join.objects.all().delete()
    drain()
    assert blocked_jobs().count() == 2


def test_a_job_is_not_deleted_because_one_read_missed_its_workflow(monkeypatch):
    run = flow(count).dispatch()
    with monkeypatch.context() as rewrite:
        rewrite.setattr(workflows, "step_inputs", lambda *args, **options: {})
        drain()
    drain()
    assert status(run) == "completed"


@only_on("postgresql")
def test_a_rewrite_of_the_workflow_table_loses_no_step(workers):
    flow(*[nothing] * 5).dispatch_many([{}] * 1500)
    workers.start_and_wait()
    for kind in ["bigint", "integer"] * 8:
        try:
            with connection.cursor() as cursor:
                cursor.execute(f"ALTER TABLE queuety_workflow ALTER visit TYPE {kind}")
        except DatabaseError:  # It has lost a deadlock.
            continue
    with connection.cursor() as cursor:
        cursor.execute("ALTER TABLE queuety_workflow ALTER visit TYPE integer")
    wait_until(lambda: not Workflow.objects.exclude(status="completed").exists())
    assert not LogEvent.objects.filter(event="job_blocked").exists()


def test_a_table_that_is_away_for_a_moment_fails_no_step(workers):
    run = flow(handlers.gated, max_attempts=1).dispatch()
    worker = workers.start()
    wait_until(trail.steps)
    with connection.cursor() as cursor:
        cursor.execute("ALTER TABLE queuety_step RENAME TO queuety_away")
        try:
            trail.open_gate()
            wait_until(lambda: "queuety_step" in worker.output)
        finally:
            cursor.execute("ALTER TABLE queuety_away RENAME TO queuety_step")
    wait_until(lambda: status(run) != "running")
    assert (status(run), len(trail.steps())) == ("completed", 1)


@pytest.mark.parametrize("fault", [MemoryError, ZeroDivisionError])
@pytest.mark.django_db(transaction=True)
def test_a_fault_in_recording_does_not_fail_a_step_that_succeeded(monkeypatch, fault):
    run, settle, faults = (
        flow(count, max_attempts=1).dispatch(),
        job_outcomes.on_job_finished,
        [fault],
    )

    def settle_after_a_fault(*arguments):
        if faults:
            raise faults.pop()
        settle(*arguments)

    monkeypatch.setattr(job_outcomes, "on_job_finished", settle_after_a_fault)
    drain()
    drain()
    assert (status(run), len(trail.steps())) == ("completed", 1)


def test_each_worker_is_judged_by_its_own_timeout(workers):
    run = flow(handlers.gated).dispatch()
    workers.start(WORKER_TIMEOUT=600)
    wait_until(trail.steps)
    hasty = workers.start_and_wait(WORKER_TIMEOUT=1)
    frozen = flow(count).delay(seconds=3).dispatch()
    wait_until(lambda: status(frozen) == "completed")
    trail.open_gate()
    wait_until(lambda: status(run) == "completed")
    assert (len(trail.steps(run)), "ERROR" in hasty.output) == (1, False)
