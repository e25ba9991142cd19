"""What an operator can do to a job. The engine checks again, as it locks rows in its own order."""

from collections.abc import Collection

import queuety
from queuety.db import database, dismissals
from queuety.db.backends.base import Lock
from queuety.db.records import FUNCTION_HANDLER
from queuety.db.tables import JOBS
from queuety.engine.unit_of_work import UnitOfWork, transact
from queuety.models import Job
from queuety.operations.audit import note_action
from queuety.operations.base import Refused, Target
from queuety.reports import listing
from queuety.statuses import DISMISSIBLE, Cancellation, JobStatus, Role

JOB = Target(Job, lambda key, lock: listing.find_job(key))

_DISMISSED = "it has been dismissed or retried already"


def _if_not_buried(job: Job) -> str | None:
    return None if job.status == JobStatus.BURIED else f"its status is {listing.place_of(job)}"


def _if_not_its_own(job: Job) -> str | None:
    if job.role == Role.STEP:
        return "it is a step, so its workflow must be retried instead"
    if job.error_message == Cancellation.SUPERSEDED:
        return "its debounce key has been dispatched again"
    return "its workflow has gone on without it" if job.handler == FUNCTION_HANDLER else None


def _if_set_aside(job: Job) -> str | None:
    if listing.is_dismissed(job):
        return "it was dismissed, so retry it alone"
    return "it was cancelled, so retry it alone" if listing.place_of(job) == "cancelled" else None


def _if_not_reported(job: Job) -> str | None:
    if job.role not in DISMISSIBLE:
        return "it is not a hook or a compensation"
    return _DISMISSED if listing.is_dismissed(job) else None


def _if_not_cancellable(job: Job) -> str | None:
    if job.finished_at:
        return f"its status is {listing.place_of(job)}"
    return None if job.role == Role.JOB else "it is part of a workflow, so cancel that instead"


@JOB.operation("retried", _if_not_buried, _if_not_its_own, in_bulk=[_if_set_aside])
def retry(job: Job) -> None:
    """Queue buried jobs again. If a job cannot be retried, the others still are."""
    queuety.retry_job(job.pk)


@JOB.operation("dismissed", _if_not_reported, _if_not_buried)
def dismiss(job: Job) -> None:
    """Stop reporting failed hooks and compensations. A refusal does not stop the others."""
    if not dismiss_failures([job.pk]):
        raise Refused(_DISMISSED)


def dismiss_failures(ids: Collection[int], note: str = "") -> list[int]:
    """Dismiss what can be dismissed of these jobs, log any note for each, and return their ids."""
    db = database()

    def work(unit: UnitOfWork) -> list[int]:
        locked = db.get(JOBS, ids, Lock.WAIT)
        failed = dismissals.reported_among(db, ids) if locked else set()
        dismissals.add(db, dismissed := [job for job in locked if job.id in failed])
        note_action(note, [(job.workflow_id, job.id) for job in dismissed if note])
        return [job.id for job in dismissed]

    return transact(db, work)


@JOB.operation("cancelled", _if_not_cancellable)
def cancel(job: Job) -> None:
    """Bury a job that has not finished."""
    queuety.cancel_job(job.pk)
