"""Writing jobs that belong to no workflow, through the caller's connection."""

from collections.abc import Sequence
from datetime import datetime

from queuety.db import Database, database, unique_keys
from queuety.db.records import UNSAVED, JobRecord
from queuety.db.tables import JOBS
from queuety.jobs import admission, outcomes
from queuety.statuses import Lane, Role

KEYS_AT_ONCE = 250


def new_job(
    handler: str, options: str, queue: str, priority: int, now: datetime, arguments: str
) -> JobRecord:
    job = JobRecord(
        UNSAVED, None, 0, "", Role.JOB, Lane.SHARED, handler, options, queue, priority, now, now
    )
    job.arguments = arguments
    return job


def dispatch(jobs: Sequence[JobRecord]) -> list[int]:
    """All or none. Returns their ids, or those of the jobs that hold their unique keys."""
    if not jobs:
        return []
    db = database()
    for job in jobs:
        if job.limits or job.run_at > job.created_at:
            outcomes.enqueue(job, job.created_at)
    if len(jobs) == 1 and not (jobs[0].limits or jobs[0].unique_digest):
        return _insert(db, jobs)  # One statement is atomic by itself.
    write = _insert_unless_held if any(job.unique_digest for job in jobs) else _insert
    return db.transact(lambda: write(db, jobs), own=True)


def _insert(db: Database, jobs: Sequence[JobRecord]) -> list[int]:
    if jobs:
        db.insert(JOBS, jobs)
        admission.keep_slots_in_step(db, jobs, jobs[0].created_at)
        db.notify()
    return [job.id for job in jobs]


def _insert_unless_held(db: Database, jobs: Sequence[JobRecord]) -> list[int]:
    firsts = {job.unique_digest: job for job in reversed(jobs) if job.unique_digest}
    digests, holders = sorted(firsts), dict[str, int]()
    for start in range(0, len(digests), KEYS_AT_ONCE):
        some = digests[start : start + KEYS_AT_ONCE]
        # First without a lock, so that callers who only find the holder do not wait in turn.
        holders |= unique_keys.holders(db, some)
        if free := [digest for digest in some if digest not in holders]:
            holders |= unique_keys.lock(db, free)
    taken = {digest: job for digest, job in firsts.items() if digest not in holders}
    _insert(db, [j for j in jobs if not j.unique_digest or taken.get(j.unique_digest) is j])
    unique_keys.hand_over(db, new_holders := {digest: job.id for digest, job in taken.items()})
    holders |= new_holders
    return [holders[job.unique_digest] if job.unique_digest else job.id for job in jobs]
