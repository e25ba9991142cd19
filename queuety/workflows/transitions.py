"""The rules that move a workflow. Every way of running one comes through here. No I/O."""

from contextlib import suppress

from queuety import codec
from queuety.db.records import JobRecord, Run
from queuety.exceptions import InvalidState, InvalidTransition
from queuety.jobs import outcomes
from queuety.jobs.outcomes import MESSAGE_LENGTH, Ending, Outcome, describe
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
from queuety.workflows import aftermath
from queuety.workflows.change import Change
from queuety.workflows.steps.base import NEXT_STEP, NOT_NEEDED, SKIPPED, StepFailed, take_jump

RUNNING = WorkflowStatus.RUNNING
#: More steps than this in one transition are a loop in which nothing can ever change.
MOST_STEPS_AT_ONCE = 10_000

_Refusal = (StepFailed, InvalidState)
_MAY_JUMP = f'"{NEXT_STEP}"'


def start(change: Change) -> None:
    change.log(Event.WORKFLOW_STARTED).encoded_state = change.state
    if change.definition.prune_state_after is not None:
        change.memo.payload_keys = codec.keys(change.state)
    try:
        _check_state_budget(change, change.run.state_size)
    except StepFailed as refusal:
        _fail_for(change, refusal)
    proceed(change)


def proceed(change: Change) -> None:
    """Go through steps until one has to wait, or the workflow ends."""
    run = change.run
    last_visit = run.visit + run.unread_signals + MOST_STEPS_AT_ONCE
    while run.status is RUNNING:
        try:
            if run.step_started_at:
                output = change.step.resume(change)
            elif (most := change.definition.max_transitions) and run.visit >= most:
                raise StepFailed(f"Another step would be more than max_transitions({most})")
            elif run.visit > last_visit:
                raise StepFailed("It loops without ever running a handler or waiting")
            else:
                run.step_started_at = change.now
                output = change.step.begin(change)
            if output is None:
                return
            _leave_step(change, output)
        except _Refusal as refusal:
            _fail_for(change, refusal)


def wake(change: Change) -> None:
    """Let the current step look again, unless the workflow is paused or has ended."""
    if change.run.status in ACTIVE:
        change.run.status = RUNNING
        change.run.wake_at = None
        proceed(change)


# Leaving a step


def _leave_step(change: Change, output: str) -> None:
    """Raises before it changes anything."""
    run, step = change.run, change.step
    position, status = run.step_index + 1, StepStatus.COMPLETED
    if output is SKIPPED:
        output, status = codec.EMPTY, StepStatus.SKIPPED
    elif _MAY_JUMP in output:
        output, position = take_jump(change, output)
    prunes = change.definition.prune_state_after is not None and step.produces
    if output != codec.EMPTY or (prunes and status is StepStatus.COMPLETED):
        run.encoded_state = state_after(change, output)
        run.state_size = len(run.encoded_state)
        if prunes:
            change.memo.recent_keys = _recent_keys(change, output)
    undoable = step.compensation and status is StepStatus.COMPLETED
    change.record_visit(status, output, codec.only_public(change.state) if undoable else None)
    step.leave(change)
    run.visit += 1
    run.step_index = position
    run.step_started_at = run.wake_at = None
    if position == len(change.definition.steps):
        _end(change, WorkflowStatus.COMPLETED)
        change.log(Event.WORKFLOW_COMPLETED)
        change.owe(Role.ALWAYS)


def state_after(change: Change, output: str) -> str:
    """Raises if the result could not be kept."""
    state = codec.merge(change.state, output)
    if change.definition.prune_state_after is not None:
        kept = set(change.memo.payload_keys).union(*_recent_keys(change, output))
        state = codec.only(state, kept.__contains__)
    _check_state_budget(change, len(state))
    change.facts.check_storable(state)
    return state


def _recent_keys(change: Change, output: str) -> list[list[str]]:
    keys = [*change.memo.recent_keys, codec.keys(output)]
    return keys[-(change.definition.prune_state_after or 1) :]


