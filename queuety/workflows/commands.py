"""The rules for what is asked of a workflow from outside. No I/O."""

from typing import TYPE_CHECKING

from queuety import codec
from queuety.exceptions import InvalidTransition
from queuety.statuses import (
    ENDED,
    FINAL,
    Event,
    StepStatus,
    WorkflowStatus,
)
from queuety.text import brief
from queuety.workflows import aftermath
from queuety.workflows.change import Change
from queuety.workflows.steps.base import StepFailed
from queuety.workflows.steps.waits import ANSWERS
from queuety.workflows.transitions import (
    RUNNING,
    Refusal,
    abandon_step,
    check_state_budget,
    end,
    fail_for,
    go_on_from,
    leave_step,
    proceed,
)

if TYPE_CHECKING:
    from queuety.workflows.history import Moment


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
    end(change, WorkflowStatus.CANCELLED)
    status = None if had_failed else StepStatus.CANCELLED
    abandon_step(change, status, "Its workflow was cancelled")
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
            leave_step(change, late)
        elif run.step_started_at:
            change.step.retry(change)
        else:
            check_state_budget(change, run.state_size)
    except Refusal as refusal:
        fail_for(change, refusal, late)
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
            leave_step(change, output)
    except StepFailed as refusal:
        fail_for(change, refusal)
    proceed(change)


def answer(change: Change, name: str, data: str, step: str | None) -> None:
    """Only the first answer may come early. A repeat of it would be kept, and open a later gate."""
    refuse_if(change, FINAL, "signal")
    is_asking = change.run.step_started_at and change.step.accepts(change, name, data)
    if step is not None and not (is_asking and step == change.step_name):
        raise InvalidTransition(
            f"Workflow {change.run.id} is not waiting for an answer at {brief(step)}. "
            f"It is at {change.step_name!r}."
        )
    if change.unread_signals(ANSWERS, oldest_only=True) or (
        change.memo.was_answered and not is_asking
    ):
        raise InvalidTransition(
            f"Workflow {change.run.id} has had its answer, and is not waiting for another."
        )
    change.memo.was_answered = True
    deliver(change, name, data)


def rewind(change: Change, moment: "Moment") -> None:
    """Its earlier visits stay, and whatever is in flight belongs to one of them from now on."""
    run, memo = change.run, change.memo
    if aftermath.has_compensated(change):
        raise InvalidTransition(
            f"Cannot rewind workflow {run.id}: compensation has undone its steps. Fork it instead."
        )
    aftermath.call_off(change)
    if run.step_started_at:
        had_ended, run.status = run.status in ENDED, WorkflowStatus.CANCELLED
        abandon_step(change, None if had_ended else StepStatus.CANCELLED, "It was rewound")
        memo.rewound_child = memo.child if memo.child_is_unsettled else memo.rewound_child
        change.step.leave(change)
        run.visit += 1
    elif change.facts.visit_record(run):
        run.visit += 1
    # An approval that was meant for the work being discarded must not count for the new.
    for signal in change.facts.every_signal(run):
        change.consume(signal)
        change.log(Event.EVENT_DROPPED, f"The rewind dropped the unread signal {signal.name!r}")
    left_index, run.step_index = run.step_index, moment.visit.step_index
    run.step_started_at = run.wake_at = run.finished_at = run.error_message = None
    change.record_visit(StepStatus.REWOUND, moment.mark(left_index))
    change.log(Event.WORKFLOW_REWOUND, f"To the state after {moment.visit.name}")
    run.visit += 1
    run.status, run.deadline_exceeded = RUNNING, False
    run.encoded_state = codec.encode(moment.state)
    run.state_size = len(run.encoded_state)
    memo.rounds, memo.recent_keys, memo.child_is_unsettled = {}, moment.recent_keys, False
    go_on_from(change, moment.next_index)
