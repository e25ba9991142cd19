"""The rules that move a workflow. They hold no SQL, and get other rows through `ctx`."""

import sys

from queuety import codec
from queuety.exceptions import InvalidState
from queuety.jobs.lifecycle import MESSAGE_LENGTH, describe
from queuety.statuses import ACTIVE, FINAL, Cancellation, Event, Role, StepStatus, WorkflowStatus
from queuety.text import printable
from queuety.workflows import compensation, large_states, slas, start_times, undo_states, urgency
from queuety.workflows.context import WorkflowContext
from queuety.workflows.history import with_values
from queuety.workflows.steps.base import (
    NEXT_STEP,
    SKIPPED,
    NoSuchStep,
    OverBudget,
    StepFailed,
    take_jump,
)

RUNNING = WorkflowStatus.RUNNING
#: More steps than this in one transition are a loop in which nothing can ever change.
MAX_STEPS_AT_ONCE = 10_000

Refusal = (StepFailed, InvalidState)
_MAY_JUMP = f'"{NEXT_STEP}"'


def start(ctx: WorkflowContext) -> None:
    ctx.log(Event.WORKFLOW_STARTED).encoded_state = ctx.state
    if ctx.definition.prune_state_after is not None:
        ctx.memo.payload_keys = codec.keys(ctx.state)
    try:
        check_state_budget(ctx, ctx.run.state_size)
    except StepFailed as refusal:
        fail_for(ctx, refusal)
    continue_from(ctx, ctx.run.step_index)


def continue_from(ctx: WorkflowContext, index: int) -> None:
    """Move a workflow that is between steps to this step, and go on from there."""
    ctx.run.step_index = index
    if index == len(ctx.definition.steps) and ctx.is_running:
        _complete(ctx)
    proceed(ctx)


def proceed(ctx: WorkflowContext) -> None:
    """Go through steps until one has to wait, or the workflow ends.

    A late run stops where it is, with a timer that is due. The worker that takes the timer expires
    it. So a caller such as `signal()` expires nothing, and `--once` can still finish the run.
    """
    run = ctx.run
    last_visit = run.visit + run.unread_signals + MAX_STEPS_AT_ONCE
    # A loop of waits that is further behind than this skips ahead, or it would seem endless.
    last_to_catch_up = last_visit - MAX_STEPS_AT_ONCE // 2 if ctx.catches_up else -1
    # A durable function may be about to return, so its steps are counted as it asks for them.
    most = (not ctx.definition.function and ctx.definition.max_transitions) or sys.maxsize
    while run.status is RUNNING:
        if ctx.definition.problem:
            ctx.check_readable()
        try:
            if run.deadline_at and ctx.is_late and not _may_go_on_waiting(ctx):
                run.wake_at, output = ctx.now, None
            elif run.step_started_at:
                output = _take_late_output(ctx) if ctx.has_late_output else ctx.step.resume(ctx)
            elif run.memo and (run_at := start_times.pending_run_at(run.memo, ctx.now)):
                run.wake_at, output = run_at, None
            elif run.visit >= most:
                raise too_many_steps(most)
            elif run.visit > last_visit:
                raise StepFailed("It loops without ever running a handler or waiting")
            else:
                step = ctx.step
                counts_from_event = step.waits and run.visit <= last_to_catch_up
                run.step_started_at = ctx.moment if counts_from_event else ctx.now
                output = step.enter(ctx)
            if output is None:
                return
            leave_step(ctx, output)
        except Refusal as refusal:
            fail_for(ctx, refusal)


def _may_go_on_waiting(ctx: WorkflowContext) -> bool:
    """Return whether a late run is in a wait that may not be over, during which it cannot fail."""
    return bool(ctx.run.step_started_at) and ctx.step.waits and not ctx.has_late_output


def _take_late_output(ctx: WorkflowContext) -> str | None:
    ctx.memo.has_late_output, record = False, ctx.reopen_visit()
    return record.encoded_output if record else ctx.step.resume(ctx)


