"""The rules that move a workflow. Every way of running one comes through here. No I/O."""

from queuety import codec
from queuety.db.records import JobRecord, Run
from queuety.exceptions import InvalidState, InvalidTransition
from queuety.jobs import outcomes
from queuety.jobs.outcomes import FAILURES, MESSAGE_LENGTH, Ending, Outcome, describe
from queuety.statuses import (
    ACTIVE,
    ENDED,
    FINAL,
    Event,
    JobStatus,
    Role,
    StepStatus,
    WorkflowStatus,
)
from queuety.text import printable
from queuety.workflows.change import Change
from queuety.workflows.steps import StepFailed

RUNNING = WorkflowStatus.RUNNING


def start(change: Change) -> None:
    change.log(Event.WORKFLOW_STARTED)
    proceed(change)


def proceed(change: Change) -> None:
    """Go through steps until one has to wait, or the workflow ends."""
    run = change.run
    while run.status is RUNNING:
        try:
            if run.step_started_at is None:
                run.step_started_at = change.now
                output = change.step.begin(change)
            else:
                output = change.step.resume(change)
            if output is None:
                return
            _leave_step(change, output)
        except StepFailed as failure:
            fail(change, printable(str(failure), MESSAGE_LENGTH))
        except InvalidState as refusal:
            fail(change, describe(refusal))


def wake(change: Change) -> None:
    """Let the current step look again, unless the workflow is paused or has ended."""
    if change.run.status in ACTIVE:
        change.run.status = RUNNING
        change.run.wake_at = None
        proceed(change)


def _leave_step(change: Change, output: str) -> None:
    run = change.run
    state = codec.merge(run.encoded_state, output)
    change.facts.check_storable(state)
    run.encoded_state, run.state_size = state, len(state)
    change.record_visit(StepStatus.COMPLETED, output)
    run.visit += 1
    run.step_index += 1
    run.step_started_at = None
    if run.step_index == len(change.definition.steps):
        _end(change, WorkflowStatus.COMPLETED)
        change.log(Event.WORKFLOW_COMPLETED)


def _end(change: Change, status: WorkflowStatus) -> None:
    run = change.run
    run.status = status
    run.finished_at = change.now
    run.wake_at = None
    if status in FINAL:
        run.overdue_at = None


def _abandon_step(change: Change, status: StepStatus, reason: str) -> None:
    """Jobs in flight are left to finish."""
    if change.run.step_started_at:
        change.record_visit(status, codec.EMPTY)
        for job in change.facts.unfinished_jobs(change.run):
            if job.status is JobStatus.PENDING:
                outcomes.bury(job, reason, change.now)


def fail(change: Change, error: str) -> None:
    _abandon_step(change, StepStatus.FAILED, error)
    _end(change, WorkflowStatus.FAILED)
    change.run.error_message = error
    change.log(Event.WORKFLOW_FAILED, error)


# Outcomes of jobs


def wants(run: Run, job: JobRecord) -> bool:
    """Whether this step's result would be merged."""
    return run.status not in ENDED and run.visit == job.visit


def settle(change: Change, job: JobRecord, outcome: Outcome) -> None:
    """Apply the outcome of a claim. The caller has checked that it is the owner's."""
    if not _conclude(change, job, outcome) or job.role is not Role.STEP:
        return
    if not wants(change.run, job):
        _settle_late(change, job, outcome)
    elif job.status is JobStatus.COMPLETED:
        _accept(change, job, outcome.output)
    elif job.status is JobStatus.BURIED:
        fail(change, job.error_message or "")
    elif change.run.status is WorkflowStatus.PAUSED:
        outcomes.hold(job)


def _conclude(change: Change, job: JobRecord, outcome: Outcome) -> bool:
    """Returns whether there is news for the workflow."""
    if job.status is JobStatus.PROCESSING:
        outcomes.conclude(job, outcome, change.now)
        if outcome.error:
            change.log(_event_for(job, outcome), outcome.error, job, outcome.traceback)
        return True
    # Its attempt timed out earlier, and now the process that ran it is gone.
    job.worker_id = None
    if pending := job.status is JobStatus.PENDING:
        outcomes.enqueue(job, change.now)
    return pending


def _event_for(job: JobRecord, outcome: Outcome) -> Event:
    if job.role is not Role.STEP and job.status is JobStatus.BURIED:
        return Event.HOOK_FAILED
    return Event.ATTEMPT_FAILED if outcome.ending in FAILURES else Event.ATTEMPT_INTERRUPTED


def _accept(change: Change, job: JobRecord, output: str) -> None:
    try:
        _leave_step(change, output)
    except InvalidState as refusal:
        outcomes.bury(job, describe(refusal), change.now)
        fail(change, describe(refusal))
    else:
        proceed(change)


def _settle_late(change: Change, job: JobRecord, outcome: Outcome) -> None:
    if outcome.ending is Ending.SUCCEEDED and job.visit == change.run.visit:
        change.reopen_visit()
        change.record_visit(StepStatus.LATE, outcome.output)
    elif job.status is JobStatus.PENDING:
        outcomes.bury(job, outcome.error or "Its workflow had ended", change.now)


# Control


def refuse_if(change: Change, statuses: frozenset[WorkflowStatus], verb: str) -> None:
    if (run := change.run).status in statuses:
        raise InvalidTransition(f"Cannot {verb} workflow {run.id}: its status is {run.status}.")


def pause(change: Change) -> None:
    refuse_if(change, ENDED, "pause")
    run = change.run
    if run.status is not WorkflowStatus.PAUSED:
        run.status = WorkflowStatus.PAUSED
        run.wake_at = None
        for job in change.facts.unfinished_jobs(run):
            outcomes.hold(job)
        change.log(Event.WORKFLOW_PAUSED)


def resume(change: Change) -> None:
    refuse_if(change, ENDED, "resume")
    if change.run.status is WorkflowStatus.PAUSED:
        change.run.status = RUNNING
        change.log(Event.WORKFLOW_RESUMED)
        proceed(change)


def cancel(change: Change) -> None:
    refuse_if(change, FINAL, "cancel")
    if change.run.status is not WorkflowStatus.FAILED:
        _abandon_step(change, StepStatus.CANCELLED, "Its workflow was cancelled")
    _end(change, WorkflowStatus.CANCELLED)
    change.log(Event.WORKFLOW_CANCELLED)


def check_retryable(change: Change) -> None:
    refuse_if(change, frozenset(WorkflowStatus) - {WorkflowStatus.FAILED}, "retry")


def retry(change: Change) -> None:
    """A step that is still running, or that succeeded late, is adopted and not run again."""
    check_retryable(change)
    run = change.run
    run.status = RUNNING
    run.finished_at = run.error_message = None
    run.deadline_exceeded = False
    change.log(Event.WORKFLOW_RETRIED)
    visit = change.reopen_visit()
    if visit and visit.status is StepStatus.LATE:
        try:
            _leave_step(change, visit.encoded_output)
        except InvalidState as refusal:
            fail(change, describe(refusal))
    else:
        for job in change.facts.unfinished_jobs(run):
            outcomes.refresh_attempts(job, change.now)
    proceed(change)


def deliver(change: Change, name: str, data: str) -> None:
    refuse_if(change, FINAL, "signal")
    change.log(Event.SIGNAL_RECEIVED, name)
    change.keep_signal(name, data)
    run = change.run
    if run.status is WorkflowStatus.WAITING_FOR_SIGNAL:
        # Not through `proceed`: data that the state cannot hold is the sender's error to see.
        run.status = RUNNING
        if (output := change.step.resume(change)) is not None:
            _leave_step(change, output)
            proceed(change)
