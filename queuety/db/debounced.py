"""Queries by which a dispatcher finds and changes the debounced jobs that are waiting."""

from collections.abc import Collection, Iterable

from queuety.db.backends.base import PRIMARY, Database, Lock
from queuety.db.records import UNSAVED, CallRecord, JobRecord
from queuety.db.tables import CALLS, JOBS
from queuety.statuses import JobStatus

_IS_WAITING = f"status = '{JobStatus.PENDING}' AND worker_id IS NULL"


def waiting_ids(db: Database, job_ids: Collection[int]) -> Collection[int]:
    """Return the ids of those jobs that are pending, and that no process may be running."""
    return db.ids(JOBS, PRIMARY, f"id {db.among(job_ids)} AND {_IS_WAITING}") if job_ids else []


def lock_waiting(db: Database, job_ids: Collection[int]) -> list[JobRecord]:
    """Lock those of the jobs that are waiting, and skip any that is locked already."""
    # MariaDB would keep the lock on a lone id even if its row did not match, so there are two.
    where = f"id {db.among([UNSAVED, *job_ids])} AND {_IS_WAITING} ORDER BY id"
    return db.select(JOBS, PRIMARY, where, (), Lock.SKIP)


def replace_calls(db: Database, jobs: Iterable[JobRecord]) -> None:
    """Write the jobs' arguments, contexts and subjects, which saving a job leaves alone."""
    unknown = [object()] * 4
    calls = [
        CallRecord(j.id, j.arguments, j.context, j.subject_type, j.subject_id, (j.id, *unknown))
        for j in jobs
    ]
    db.save(CALLS, calls)
