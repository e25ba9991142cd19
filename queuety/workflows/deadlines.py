"""The rules of deadlines. `check` is where a workflow expires."""

from datetime import datetime, timedelta

from queuety.db.records import WorkflowRecord
from queuety.durations import valid_moment
from queuety.statuses import ACTIVE, FINAL, Cancellation, Event, Role, WorkflowStatus
from queuety.workflows import compensation, start_times, urgency
from queuety.workflows.commands import refuse_if
from queuety.workflows.context import WorkflowContext
from queuety.workflows.transitions import stop
from queuety.workflows.urgency import show_time
from queuety.workflows.wakers import add_waker


def is_expired(run: WorkflowRecord, now: datetime) -> bool:
    return run.deadline_at is not None and run.deadline_at <= now and urgency.could_expire(run)


def check(ctx: WorkflowContext) -> bool:
    """Apply whichever deadlines have passed, and return whether the workflow expired."""
    run = ctx.run
    if run.status in ACTIVE and run.overdue_at and run.overdue_at <= ctx.now:
        run.overdue_at = None
        ctx.log(Event.WORKFLOW_OVERDUE)
        ctx.enqueue_hook(Role.ON_OVERDUE)
    if expired := is_expired(run, ctx.now):
        _expire(ctx)
    return expired


def _expire(ctx: WorkflowContext) -> None:
    ctx.discard_damaged_memo()
    stop(ctx, str(Cancellation.DEADLINE_EXCEEDED), reason=Cancellation.DEADLINE_EXCEEDED)
    ctx.run.deadline_exceeded = True
    urgency.note_result(ctx)
    ctx.log(Event.WORKFLOW_DEADLINE_EXCEEDED, f"It was due at {show_time(ctx.run.deadline_at)}")
    if ctx.definition.steps:
        alert(ctx)
    else:  # The definition is unreadable, so its hooks are queued once it can be read.
        ctx.memo.owes_an_alert = True
        add_waker(ctx, str(ctx.definition.problem))


def alert(ctx: WorkflowContext) -> None:
    """Queue the deadline handler of a workflow that has expired, and what is to follow it."""
    definition = ctx.definition
    if ctx.run.memo:
        ctx.memo.owes_an_alert = False
    is_followed = (
        definition.hook(Role.ON_FAILURE)
        or definition.hook(Role.ON_CANCEL)
        or definition.hook(Role.ALWAYS)
        or definition.has_compensations
    )
    if ctx.enqueue_hook(Role.ON_DEADLINE) and is_followed:
        ctx.memo.alerts_running += 1
    if ctx.run.status is WorkflowStatus.FAILED:
        compensation.begin(ctx)


def extend(ctx: WorkflowContext, more: timedelta) -> None:
    refuse_if(ctx, FINAL, "extend the deadline of")
    deadline_at = valid_moment(max(ctx.now, ctx.run.deadline_at or ctx.now) + more, "A deadline")
    _move(ctx, deadline_at, Event.WORKFLOW_DEADLINE_EXTENDED)


def set_to(ctx: WorkflowContext, deadline_at: datetime | None) -> None:
    refuse_if(ctx, FINAL, "set the deadline of")
    if deadline_at != ctx.run.deadline_at:
        _move(ctx, deadline_at, Event.WORKFLOW_DEADLINE_SET)


def _move(ctx: WorkflowContext, deadline_at: datetime | None, event: Event) -> None:
    run = ctx.run
    before = run.deadline_at
    if before and ctx.memo.allowed_seconds is None:
        ctx.memo.allowed_seconds = (before - start_times.start_of(run)).total_seconds()
    run.deadline_at = deadline_at
    ctx.log(event, f"From {show_time(before)} to {show_time(deadline_at)}")
    run.risk = None  # It is judged again, against the new deadline.
    _pass_on_deadline(ctx)


def _pass_on_deadline(ctx: WorkflowContext) -> None:
    """Apply a changed deadline to the run's jobs and children."""
    for child in ctx.rank_again():
        child.run.parents_deadline_at = ctx.run.nearest_deadline_at
        _pass_on_deadline(child)
