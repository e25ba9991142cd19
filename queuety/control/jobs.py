"""The public functions that change jobs and queues. They work in the caller's transaction."""

from collections.abc import Callable, Iterable
from datetime import datetime

from queuety.db import Database, database, jobs, queues, unique_keys
from queuety.db.backends.base import Lock
from queuety.db.records import EventRecord, JobRecord
from queuety.engine.unit_of_work import UnitOfWork, apply, transact
from queuety.exceptions import InvalidTransition, QueuetyError
from queuety.jobs import lifecycle
from queuety.jobs.debounce import is_debounced
from queuety.make_async import make_async
from queuety.statuses import Role
from queuety.validation import at_most, no_job, valid_name
from queuety.workflows import compensation
from queuety.workflows.context import WorkflowContext


def retry_job(id: int) -> None:
    """Queue a buried job again, with fresh attempts. That includes a hook or a compensation.

    A cancelled job keeps its due time. The retry is refused if a newer job has the same unique key
    or debounce key.
    """
    db = database()
    job = _find(db, id)
    if job.role is Role.STEP:
        raise _belongs_to_its_workflow(job, "retry")
    if job.workflow_id:
        apply(job.workflow_id, lambda ctx: _retry_follower(db, ctx, job.id))
        return

    def work(unit: UnitOfWork) -> None:
        if (digest := job.unique_digest) and is_debounced(job):
            if unique_keys.lock_latest(db, [digest]).get(digest) != job.id:
                raise InvalidTransition(
                    f"Cannot retry job {job.id}: its debounce key has been dispatched again, and "
                    "its older arguments could undo the newer ones."
                )
        elif digest:
            if (holder := unique_keys.lock(db, [digest]).get(digest, job.id)) != job.id:
                raise InvalidTransition(
                    f"Cannot retry job {job.id}: job {holder} holds its unique key now."
                )
            unique_keys.hand_over(db, {digest: job.id})
        _apply(unit, job.id, lifecycle.retry)

    transact(db, work)


def _retry_follower(db: Database, ctx: WorkflowContext, job_id: int) -> None:
    compensation.retry_job(ctx, job_id)
    db.rows("Dismissal").filter(job=job_id).delete()


def retry_jobs(ids: Iterable[int]) -> dict[int, QueuetyError]:
    """Retry those of the jobs that have failed. Return a dict from each other id to its error.

    A cancelled job is left out, since it was stopped on purpose. Use `retry_job` for that job.
    """
    refusals: dict[int, QueuetyError] = {}
    for job_id in list(at_most(ids, "retry_jobs")):
        try:
            if lifecycle.is_cancelled(job := _find(database(), job_id)) and not job.workflow_id:
                raise InvalidTransition(f"Job {job.id} was cancelled. To run it, retry it alone.")
            retry_job(job_id)
        except QueuetyError as refusal:
            refusals[job_id] = refusal
    return refusals


def cancel_job(id: int) -> None:
    """Cancel a plain job, which is then buried. Use `cancel_workflow` for a workflow's job.

    If the job is running, `should_stop()` becomes true and its result is dropped.
    """
    db = database()
    if (job := _find(db, id)).workflow_id:
        raise _belongs_to_its_workflow(job, "cancel")
    transact(db, lambda unit: _apply(unit, job.id, lifecycle.cancel))


def pause_queue(name: str) -> None:
    """Start no more of a queue's jobs. They can still be dispatched, and deadlines still apply."""
    _set_paused(name, True)


def resume_queue(name: str) -> None:
    """Let workers start the jobs of a paused queue again."""
    _set_paused(name, False)


def _set_paused(name: str, paused: bool) -> None:
    db, name = database(), valid_name(name, "A queue's name")
    transact(db, lambda unit: queues.set_paused(db, name, paused))
    db.notify()


def _find(db: Database, given_id: object) -> JobRecord:
    if db.in_transaction:
        db.reserve_writing()
    return jobs.find(db, given_id)


def _apply(
    unit: UnitOfWork, job_id: int, transition: Callable[[JobRecord, datetime], list[EventRecord]]
) -> None:
    unit.lock_jobs([job_id], Lock.WAIT)
    if not (job := unit.jobs.get(job_id)):
        raise no_job(job_id)
    unit.events += transition(job, unit.now)


def _belongs_to_its_workflow(job: JobRecord, verb: str) -> InvalidTransition:
    return InvalidTransition(
        f"Cannot {verb} job {job.id} alone: it is part of workflow {job.workflow_id}. "
        f"Call queuety.{verb}_workflow({job.workflow_id})."
    )


aretry_job = make_async(retry_job)
aretry_jobs = make_async(retry_jobs)
acancel_job = make_async(cancel_job)
apause_queue = make_async(pause_queue)
aresume_queue = make_async(resume_queue)
