"""What a deadline means before it has passed: a place in line, and a watch for a likely miss."""

from collections.abc import Iterable
from datetime import datetime

from queuety.db.records import UNSAVED, DeadlineResultRecord, JobRecord, WorkflowRecord
from queuety.jobs import lifecycle
from queuety.statuses import ACTIVE, ENDED, JobStatus, Risk, Role, WorkflowStatus
from queuety.workflows import start_times
from queuety.workflows.context import WorkflowContext


def could_expire(run: WorkflowRecord) -> bool:
    if run.expires_while_waiting:
        return run.status in ACTIVE
    return run.status is WorkflowStatus.RUNNING


def rank_of(ctx: WorkflowContext, job: JobRecord) -> datetime:
    """Return the place in line of a workflow's job."""
    if job.role is not Role.STEP:
        return job.run_at
    return rank_of_step(ctx.run, job.run_at, ctx.now)


def rank_of_step(run: WorkflowRecord, due_at: datetime, now: datetime) -> datetime:
    """Return the place in line of a step's job. A deadline that is lost gives no advantage."""
    start_at = max(due_at, now)
    hard, soft = run.nearest_deadline_at, run.overdue_at
    if hard and hard <= start_at:
        return due_at
    if soft and soft > start_at:
        return lifecycle.rank(due_at, min(soft, hard or soft))
    return lifecycle.rank(due_at, hard)


def apply_deadlines(ctx: WorkflowContext, stored_jobs: Iterable[JobRecord]) -> None:
    """Rank the pending jobs that a transaction is about to write, and update the run's `risk`."""
    run, held_until = ctx.run, ctx.now
    for job in (*ctx.added, *stored_jobs):
        if type(job) is JobRecord and job.status is JobStatus.PENDING and job.role is Role.STEP:
            job.rank_at = rank_of(ctx, job)
            held_until = max(held_until, job.run_at)
    if not run.deadline_at or run.status in ENDED:
        run.risk = None
        return
    run.risk = run.risk or Risk.WATCHED
    if run.risk != Risk.WATCHED or not ctx.is_running or run.deadline_at <= ctx.now:
        return
    if run.wake_at and run.wake_at > run.deadline_at:
        run.risk = Risk.CERTAIN
    elif held_until > run.deadline_at and ctx.step.needs_every_job:
        run.risk, ctx.memo.held_until = Risk.CERTAIN, [run.visit, held_until.isoformat()]


def note_result(ctx: WorkflowContext) -> None:
    """Record how a run that has completed or expired did against its deadline."""
    run = ctx.run
    if not run.deadline_at:
        return
    completed = run.status is WorkflowStatus.COMPLETED
    times = (start_times.start_of(run), run.deadline_at, ctx.now)
    result = DeadlineResultRecord(
        UNSAVED, run.id, ctx.definition.name, *times, run.visit, completed
    )
    if result.is_missed:
        # A retry does not move the deadline, and missing it again is not a second miss.
        if ctx.memo.missed == (deadline := run.deadline_at.isoformat()):
            return
        ctx.memo.missed = deadline
    ctx.added.append(result)
