"""The rules for what is asked of a workflow from outside: pause, cancel, retry and signals."""

from bisect import bisect_left
from collections.abc import Sequence

from queuety import codec
from queuety.db import run_keys, workflows
from queuety.db.tables import SIGNALS
from queuety.exceptions import InvalidTransition
from queuety.statuses import ENDED, FINAL, Cancellation, Event, StepStatus, WorkflowStatus
from queuety.text import brief
from queuety.workflows import compensation, slas, transitions
from queuety.workflows.context import WorkflowContext
from queuety.workflows.history import Checkpoint, rewind_mark
from queuety.workflows.steps.base import StepFailed
from queuety.workflows.steps.waits import QUESTIONS, waits_for


def refuse_if(ctx: WorkflowContext, statuses: frozenset[WorkflowStatus], verb: str) -> None:
    if (run := ctx.run).status in statuses:
        raise InvalidTransition(f"Cannot {verb} workflow {run.id}: its status is {run.status}.")


def pause(ctx: WorkflowContext) -> None:
    refuse_if(ctx, ENDED, "pause")
    run = ctx.run
    if run.status is not WorkflowStatus.PAUSED:
        run.status = WorkflowStatus.PAUSED
        run.wake_at = None
        ctx.step.pause(ctx)
        ctx.log(Event.WORKFLOW_PAUSED)


def check_resumable(ctx: WorkflowContext) -> None:
    refuse_if(ctx, ENDED, "resume")


def resume(ctx: WorkflowContext) -> None:
    check_resumable(ctx)
    if ctx.run.status is WorkflowStatus.PAUSED:
        ctx.run.status, ctx.catches_up = WorkflowStatus.RUNNING, False
        ctx.log(Event.WORKFLOW_RESUMED)
        slas.refresh(ctx)  # The clocks of a run that was made from an export count from here.
        ctx.step.unpause(ctx)
        transitions.proceed(ctx)


def cancel(ctx: WorkflowContext) -> None:
    refuse_if(ctx, FINAL, "cancel")
    ctx.discard_damaged_memo()
    had_failed = ctx.run.status is WorkflowStatus.FAILED
    transitions.end(ctx, WorkflowStatus.CANCELLED)
    status = None if had_failed else StepStatus.CANCELLED
    transitions.abandon_step(ctx, status, Cancellation.WORKFLOW_CANCELLED)
    ctx.log(Event.WORKFLOW_CANCELLED)
    compensation.begin(ctx)


def is_retryable(ctx: WorkflowContext) -> bool:
    return ctx.run.status is WorkflowStatus.FAILED and not compensation.has_compensated(ctx)


def check_retryable(ctx: WorkflowContext) -> None:
    refuse_if(ctx, frozenset(WorkflowStatus) - {WorkflowStatus.FAILED}, "retry")
    if not is_retryable(ctx):
        raise InvalidTransition(
            f"Cannot retry workflow {ctx.run.id}: its status is failed, and its compensation "
            "has begun. Dispatch it again."
        )


def retry(ctx: WorkflowContext) -> None:
    """Retry a workflow. A step that is still running, or that succeeded late, is not run again."""
    check_retryable(ctx)
    _take_unique_key(ctx, "retry")
    compensation.stop_compensating(ctx)
    run = ctx.run
    run.status = WorkflowStatus.RUNNING
    run.finished_at = run.error_message = None
    run.deadline_exceeded = False
    ctx.log(Event.WORKFLOW_RETRIED)
    slas.refresh(ctx)
    ctx.definition.steps[run.step_index].note_restart(ctx)
    visit = ctx.reopen_visit()
    late = visit.encoded_output if visit and visit.status is StepStatus.LATE else None
    try:
        if late is not None:
            transitions.leave_step(ctx, late)
        elif run.step_started_at:
            ctx.step.retry(ctx)
        else:
            transitions.check_state_budget(ctx, run.state_size)
    except transitions.Refusal as refusal:
        transitions.fail_for(ctx, refusal, late)
    transitions.proceed(ctx)


def _take_unique_key(ctx: WorkflowContext, verb: str) -> None:
    """Give an ended run its unique key again, or refuse if another run is using the key."""
    if ctx.run.status in ENDED and (digest := ctx.memo.unique_digest):
        db, own_id = ctx.rows.db, ctx.run.id
        if holder := run_keys.lock_unique(db, digest, ""):
            raise InvalidTransition(
                f"Cannot {verb} workflow {own_id}: workflow {holder} has its unique key now, and "
                "is unfinished. Cancel that one first."
            )
        run_keys.hand_over(db, digest, own_id)


def deliver(
    ctx: WorkflowContext, name: str, data: str, step: str | None = None, visit: int | None = None
) -> None:
    """Deliver a signal, unless it is an answer that could be the repeat of an earlier one.

    If the state cannot hold its data, InvalidState reaches the sender.
    """
    refuse_if(ctx, FINAL, "signal")
    if name in QUESTIONS or step is not None or visit is not None:
        _check_answer(ctx, name, data, step, visit)
    ctx.log(Event.SIGNAL_RECEIVED, name)
    ctx.keep_signal(name, data)
    waits = ctx.step.is_waiting(ctx.run) and not ctx.has_late_output
    if not waits or not ctx.step.accepts(ctx, name, data):
        return
    ctx.run.status = WorkflowStatus.RUNNING
    try:
        if (output := ctx.step.resume(ctx)) is not None:
            transitions.leave_step(ctx, output)
    except StepFailed as refusal:
        transitions.fail_for(ctx, refusal)
    transitions.proceed(ctx)