def _check_state_budget(change: Change, size: int) -> None:
    if (most := change.definition.max_state_bytes) and size > most:
        raise StepFailed(f"A state of {size:,} bytes is more than max_state_bytes({most})")


# Ending


def _end(change: Change, status: WorkflowStatus) -> None:
    run = change.run
    run.status = status
    run.finished_at = change.now
    run.wake_at = None
    if status in FINAL:
        run.overdue_at = None


def _abandon_step(
    change: Change, status: StepStatus | None, reason: str, refused_output: str | None = None
) -> None:
    """Jobs in flight are left to finish. With no `status`, the visit has a record already."""
    if not change.run.step_started_at:
        return
    if (output := change.step.abandon(change, reason)) is not None:
        _record_late(change, output)
    elif status:
        # Its output could not be kept, but what its handler did must still be undone.
        undo_state = None if refused_output is None else _undo_state(change, refused_output)
        change.record_visit(status, codec.EMPTY, undo_state)


def _record_late(change: Change, output: str) -> None:
    change.reopen_visit()
    change.record_visit(StepStatus.LATE, output, _undo_state(change, output))


def _undo_state(change: Change, output: str) -> str | None:
    if not change.step.compensation:
        return None
    with suppress(InvalidState):
        change.facts.check_storable(state := codec.only_public(codec.merge(change.state, output)))
        return state
    return codec.only_public(change.state)


def stop(change: Change, error: str, refused_output: str | None = None) -> None:
    """Fail the workflow, leaving the aftermath to the caller."""
    _end(change, WorkflowStatus.FAILED)
    _abandon_step(change, StepStatus.FAILED, error, refused_output)
    change.run.error_message = error
    change.log(Event.WORKFLOW_FAILED, error)


def _fail_for(change: Change, refusal: Exception, refused_output: str | None = None) -> None:
    stop(change, _explain(refusal), refused_output)
    aftermath.begin(change)


def _explain(refusal: Exception) -> str:
    if isinstance(refusal, StepFailed):
        return printable(str(refusal), MESSAGE_LENGTH)
    return describe(refusal)


def settle_abandoned_child(change: Change) -> None:
    """The workflow has ended, and its child was locked, or still at work, at the time."""
    _abandon_step(change, None, "Its workflow had ended")
    aftermath.go_on(change)


# Outcomes of jobs


def wants(run: Run, job: JobRecord) -> bool:
    """Whether this job's result still counts."""
    return (run.status not in ENDED and run.visit == job.visit) or job.role is not Role.STEP


def settle(change: Change, job: JobRecord, outcome: Outcome) -> None:
    """Apply the outcome of a claim. The caller has checked that it is the owner's."""
    is_news = _conclude(change, job, outcome)
    if job.role is not Role.STEP:
        if is_news and job.status is not JobStatus.PENDING:
            aftermath.job_ended(change, job)
    elif not wants(change.run, job):
        if is_news:
            _settle_late(change, job, outcome)
        if change.run.status in ENDED:
            aftermath.go_on(change)
    elif job.status is not JobStatus.PENDING:
        if is_news:
            _tell_step(change, job, outcome.output)
    elif not change.step.needs(change, job):
        outcomes.bury(job, NOT_NEEDED, change.now)
    elif change.run.status is WorkflowStatus.PAUSED:
        outcomes.hold(job)


def _conclude(change: Change, job: JobRecord, outcome: Outcome) -> bool:
    """Returns whether there is news for the workflow."""
    was_processing = job.status is JobStatus.PROCESSING
    is_news = outcomes.conclude(job, outcome, change.now)
    if was_processing and outcome.error:
        change.added.append(outcome.as_event(_event_for(job, outcome), change.now))
    return is_news