def too_many_steps(most: int) -> OverBudget:
    return OverBudget(f"Another step would be more than max_transitions({most})")


def wake(ctx: WorkflowContext) -> None:
    """Let the current step look again, unless the workflow is paused or has ended."""
    ctx.check_readable()
    if ctx.run.status in ACTIVE:
        ctx.run.status = RUNNING
        ctx.moment, ctx.run.wake_at = min(ctx.run.wake_at or ctx.now, ctx.now), None
        proceed(ctx)


# Leaving a step


def leave_step(ctx: WorkflowContext, output: str) -> None:
    """Merge a step's output, and move past the step. If this raises, nothing has changed.

    In a late run, the output is only kept in the history.
    """
    run, step = ctx.run, ctx.step
    if ctx.definition.problem:
        ctx.check_readable()
    if run.deadline_at and ctx.is_late:
        ctx.rows.db.check_storable(output)
        record_late(ctx, output)
        ctx.memo.has_late_output = True
        return
    if ctx.definition.function:
        ctx.rows.db.check_storable(output)
        leave_awaited_step(ctx, StepStatus.COMPLETED, output)
        return
    position, status, returned = run.step_index + 1, StepStatus.COMPLETED, output
    if output is SKIPPED:
        output, status = codec.EMPTY, StepStatus.SKIPPED
    elif _MAY_JUMP in output:
        output, position = take_jump(ctx, output)
    prunes = ctx.definition.prune_state_after is not None and step.produces
    if output != codec.EMPTY or (prunes and status is StepStatus.COMPLETED):
        merge_output(ctx, output)
        if prunes:
            ctx.memo.recent_keys = _recent_keys(ctx, output)
    undoable = step.compensation and status is StepStatus.COMPLETED
    record = ctx.record_visit(status, output, codec.only_public(ctx.state) if undoable else None)
    if step.waits:
        record.finished_at = max(ctx.moment, record.started_at)
    if run.has_slas and status is StepStatus.COMPLETED:
        step.end_clocks(ctx, returned, ctx.own_time)
    step.leave(ctx)
    run.visit += 1
    run.step_index = position
    run.step_started_at = run.wake_at = None
    if position == len(ctx.definition.steps):
        _complete(ctx)


def leave_awaited_step(ctx: WorkflowContext, status: StepStatus, output: str) -> None:
    """Record a step of a durable function. Its output is for the function, and not the state."""
    run = ctx.run
    record = ctx.record_visit(status, output)
    record.started_at, record.finished_at = min(record.started_at, ctx.moment), ctx.moment
    if ctx.memo.has_set_state and (keys := set(ctx.memo.set_keys)):
        values, ctx.memo.set_keys = codec.only(ctx.state, keys.__contains__), []
        record.encoded_output = with_values(record.encoded_output, values)
    ctx.step.leave(ctx)
    ctx.memo.forget_awaited_step()
    run.visit += 1
    run.step_started_at = run.wake_at = None


def _complete(ctx: WorkflowContext) -> None:
    end(ctx, WorkflowStatus.COMPLETED)
    ctx.log(Event.WORKFLOW_COMPLETED)
    ctx.enqueue_hook(Role.ALWAYS)
    urgency.note_result(ctx)


def merge_output(ctx: WorkflowContext, output: str) -> None:
    if changes := large_states.changes_after(ctx, output):
        ctx.set_state(ctx.run.encoded_state, changes)
    else:
        ctx.set_state(state_after(ctx, output))


def state_after(ctx: WorkflowContext, output: str) -> str:
    """Return the state with an output merged in, or raise if that could not be kept."""
    state = codec.merge(ctx.state, output)
    if ctx.definition.prune_state_after is not None:
        kept = set(ctx.memo.payload_keys).union(*_recent_keys(ctx, output))
        state = codec.only(state, kept.__contains__)
    check_state_budget(ctx, len(state))
    ctx.rows.db.check_storable(state)
    return state