def _check_answer(
    ctx: WorkflowContext, name: str, data: str, step: str | None, visit: int | None
) -> None:
    run, names = ctx.run, QUESTIONS.get(name, (name,))
    if run.status is WorkflowStatus.FAILED:
        _check_answerable_after_failure(ctx)
    is_asking = run.step_started_at and ctx.step.accepts(ctx, name, data)
    if is_asking and (record := ctx.visit_record(run.visit)) and record.status is StepStatus.LATE:
        is_asking = False  # It was answered after the deadline.
    if name in QUESTIONS and (
        ctx.step.has_timed_out(ctx) if is_asking else name in ctx.memo.missed_answers
    ):
        advice = " To ask again, retry it." if run.status is WorkflowStatus.FAILED else ""
        raise InvalidTransition(
            f"It is too late to answer workflow {run.id}: its question has timed out.{advice}"
        )
    if step is not None and not (is_asking and step == ctx.step_name):
        raise InvalidTransition(
            f"Workflow {ctx.run.id} is not waiting for an answer at {brief(step)}. "
            f"It is at {ctx.step_name!r}."
        )
    if visit is not None and not (is_asking and visit == run.visit):
        raise InvalidTransition(
            f"Workflow {run.id} is not waiting for an answer at visit {visit}. It is at "
            f"{ctx.step_name!r}, on visit {run.visit}. Look at it again before you answer."
        )
    earlier = workflows.visits_with_signal(ctx.rows.db, run.id, names)
    unread = ctx.unread_signals(names, oldest_only=False)
    if is_asking:  # An answer that does not fit this wait must not keep the right one out.
        unread = [each for each in unread if ctx.step.accepts(ctx, each.name, each.encoded_data)]
    if unread or (earlier and not is_asking):
        raise InvalidTransition(
            f"Workflow {run.id} has had its answer, and is not waiting for another."
        )
    if earlier and visit is None and (step is None or _has_answered_step(ctx, names, earlier)):
        where = "" if step is None else f" at {step!r}"
        raise InvalidTransition(
            f"Workflow {run.id} has been answered{where} before, so this answer could be a "
            f"repeat. It is now at {ctx.step_name!r}. To answer that, pass the visit from its "
            f"status: visit={run.visit}, or --visit {run.visit} on the command line."
        )


def _check_answerable_after_failure(ctx: WorkflowContext) -> None:
    if compensation.has_compensated(ctx):
        raise InvalidTransition(
            f"Cannot answer workflow {ctx.run.id}: its status is failed, and its compensation "
            "has begun. Dispatch it again."
        )
    if ctx.step.was_rejected(ctx):
        raise InvalidTransition(
            f"Cannot answer workflow {ctx.run.id}: a rejection has failed it. Retry it first, "
            "and then answer with the visit= from its status."
        )


def _has_answered_step(ctx: WorkflowContext, names: Sequence[str], answered_at: list[int]) -> bool:
    """Return whether the current step has taken an answer received on one of these visits.

    An answer goes to the first step that waits for its name, from the visit on which it came.
    """
    run = ctx.run
    if ctx.definition.function:  # Before it continued as new, it may have had any step.
        names = [visit.name for visit in ctx.rows.visits(run)]
        return bool(ctx.memo.first_visit) or ctx.step_name in names
    gates = {
        visit: index
        for visit, index in workflows.step_indexes(ctx.rows.db, run.id).items()
        if waits_for(ctx.definition.step_at(index), names)
    }
    gates[run.visit] = run.step_index
    visits = sorted(gates)
    return any(gates[visits[bisect_left(visits, at)]] == run.step_index for at in answered_at)


def rewind(ctx: WorkflowContext, checkpoint: Checkpoint) -> None:
    """Go back to a checkpoint, from which the caller continues the run.

    The history stays, and a job in flight no longer counts.
    """
    run, memo = ctx.run, ctx.memo
    if compensation.has_compensated(ctx):
        raise InvalidTransition(
            f"Cannot rewind workflow {run.id}: its compensation has begun. Dispatch it again."
        )
    _take_unique_key(ctx, "rewind")
    compensation.stop_compensating(ctx)
    if run.step_started_at:
        had_ended, run.status = run.status in ENDED, WorkflowStatus.CANCELLED
        transitions.abandon_step(
            ctx, None if had_ended else StepStatus.CANCELLED, Cancellation.REWOUND
        )
        memo.rewound_child = memo.child if memo.child_is_unsettled else memo.rewound_child
        ctx.step.leave(ctx)
        run.visit += 1
    elif ctx.visit_record(run.visit):
        run.visit += 1
    slas.rewind(ctx, checkpoint.visit.visit)
    memo.forget_awaited_step()
    # An approval that was meant for the work being discarded must not count for the new.
    for signal in workflows.rows_of(ctx.rows.db, SIGNALS, run.id) if run.unread_signals else ():
        ctx.consume(signal)
        ctx.log(Event.EVENT_DROPPED, f"The rewind dropped the unread signal {signal.name!r}")
    left_index, run.step_index = run.step_index, checkpoint.visit.step_index
    run.step_started_at = run.wake_at = run.finished_at = run.error_message = None
    ctx.record_visit(StepStatus.REWOUND, rewind_mark(checkpoint.visit.visit, left_index))
    ctx.log(Event.WORKFLOW_REWOUND, f"To the state after {checkpoint.visit.name}")
    run.visit += 1
    run.status, run.deadline_exceeded = WorkflowStatus.RUNNING, False
    ctx.set_state(codec.encode(checkpoint.state))
    memo.rounds, memo.recent_keys, memo.child_is_unsettled = {}, checkpoint.recent_keys, False
    ctx.definition.steps[0].note_restart(ctx, rewinds=True)