def _event_for(job: JobRecord, outcome: Outcome) -> Event:
    if job.role is not Role.STEP and job.status is JobStatus.BURIED:
        return Event.COMPENSATION_FAILED if job.role is Role.COMPENSATION else Event.HOOK_FAILED
    return outcome.event


def _tell_step(change: Change, job: JobRecord, result: str) -> None:
    succeeded, output = job.status is JobStatus.COMPLETED, None
    try:
        if succeeded:
            output = change.step.job_succeeded(change, job, result)
        else:
            output = change.step.job_buried(change, job)
        if output is None:
            return
        _leave_step(change, output)
    except _Refusal as refusal:
        if output is result:  # The job's own result is at fault, so a retry must run it again.
            outcomes.bury(job, _explain(refusal), change.now)
        _fail_for(change, refusal, output)
    else:
        proceed(change)


def _settle_late(change: Change, job: JobRecord, outcome: Outcome) -> None:
    if job.status is JobStatus.PENDING:
        outcomes.bury(job, outcome.error or NOT_NEEDED, change.now)
    elif outcome.ending is Ending.SUCCEEDED and job.visit != change.run.visit:
        job.result = outcome.output
    elif outcome.ending is Ending.SUCCEEDED:
        with suppress(*_Refusal):
            if (output := change.step.job_succeeded(change, job, outcome.output)) is not None:
                _record_late(change, output)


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
        change.step.pause(change)
        change.log(Event.WORKFLOW_PAUSED)


def resume(change: Change) -> None:
    refuse_if(change, ENDED, "resume")
    if change.run.status is WorkflowStatus.PAUSED:
        change.run.status = RUNNING
        change.log(Event.WORKFLOW_RESUMED)
        change.step.unpause(change)
        proceed(change)


def cancel(change: Change) -> None:
    refuse_if(change, FINAL, "cancel")
    had_failed = change.run.status is WorkflowStatus.FAILED
    _end(change, WorkflowStatus.CANCELLED)
    status = None if had_failed else StepStatus.CANCELLED
    _abandon_step(change, status, "Its workflow was cancelled")
    change.log(Event.WORKFLOW_CANCELLED)
    aftermath.begin(change)


def is_retryable(change: Change) -> bool:
    return change.run.status is WorkflowStatus.FAILED and not aftermath.has_compensated(change)


def check_retryable(change: Change) -> None:
    refuse_if(change, frozenset(WorkflowStatus) - {WorkflowStatus.FAILED}, "retry")
    if not is_retryable(change):
        raise InvalidTransition(
            f"Cannot retry workflow {change.run.id}: its status is failed, and compensation has "
            "undone its steps. Dispatch it again."
        )


def retry(change: Change) -> None:
    """A step that is still running, or that succeeded late, is adopted and not run again."""
    check_retryable(change)
    aftermath.call_off(change)
    run = change.run
    run.status = RUNNING
    run.finished_at = run.error_message = None
    run.deadline_exceeded = False
    change.log(Event.WORKFLOW_RETRIED)
    visit = change.reopen_visit()
    late = visit.encoded_output if visit and visit.status is StepStatus.LATE else None
    try:
        if late is not None:
            _leave_step(change, late)
        elif run.step_started_at:
            change.step.retry(change)
        else:
            _check_state_budget(change, run.state_size)
    except _Refusal as refusal:
        _fail_for(change, refusal, late)
    proceed(change)


def deliver(change: Change, name: str, data: str) -> None:
    """Data that the state cannot hold is the sender's error to see, so InvalidState gets out."""
    refuse_if(change, FINAL, "signal")
    change.log(Event.SIGNAL_RECEIVED, name)
    change.keep_signal(name, data)
    waits = change.run.status is WorkflowStatus.WAITING_FOR_SIGNAL
    if not waits or not change.step.accepts(change, name, data):
        return
    change.run.status = RUNNING
    try:
        if (output := change.step.resume(change)) is not None:
            _leave_step(change, output)
    except StepFailed as refusal:
        _fail_for(change, refusal)
    proceed(change)
