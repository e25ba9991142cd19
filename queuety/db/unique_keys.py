"""Which job is the latest to have had a unique key or a debounce key."""

from collections.abc import Collection, Mapping

from queuety.db.backends.base import PRIMARY, Database, Lock, placeholders
from queuety.db.tables import JOBS, table_name
from queuety.statuses import JobStatus


def latest(db: Database, digests: Collection[str], lock: Lock) -> dict[str, int]:
    """Return the latest job of each of these keys, whether or not it has finished."""
    source = f"{table_name('UniqueKey')} WHERE digest IN {placeholders(digests)} {db.locking(lock)}"
    return {key: job for key, job in db.fetch_many(["digest", "job_id"], source, [*digests]) if job}


def lock_latest(db: Database, digests: Collection[str]) -> dict[str, int]:
    """Lock keys and return their latest jobs, without locking those jobs."""
    db.lock_keys(table_name("UniqueKey"), digests)
    return latest(db, digests, Lock.LATEST)


def holders(db: Database, digests: Collection[str], lock: Lock = Lock.NONE) -> dict[str, int]:
    """Return the job that holds each of these keys, leaving out the keys that are free."""
    last = {job: key for key, job in latest(db, digests, lock).items()}
    if not last:
        return {}
    source = f"{JOBS.name} {db.index_hint(PRIMARY)} WHERE id {db.among(last)} {db.locking(lock)}"
    unfinished = (JobStatus.PENDING, JobStatus.PROCESSING)
    return {last[i]: i for i, now in db.fetch_by_id("status", source).items() if now in unfinished}


def lock(db: Database, digests: Collection[str]) -> dict[str, int]:
    """Lock keys and return their holders, which nobody else can replace during this transaction."""
    db.lock_keys(table_name("UniqueKey"), digests)
    return holders(db, digests, Lock.LATEST)


def hand_over(db: Database, job_ids: Mapping[str, int]) -> None:
    changes = "job_id = excluded.job_id"
    db.upsert(table_name("UniqueKey"), ["digest", "job_id"], job_ids.items(), changes)
