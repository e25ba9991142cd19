"""Recording the outcomes of attempts. `engine/atomic.py` records an atomic handler's success."""

import time
from collections.abc import Mapping, Sequence

from django.db import DataError, Error, IntegrityError

from queuety.db import Database, chunks, jobs, workflows
from queuety.db.backends.base import Lock
from queuety.db.records import JobRecord
from queuety.db.tables import JOBS
from queuety.engine import debounce, limits
from queuety.engine.deadlines import expire_late
from queuety.engine.unit_of_work import UnitOfWork, log_once, run_isolating_failures
from queuety.exceptions import InvalidState, Mismatch
from queuety.jobs import lifecycle
from queuety.jobs.lifecycle import Ending, Outcome, describe
from queuety.statuses import JobStatus
from queuety.workflows import job_outcomes

#: How long an outcome is set aside after the database has refused even to block its job.
REFUSAL_SECONDS = 1.0

#: The errors that a result's own value can cause.
_REFUSED_VALUE = (InvalidState, DataError, IntegrityError)


def record_outcomes(db: Database, outcomes: list[Outcome], lock: Lock = Lock.SKIP) -> list[Outcome]:
    """Record and commit. Return the outcomes that the caller must keep, and record later.

    A result that the database cannot hold fails its own job and no other. Any other fault blocks
    the job, and keeps the outcome on its row. If that fails too, or if another transaction has
    locked a row, the outcome is returned.
    """

    def rule(unit: UnitOfWork, some: list[Outcome]) -> list[Outcome]:
        return complete_jobs(unit, some, lock)

    def block(outcome: Outcome, error: Exception) -> list[list[Outcome]]:
        blocked = Outcome.of_block(outcome.job, why_unreadable(error), error)
        return run_isolating_failures(
            db, [outcome], lambda unit, _: _block(unit, outcome, blocked), _keep
        )

    def fail_instead(outcome: Outcome, error: Exception) -> list[list[Outcome]]:
        if outcome.request:  # A step's result is recorded whatever its function does next.
            outcome.request = None
            return run_isolating_failures(db, [outcome], rule, fail_instead)
        if outcome.ending is not Ending.SUCCEEDED or not isinstance(error, _REFUSED_VALUE):
            return block(outcome, error)
        failure = Outcome.of_error(outcome.job, Ending.FAILED_FOR_GOOD, error)
        failure.is_kept = outcome.is_kept
        # If storing the failure fails too, the result was not the cause, so block the job.
        return run_isolating_failures(db, [failure], rule, lambda *_: block(outcome, error))

    results = run_isolating_failures(db, outcomes, rule, fail_instead) if outcomes else []
    return [outcome for carried in results for outcome in carried]


def _keep(outcome: Outcome, error: Exception) -> list[list[Outcome]]:
    """Set aside an outcome of which nothing could be written, so that others are not held up."""
    message = "The database refuses to record job #%s. The worker keeps trying."
    log_once(message, outcome.job.id, error)
    outcome.retry_at = time.monotonic() + REFUSAL_SECONDS
    return [[outcome]]


def why_unreadable(error: Exception) -> str:
    if isinstance(error, Mismatch):
        return str(error)
    if isinstance(error, Error):
        return f"The database refused to record it. {describe(error)}"
    return f"A row that it needs is damaged. {describe(error)}"


def _block(unit: UnitOfWork, outcome: Outcome, blocked: Outcome) -> list[Outcome]:
    """Block a job without reading its workflow. Return the outcome if the job is locked."""
    unit.lock_jobs([outcome.job.id], Lock.SKIP)
    if (job := unit.jobs.get(outcome.job.id)) is None:
        return [outcome] if jobs.existing(unit.db, [outcome.job.id]) else []
    if outcome.belongs_to(job):
        job.result = outcome.kept() if job.status is JobStatus.PROCESSING else job.result
        unit.events += lifecycle.finish_job(job, blocked, unit.now)
    return []


def complete_jobs(unit: UnitOfWork, outcomes: Sequence[Outcome], lock: Lock) -> list[Outcome]:
    """Apply outcomes to their rows. Return the outcomes that must be recorded later."""
    now = time.monotonic()
    if set_aside := [outcome for outcome in outcomes if outcome.retry_at > now]:
        outcomes = [outcome for outcome in outcomes if outcome.retry_at <= now]
    contexts = unit.lock({o.job.workflow_id for o in outcomes if o.job.workflow_id}, lock)
    reachable = {None, *contexts}
    unit.lock_jobs([o.job.id for o in outcomes if o.job.workflow_id in reachable], lock)
    held_up = expire_late(unit, contexts.values(), lock)
    mine = [(i, o) for o in outcomes if (i := o.job.workflow_id) and i in contexts]
    unit.read_joins({workflow_id for workflow_id, o in mine if o.job.item is not None})
    failing = {workflow_id for workflow_id, o in mine if o.error and o.job.item is None}
    unit.lock_unfinished_jobs([contexts[workflow_id].run for workflow_id in failing], Lock.WAIT)
    unreached = []
    for outcome in outcomes:
        if (job := unit.jobs.get(outcome.job.id)) is None or job.workflow_id in held_up:
            unreached.append(outcome)
        elif outcome.belongs_to(job):
            apply_to_rows(unit, job, outcome)
    unit.start_children()  # Now, so that the work cycle can claim the parents' next jobs.
    debounce.cancel_superseded(unit, [job for job in unit.jobs.values() if job.unique_digest])
    return set_aside + (_still_owed(unit, unreached) if unreached else [])


def apply_to_rows(unit: UnitOfWork, job: JobRecord, outcome: Outcome) -> None:
    """Apply an outcome to its job and its workflow, which the unit has locked."""
    if outcome.is_logged:
        unit.logged_failures.append(job)
    if job.workflow_id:
        ctx = unit.contexts[job.workflow_id]
        # A state changes only as a visit ends, so a large one need not be read again.
        if not ctx.run.encoded_state and outcome.state and ctx.run.visit == job.visit:
            unit.note_state(ctx.run, outcome.state)
        job_outcomes.on_job_finished(ctx, job, outcome)
    else:
        unit.events += lifecycle.finish_job(job, outcome, unit.now)


def _still_owed(unit: UnitOfWork, unreached: list[Outcome]) -> list[Outcome]:
    """Return the outcomes whose rows are only locked, and drop those whose rows do not exist."""
    db = unit.db
    existing = workflows.sizes_of(db, {o.job.workflow_id for o in unreached if o.job.workflow_id})
    db.delete(JOBS, [o.job for o in unreached if (i := o.job.workflow_id) and i not in existing])
    # A workflow may be locked by a commit that is still in flight, whose job is not visible yet.
    locked = existing.keys() - unit.contexts.keys()
    visible = jobs.existing(db, {outcome.job.id for outcome in unreached})
    owed = [o for o in unreached if o.job.workflow_id in locked or o.job.id in visible]
    stopped = [o.job for o in unreached if o not in owed]
    limits.free_slots_of_deleted(db, stopped, unit.now)
    return owed


def record_chunk(db: Database, job: JobRecord, attempt: int, encoded: str) -> bool:
    """Add a chunk to a running job's stream. Return False if the stream is no longer wanted."""
    return db.transact(lambda: chunks.append(db, job, attempt, encoded))


def record_progress(db: Database, reports: Mapping[int, str]) -> None:
    db.transact(lambda: jobs.save_progress(db, reports), retried=False)
