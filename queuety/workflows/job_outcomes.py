"""The rules for what the outcome of a job means for its workflow."""

from contextlib import suppress

from queuety.db.records import HELPER_ITEM, JobRecord, WorkflowRecord
from queuety.jobs import lifecycle
from queuety.jobs.lifecycle import Ending, Outcome
from queuety.statuses import ENDED, Cancellation, Event, JobStatus, Role, WorkflowStatus
from queuety.workflows import (
    compensation,
    deadlines,
    functions,
    looking_ahead,
    transitions,
    undo_states,
)
from queuety.workflows.context import WorkflowContext
from queuety.workflows.wakers import WAKER


def wants(run: WorkflowRecord, job: JobRecord) -> bool:
    """Return whether this job's result still counts."""
    return (run.status not in ENDED and run.visit == job.visit) or job.role is not Role.STEP


def on_job_finished(ctx: WorkflowContext, job: JobRecord, outcome: Outcome) -> None:
    """Apply a job's outcome to its workflow. The caller has checked that the claim is current."""
    must_act = _apply_outcome(ctx, job, outcome)
    if job.role is Role.LOOK_AHEAD:
        if must_act and job.status is not JobStatus.PENDING:
            looking_ahead.on_job_finished(ctx, job, outcome.output)
    elif job.role is not Role.STEP:
        if must_act and job.status is not JobStatus.PENDING:
            is_done = job.status is JobStatus.COMPLETED
            if not (is_done and functions.goes_on_unwinding(ctx, job, outcome.output)):
                compensation.job_ended(ctx, job)
    elif job.is_function:
        functions.on_function_job_finished(ctx, job, outcome.output)
    elif job.handler == WAKER:
        _wake(ctx)
    elif not wants(ctx.run, job):
        if must_act:
            _on_late_outcome(ctx, job, outcome)
        if ctx.run.status in ENDED:
            compensation.advance(ctx)
    elif job.status is not JobStatus.PENDING:
        if must_act:
            _tell_step(ctx, job, outcome)
    elif not ctx.step.needs(ctx, job):
        lifecycle.bury(job, Cancellation.NOT_NEEDED, ctx.now)
        ctx.step.job_dropped(ctx)
    elif ctx.run.status is WorkflowStatus.PAUSED:
        lifecycle.hold(job)


def _wake(ctx: WorkflowContext) -> None:
    """Do what a timer, a wait or an expiry could not do while the workflow was unreadable."""
    ctx.check_readable()
    if ctx.memo.owes_an_alert:
        deadlines.alert(ctx)
    if ctx.run.status not in ENDED:
        transitions.wake(ctx)
    elif ctx.memo.child_is_unsettled:
        transitions.finish_abandoned_child(ctx)
    else:
        compensation.advance(ctx)


def _apply_outcome(ctx: WorkflowContext, job: JobRecord, outcome: Outcome) -> bool:
    """Apply an outcome to its job, and return whether the workflow must act on it."""
    must_be_logged = outcome.error and outcome.must_be_logged(job)
    must_act = lifecycle.apply_outcome(job, outcome, ctx.now)
    if must_be_logged:
        ctx.added.append(outcome.as_event(_event_for(job, outcome), ctx.now))
    return must_act


def _event_for(job: JobRecord, outcome: Outcome) -> Event:
    if job.role is not Role.STEP and job.status is JobStatus.BURIED:
        return Event.COMPENSATION_FAILED if job.role is Role.COMPENSATION else Event.HOOK_FAILED
    return outcome.event


def _tell_step(ctx: WorkflowContext, job: JobRecord, outcome: Outcome) -> None:
    if ctx.definition.problem or ctx.run.status is not WorkflowStatus.RUNNING:
        ctx.check_readable()
    succeeded, result, output = job.status is JobStatus.COMPLETED, outcome.output, None
    ctx.moment = outcome.finished_at or ctx.now
    try:
        if succeeded:
            output = ctx.step.job_succeeded(ctx, job, result)
        else:
            if outcome.is_logged:
                ctx.step.note_logged_failure(ctx)
            output = ctx.step.job_buried(ctx, job)
        if output is not None:
            transitions.leave_step(ctx, output)
        elif ctx.run.step_started_at:  # Otherwise its condition has held, and it is to begin.
            return
    except transitions.Refusal as refusal:
        # The result of this job, or of this reducer, is at fault, so a retry must run it again.
        if output is result or (succeeded and job.item == HELPER_ITEM):
            lifecycle.bury(job, transitions.explain(refusal), ctx.now)
        transitions.fail_for(ctx, refusal, output)
    else:
        if outcome.request and ctx.is_running:
            functions.go_on_after(ctx, outcome.request)
        else:
            transitions.proceed(ctx)


def _on_late_outcome(ctx: WorkflowContext, job: JobRecord, outcome: Outcome) -> None:
    if job.status is JobStatus.PENDING:
        lifecycle.bury(job, outcome.error or Cancellation.NOT_NEEDED, ctx.now)
    elif outcome.ending is Ending.SUCCEEDED and job.visit != ctx.run.visit:
        job.result = outcome.output
        if job.item is None and ctx.definition.has_compensations:
            undo_states.record_rewound_success(ctx, job.visit, outcome.output)
    elif outcome.ending is Ending.SUCCEEDED:
        with suppress(*transitions.Refusal):
            if (output := ctx.step.job_succeeded(ctx, job, outcome.output)) is not None:
                transitions.record_late(ctx, output)