def _recent_keys(ctx: WorkflowContext, output: str) -> list[list[str]]:
    keys = [*ctx.memo.recent_keys, codec.keys(output)]
    return keys[-(ctx.definition.prune_state_after or 1) :]


def check_state_budget(ctx: WorkflowContext, size: int) -> None:
    if (most := ctx.definition.max_state_bytes) and size > most:
        raise OverBudget(f"A state of {size:,} bytes is more than max_state_bytes({most})")


# Ending


def end(ctx: WorkflowContext, status: WorkflowStatus) -> None:
    run = ctx.run
    run.status = status
    run.finished_at = ctx.now
    if (run.memo or ctx.read_memo) and (ctx.memo.depth or ctx.memo.parents_sla_at):
        ctx.memo.ended_at = ctx.own_time.isoformat()
    run.wake_at = None
    if run.unread_signals:
        ctx.log(Event.SIGNALS_UNREAD, f"No wait has read {run.unread_signals:,} of its signals")
    if status in FINAL:
        run.overdue_at = None
    if run.has_slas and status is WorkflowStatus.COMPLETED:
        slas.end_with_run(ctx)


def abandon_step(
    ctx: WorkflowContext, status: StepStatus | None, reason: str, refused_output: str | None = None
) -> None:
    """Give up the current step, leaving running jobs to finish. Record the visit with `status`."""
    if not ctx.run.step_started_at:
        return
    if ctx.has_late_output:  # The visit has its record, which a retry would use.
        ctx.memo.has_late_output, status = False, None
    if (output := ctx.step.abandon(ctx, reason)) is not None:
        record_late(ctx, output)
    elif status:
        # Its output could not be kept, but what its handler did must still be undone.
        undo_state = refused_output and undo_states.of_current_step(ctx, refused_output)
        ctx.record_visit(status, codec.EMPTY, undo_state)


def record_late(ctx: WorkflowContext, output: str) -> None:
    ctx.reopen_visit()
    ctx.record_visit(StepStatus.LATE, output, undo_states.of_current_step(ctx, output))


def stop(
    ctx: WorkflowContext,
    error: str,
    refused_output: str | None = None,
    reason: Cancellation = Cancellation.WORKFLOW_ENDED,
) -> None:
    """Fail the workflow. The caller must begin its compensations and hooks.

    The step's other jobs get `reason`, so that they do not look as though they had raised `error`.
    """
    end(ctx, WorkflowStatus.FAILED)
    ctx.run.error_message = error
    if reason is Cancellation.WORKFLOW_ENDED and _has_child_that_needs_upgrade(ctx):
        ctx.memo.needs_upgrade = True
    abandon_step(ctx, StepStatus.FAILED, reason, refused_output)
    ctx.log(Event.WORKFLOW_FAILED, error)


def _has_child_that_needs_upgrade(ctx: WorkflowContext) -> bool:
    ids = ctx.step.own_children(ctx) if ctx.run.step_started_at else []
    children = ctx.rows.lock_others(ids).values() if ids else ()
    return any(c.run.status is WorkflowStatus.FAILED and c.memo.needs_upgrade for c in children)


def fail_for(ctx: WorkflowContext, refusal: Exception, refused_output: str | None = None) -> None:
    if not (ctx.run.step_started_at and ctx.step.catch(ctx, refusal)):
        if isinstance(refusal, NoSuchStep):
            ctx.memo.needs_upgrade = True
        stop(ctx, explain(refusal), refused_output)
        compensation.begin(ctx)


def explain(refusal: Exception) -> str:
    if isinstance(refusal, StepFailed):
        return printable(str(refusal), MESSAGE_LENGTH)
    return describe(refusal)


def finish_abandoned_child(ctx: WorkflowContext) -> None:
    """Retry stopping an ended workflow's child, which was locked or running. Then compensate."""
    abandon_step(ctx, None, Cancellation.WORKFLOW_ENDED)
    compensation.advance(ctx)
