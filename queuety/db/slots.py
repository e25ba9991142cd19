"""Queries on limits, their slots, and the jobs that wait at their gates."""

from collections.abc import Collection
from datetime import datetime

from queuety.db.backends.base import Database, Lock
from queuety.db.lines import Lines
from queuety.db.records import JobRecord, LimitRecord, SlotRecord
from queuety.db.tables import JOBS, LIMITS, SLOTS, table_name

FREE = "queuety_slot_free"
OF_JOB = "queuety_slot_job"
GATE = "queuety_job_gate"
GATES = Lines(GATE, "gate")


def free_by(db: Database, now: datetime, count: int) -> list[SlotRecord]:
    """Lock slots that are due: the oldest, and if there are many, up to `count` of the newest.

    Otherwise one dispatch with a great many keys would hold up every other limit.
    """

    def lock(order: str, most: int) -> list[SlotRecord]:
        where = f"free_at <= %s ORDER BY free_at {order} LIMIT {most:d}"
        return db.select(SLOTS, FREE, where, [db.instant(now)], Lock.SKIP)

    if len(oldest := lock("ASC", count // 2)) < count // 2:
        return oldest
    return list({slot.id: slot for slot in oldest + lock("DESC", count)}.values())


def of_jobs(db: Database, job_ids: Collection[int]) -> list[SlotRecord]:
    """Return the jobs' slots that are still in use, or that belong to an attempt under way."""
    where = f"job_id {db.among(job_ids)} AND (free_at IS NULL OR worker_id IS NOT NULL)"
    if not job_ids:
        return []
    # The jobs are locked, so they gain no slots. Their freed slots may be deleted meanwhile.
    return db.lock_beside_deletions(SLOTS, OF_JOB, where)


def free_abandoned(db: Database, now: datetime) -> None:
    """Free the slots of deleted jobs, unless a live worker may still be running the handler."""
    source = (
        f"{SLOTS.name} slot WHERE free_at IS NULL "
        f"AND NOT EXISTS (SELECT 1 FROM {JOBS.name} job WHERE job.id = slot.job_id) "
        f"AND NOT EXISTS (SELECT 1 FROM {table_name('Worker')} w WHERE w.id = slot.worker_id)"
    )
    # A table that PostgreSQL has just rewritten can look empty to one statement, so two must agree.
    first = db.fetch_by_id("id", source)
    if abandoned := first and first.keys() & db.fetch_by_id("id", source).keys():
        sql = f"UPDATE {SLOTS.name} SET free_at = %s WHERE id {db.among(abandoned)}"
        db.execute(sql, [db.instant(now)])
        db.notify()


def miscounted_limits(db: Database) -> dict[int, int]:
    """Return the true count of each limit that does not agree with its slots."""
    counts = f"SELECT gate, COUNT(*) AS n FROM {SLOTS.name} WHERE job_id IS NOT NULL GROUP BY gate"
    return dict(
        db.fetch(
            f"SELECT l.id, COALESCE(s.n, 0) FROM {LIMITS.name} l LEFT JOIN ({counts}) s "
            "ON s.gate = l.id WHERE l.used <> COALESCE(s.n, 0)"
        )
    )


def lock_limits(db: Database, gates: Collection[int]) -> list[LimitRecord]:
    db.lock_counters(LIMITS.name, "used", gates)
    return db.get(LIMITS, gates, Lock.WAIT)


def first_waiting(db: Database, gate: int, count: int) -> list[JobRecord]:
    return GATES.first(db, gate, count, Lock.SKIP)


def with_later_tenant(db: Database, jobs: Collection[JobRecord]) -> list[int]:
    """Return the gates of those jobs behind which another tenant waits at the same priority."""
    where = "gate = %s AND priority = %s AND tenant > %s ORDER BY tenant LIMIT 1"
    source = db.source(JOBS, GATE, where)
    return db.fetch_each("gate", source, [(job.gate, job.priority, job.tenant) for job in jobs])


def with_jobs_waiting(db: Database, gates: Collection[int]) -> list[int]:
    """Return the gates at which a job waits. It reads every such job, so few should be expected."""
    source = f"{JOBS.name} {db.index_hint(GATE)} WHERE gate {db.among(gates)}"
    return [gate for (gate,) in db.fetch(f"SELECT DISTINCT gate FROM {source}")] if gates else []
