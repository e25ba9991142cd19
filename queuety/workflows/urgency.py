"""What a deadline means besides an expiry: a place in line, a warning, and a result to count."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime

from queuety.db.records import UNSAVED, DeadlineResultRecord, JobRecord, WorkflowRecord
from queuety.exceptions import Mismatch
from queuety.jobs import lifecycle
from queuety.statuses import ACTIVE, ENDED, Event, JobStatus, Risk, Role, WorkflowStatus
from queuety.workflows import start_times
from queuety.workflows.context import WorkflowContext


def could_expire(run: WorkflowRecord) -> bool:
    if run.expires_while_waiting:
        return run.status in ACTIVE
    return run.status is WorkflowStatus.RUNNING


def waits_past_deadline(run: WorkflowRecord, now: datetime) -> bool:
    """Return whether a run is past its deadline, and is only spared because it is not running."""
    is_late = run.deadline_at is not None and run.deadline_at <= now
    return is_late and run.status not in ENDED and not could_expire(run)


def rank_of(ctx: WorkflowContext, job: JobRecord) -> datetime:
    """Return the place in line of a workflow's job."""
    if job.role is not Role.STEP:
        return job.run_at
    return rank_of_step(ctx.run, job.run_at, ctx.now)


def rank_of_step(run: WorkflowRecord, due_at: datetime, now: datetime) -> datetime:
    """Return the place in line of a step's job."""
    return lifecycle.rank(due_at, _deadline_to_meet(run, max(due_at, now)))


def _deadline_to_meet(run: WorkflowRecord, start_at: datetime) -> datetime | None:
    """Return the nearest deadline, soft or hard, or SLA. One that is lost gives no advantage."""
    hard = run.nearest_deadline_at
    if hard and hard <= start_at:
        return None
    for soft in (run.overdue_at, run.sla_due_at):
        if soft and soft > start_at:
            hard = min(soft, hard or soft)
    return hard


def apply_deadlines(ctx: WorkflowContext, stored_jobs: Iterable[JobRecord]) -> None:
    """Rank the pending jobs that a transaction is about to write, and see how the run stands."""
    run, held_until = ctx.run, ctx.now
    for job in (*ctx.added, *stored_jobs):
        if type(job) is JobRecord and job.status is JobStatus.PENDING and job.role is Role.STEP:
            deadline_at = _deadline_to_meet(run, max(job.run_at, ctx.now))
            job.rank_at = lifecycle.rank(job.run_at, deadline_at)
            job.urgent_at = lifecycle.turns_urgent_at(job.run_at, deadline_at)
            held_until = max(held_until, job.run_at)
    if _misses_without_expiring(ctx):
        with suppress(Mismatch):  # A damaged memo is reported when the run moves.
            note_result(ctx)
    if not run.deadline_at or run.status in ENDED:
        run.risk = None
        return
    run.risk = run.risk or Risk.WATCHED
    if run.risk != Risk.WATCHED or not ctx.is_running or run.deadline_at <= ctx.now:
        return
    if run.wake_at and run.wake_at > run.deadline_at and ctx.step.needs_every_job:
        run.risk = Risk.CERTAIN
    elif held_until > run.deadline_at and ctx.step.needs_every_job:
        run.risk, ctx.memo.held_until = Risk.CERTAIN, [run.visit, held_until.isoformat()]


def warn(ctx: WorkflowContext, expected_at: datetime | None = None) -> None:
    """Mark a run that is expected too late, or else is late already. Announce that only once."""
    run = ctx.run
    run.risk = Risk.AT_RISK if expected_at else Risk.LATE
    if run.deadline_at and ctx.memo.warned_of != (deadline := run.deadline_at.isoformat()):
        ctx.memo.warned_of = deadline
        due = show_time(run.deadline_at)
        ctx.log(
            Event.WORKFLOW_AT_RISK,
            f"It is due at {due}, and expected at {show_time(expected_at)}"
            if expected_at
            else f"It was due at {due}, and is still {run.status.replace('_', ' ')}",
        )
        ctx.enqueue_hook(Role.ON_AT_RISK)


def note_result(ctx: WorkflowContext) -> None:
    """Record that a run has met or missed its deadline. Nothing that follows a miss is counted."""
    run = ctx.run
    deadline_at = _passed_deadline(ctx) or run.deadline_at
    if not deadline_at or ctx.memo.missed:
        return
    completed = run.status is WorkflowStatus.COMPLETED
    times = (start_times.start_of(run), deadline_at, ctx.now)
    result = DeadlineResultRecord(
        UNSAVED, run.id, ctx.definition.name, *times, run.visit, completed, run.tenant
    )
    if result.is_missed:
        ctx.memo.missed = deadline_at.isoformat()
    ctx.added.append(result)


def _passed_deadline(ctx: WorkflowContext) -> datetime | None:
    """Return the deadline that the run had before this transaction, if it has passed."""
    deadline_at = WorkflowRecord(*ctx.run.stored).deadline_at if ctx.run.stored else None
    return deadline_at if deadline_at and deadline_at <= ctx.now else None


def _misses_without_expiring(ctx: WorkflowContext) -> bool:
    """Return whether a late run gets more time, or waits, or ends in some other way."""
    run = ctx.run
    if run.status is WorkflowStatus.COMPLETED or not (passed := _passed_deadline(ctx)):
        return False
    if run.status in ENDED and passed == run.deadline_at:
        return WorkflowRecord(*run.stored).status not in ENDED
    return passed != run.deadline_at or not could_expire(run)


def show_time(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC" if moment else "none"
