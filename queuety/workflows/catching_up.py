"""Whether a run is behind, which means that no worker has yet acted on a signal or a timer.

Such a run goes on at the recorded times. So it may still win a race, or meet an SLA, in the past.
"""

from collections.abc import Collection
from datetime import datetime

from queuety.db.records import JobRecord
from queuety.statuses import ACTIVE, ENDED, JobStatus
from queuety.workflows.context import WorkflowContext


def is_behind(ctx: WorkflowContext, at: datetime, jobs: list[JobRecord]) -> bool:
    """Return whether a run has yet to catch up with this time.

    The jobs of the durable functions that hold it back are added to `jobs`.
    """
    run = ctx.run
    if run.status not in ACTIVE or ctx.definition.problem:
        return False
    step = ctx.step
    if run.step_started_at and step.runs_function:
        last, own = ctx.visit_record(run.visit - 1), ctx.function_jobs()
        # Nobody knows when a blocked job will run.
        if (last and last.finished_at > at) or any(job.gate for job in own):
            return False
        jobs += own
        return True
    if (ends_at := ends_by_itself_at(ctx)) and ends_at <= at:
        return True
    is_told = any(wait.due for wait in ctx.rows.free_waits(run))
    return is_told or children_are_behind(ctx, step.own_children(ctx), at, jobs)


def has_running_job(ctx: WorkflowContext, since: datetime) -> bool:
    """Return whether a job of the run's step, or of its children, started before this time."""
    jobs = (job for job in ctx.unfinished_jobs() if job.status is JobStatus.PROCESSING)
    return any(job.started_at and job.started_at < since for job in jobs) or any(
        has_running_job(child, since) for child in ctx.own_children()
    )


def ends_by_itself_at(ctx: WorkflowContext) -> datetime | None:
    """Return when the run's wait ends, or ended, as far as is known."""
    return (ctx.run.step_started_at and ctx.step.ends_at(ctx)) or ctx.run.wake_at


def children_are_behind(
    ctx: WorkflowContext, ids: Collection[int], at: datetime, jobs: list[JobRecord]
) -> bool:
    """Return whether the run's step may yet end by this time, once these children catch up."""
    locked = ctx.rows.lock_others(ids)
    # A child that another transaction has locked may be ending.
    answers = [True for _ in ctx.rows.outcomes_of([i for i in ids if i not in locked])]
    for child in locked.values():
        if child.run.status not in ENDED:
            answers.append(is_behind(child, at, jobs))
            if ctx.step.needs_every_job and not answers[-1]:
                return False
        elif child.run.awaited:  # It has ended in this transaction, and its wait is not due yet.
            answers.append(True)
    return any(answers)
