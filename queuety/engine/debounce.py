"""Merging dispatches into debounced jobs, and cancelling the jobs that have been superseded.

A key's `UniqueKey` row names its latest job. Dispatchers lock that row, which puts them in order.
Workers only read it, and skip a waiting job that a dispatcher has locked, so they never wait.
"""

import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from queuety.db import Database, debounced, unique_keys
from queuety.db.backends.base import Lock
from queuety.db.records import JobRecord
from queuety.engine.unit_of_work import UnitOfWork
from queuety.jobs import debounce
from queuety.statuses import JobStatus

#: Seconds between a dispatcher's attempts to lock a job that another transaction holds.
LOCK_PAUSES = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.128)


class _NotAllLocked(Exception):
    pass


def merge_into_waiting(db: Database, dispatched: Mapping[str, JobRecord]) -> dict[str, int]:
    """Lock keys, and merge each key's dispatch into its job if that has not started.

    Return the ids of those jobs by key. The caller must insert a job for each of the other keys.
    """
    latest = unique_keys.lock_latest(db, dispatched)
    if not (waiting := _lock_waiting(db, latest.values())):
        return {}
    unit, merged = UnitOfWork(db), {}
    for job in waiting:
        unit.jobs[job.id], digest = job, job.unique_digest or ""
        if debounce.has_started(job):
            unit.events += debounce.supersede(job, unit.now)
        else:
            debounce.merge(job, dispatched[digest], unit.now)
            merged[digest] = job
    debounced.replace_calls(db, merged.values())
    _write(unit)
    return {digest: job.id for digest, job in merged.items()}


def _lock_waiting(db: Database, job_ids: Collection[int]) -> list[JobRecord]:
    """Lock those of the jobs that are pending and unclaimed, and keep no lock on any other.

    A lock on a running job would hold up its outcome until the caller's transaction ends. MariaDB
    keeps any lock that it has waited for, so this polls. PostgreSQL keeps the lock on a row that
    was claimed during the statement, so this rolls back to a savepoint.

    A job that stays locked is left out. It gets a successor, and so no dispatch is lost.
    """
    pauses = iter(LOCK_PAUSES)
    while wanted := debounced.waiting_ids(db, job_ids):
        with suppress(_NotAllLocked), db.transaction():
            if len(locked := debounced.lock_waiting(db, wanted)) < len(wanted):
                raise _NotAllLocked
            return locked
        if pause := next(pauses, None):
            time.sleep(pause)
        else:
            job_ids = [job.id for job in locked]
    return []


def cancel_superseded(unit: UnitOfWork, locked: Iterable[JobRecord]) -> None:
    """Cancel those of the pending jobs that are debounced and no longer the latest of their key."""
    pending = [j for j in locked if j.status is JobStatus.PENDING and debounce.is_debounced(j)]
    if not pending:
        return
    # A key has no row if its latest job has been pruned, which supersedes the others all the same.
    latest = unique_keys.latest(unit.db, {job.unique_digest or "" for job in pending}, Lock.NONE)
    for job in pending:
        if latest.get(job.unique_digest or "") != job.id:
            unit.jobs[job.id] = job
            unit.events += debounce.supersede(job, unit.now)


def without_superseded(db: Database, ready: list[JobRecord]) -> list[JobRecord]:
    """Cancel the superseded jobs among those about to be claimed, and return the others.

    Only this check is certain. The job has its key's slot, so any later job that has run is seen.
    """
    if not (keyed := [job for job in ready if job.unique_digest]):
        return ready
    cancel_superseded(unit := UnitOfWork(db), keyed)
    if unit.jobs:
        _write(unit)
    return [job for job in ready if job.id not in unit.jobs]


def _write(unit: UnitOfWork) -> None:
    unit.write()
    if unit.events and not unit.db.commits_by_hand:
        unit.db.after_commit(unit.publish)
