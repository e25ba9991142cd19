"""The rules that move a workflow. Every way of running one comes through here. No I/O."""

from contextlib import suppress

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
from queuety.text import brief, printable
from queuety.workflows import aftermath
from queuety.workflows.change import Change
from queuety.workflows.steps.base import END, NEXT_STEP, SKIPPED, StepFailed

RUNNING = WorkflowStatus.RUNNING
#: More steps than this in one transition are a loop in which nothing can ever change.
MOST_STEPS_AT_ONCE = 10_000

_Refusal = (StepFailed, InvalidState)
_MAY_JUMP = f'"{NEXT_STEP}"'


def start(change: Change) -> None:
    change.log(Event.WORKFLOW_STARTED)
    if change.definition.prune_state_after is not None:
        change.memo.payload_keys = codec.keys(change.state)
    try:
        _check_state_budget(change, change.state)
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
        output, position = _take_jump(change, output)
    prunes = change.definition.prune_state_after is not None and step.produces
    if output != codec.EMPTY or (prunes and status is StepStatus.COMPLETED):
        run.encoded_state = state_after(change, output)
        run.state_size = len(run.encoded_state)
        if prunes:
            change.memo.recent_keys = _recent_keys(change, output)
    undoable = step.compensation and status is StepStatus.COMPLETED
    change.record_visit(status, output, codec.only_public(change.state) if undoable else None)
    step.leave(change)
    if position != run.step_index + 1:
        _forget_loops_outside(change, position)
    run.visit += 1
    run.step_index = position
    run.step_started_at = run.wake_at = None
    if position == len(change.definition.steps):
        _end(change, WorkflowStatus.COMPLETED)
        change.log(Event.WORKFLOW_COMPLETED)


def state_after(change: Change, output: str) -> str:
    """Raises if the result could not be kept."""
    state = codec.merge(change.state, output)
    if change.definition.prune_state_after is not None:
        kept = set(change.memo.payload_keys).union(*_recent_keys(change, output))
        state = codec.only(state, kept.__contains__)
    _check_state_budget(change, state)
    change.facts.check_storable(state)
    return state


def _recent_keys(change: Change, output: str) -> list[list[str]]:
    keys = [*change.memo.recent_keys, codec.keys(output)]
    return keys[-(change.definition.prune_state_after or 1) :]


def _check_state_budget(change: Change, state: str) -> None:
    if (most := change.definition.max_state_bytes) and len(state) > most:
        raise StepFailed(f"A state of {len(state):,} bytes is more than max_state_bytes({most})")


def _take_jump(change: Change, output: str) -> tuple[str, int]:
    """The output without its `_next_step`, and the index of the step that comes next."""
    target = codec.decode(output).get(NEXT_STEP)
    output = codec.only(output, lambda key: key != NEXT_STEP)
    if target is None:
        return output, change.run.step_index + 1
    if target == END:
        return output, len(change.definition.steps)
    if not isinstance(target, str) or target not in change.definition.positions:
        raise StepFailed(f"{NEXT_STEP} is {brief(target)}, and there is no step of that name")
    return output, change.definition.positions[target]


def _forget_loops_outside(change: Change, position: int) -> None:
    for loop in list(change.memo.rounds):
        first, last = map(int, loop.split(":"))
        if not first <= position <= last:
            del change.memo.rounds[loop]


# Ending


def _end(change: Change, status: WorkflowStatus) -> None:
    run = change.run
    run.status = status
    run.finished_at = change.now
    run.wake_at = None
    if status in FINAL:
        run.overdue_at = None


def _abandon_step(change: Change, status: StepStatus | None, reason: str) -> None:
    """Jobs in flight are left to finish. With no `status`, the visit has a record already."""
    if not change.run.step_started_at:
        return
    if (output := change.step.abandon(change, reason)) is not None:
        _record_late(change, output)
    elif status:
        change.record_visit(status, codec.EMPTY)


def _record_late(change: Change, output: str) -> None:
    undo_state = None
    if change.step.compensation:
        undo_state = codec.only_public(change.state)
        with suppress(InvalidState):
            undo_state = codec.only_public(codec.merge(undo_state, output))
    change.reopen_visit()
    change.record_visit(StepStatus.LATE, output, undo_state)


def stop(change: Change, error: str) -> None:
    """Fail the workflow, leaving the aftermath to the caller."""
    _end(change, WorkflowStatus.FAILED)
    _abandon_step(change, StepStatus.FAILED, error)
    change.run.error_message = error
    change.log(Event.WORKFLOW_FAILED, error)


def _fail_for(change: Change, refusal: Exception) -> None:
    stop(change, _explain(refusal))
    aftermath.begin(change)


def _explain(refusal: Exception) -> str:
    if isinstance(refusal, StepFailed):
        return printable(str(refusal), MESSAGE_LENGTH)
    return describe(refusal)


def settle_abandoned_child(change: Change) -> None:
    """The workflow has ended, and its child could not be locked at the time."""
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
        return Event.COMPENSATION_FAILED if job.role is Role.COMPENSATION else Event.HOOK_FAILED
    return Event.ATTEMPT_FAILED if outcome.ending in FAILURES else Event.ATTEMPT_INTERRUPTED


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
        _fail_for(change, refusal)
    else:
        proceed(change)


def _settle_late(change: Change, job: JobRecord, outcome: Outcome) -> None:
    if job.status is JobStatus.PENDING:
        outcomes.bury(job, outcome.error or "It was no longer needed", change.now)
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
    if visit and visit.status is StepStatus.LATE:
        try:
            _leave_step(change, visit.encoded_output)
        except _Refusal as refusal:
            _fail_for(change, refusal)
    elif run.step_started_at:
        change.step.retry(change)
    proceed(change)


def deliver(change: Change, name: str, data: str) -> None:
    """Data that the state cannot hold is the sender's error to see, so InvalidState gets out."""
    refuse_if(change, FINAL, "signal")
    change.log(Event.SIGNAL_RECEIVED, name)
    change.keep_signal(name, data)
    if change.run.status is not WorkflowStatus.WAITING_FOR_SIGNAL:
        return
    change.run.status = RUNNING
    try:
        if (output := change.step.resume(change)) is not None:
            _leave_step(change, output)
    except StepFailed as refusal:
        _fail_for(change, refusal)
    proceed(change)
