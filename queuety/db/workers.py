"""Who is alive, by the database's clock."""

import json
import secrets
import socket
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import timedelta

from queuety.conf import settings
from queuety.db.backends.base import Database, Lock
from queuety.db.jobs import CLAIMED, existing
from queuety.db.queues import Queues
from queuety.db.tables import JOBS, read_instant, table_name


@dataclass(frozen=True, slots=True)
class WorkerRecord:
    id: int
    pid: int
    lane: str | None = None
    queues: Queues = None


def new_id() -> int:
    """Return a random id, which is known before the worker's row exists and is never reused."""
    return secrets.randbits(62) + 1


def _table() -> str:
    return table_name("Worker")


def beat(db: Database, workers: Collection[WorkerRecord]) -> frozenset[int]:
    """Record a heartbeat, adding any missing rows. Return the workers that must restart."""
    now = db.instant(db.now())
    shared = {
        "host": socket.gethostname(),
        "must_restart": False,
        "started_at": now,
        "heartbeat_at": now,
        "timeout": settings().worker_timeout,
    }
    rows = [
        (w.id, w.pid, w.lane and str(w.lane), json.dumps(w.queues), *shared.values())
        for w in workers
    ]
    columns = ["id", "pid", "lane", "queues", *shared]
    db.upsert(_table(), columns, rows, "heartbeat_at = excluded.heartbeat_at")
    mine = f"{_table()} WHERE id {db.among(w.id for w in workers)} AND must_restart = TRUE"
    return frozenset(db.fetch_by_id("id", mine))


def save_progress(db: Database, worker_id: int, reports: Mapping[int, str]) -> None:
    """Keep the progress of a worker's atomic jobs, by their ids.

    It cannot go on their own rows. Above READ COMMITTED, a handler's transaction could not then
    update its row to record its result.
    """
    sql = f"UPDATE {_table()} SET progress = %s WHERE id = %s"
    db.execute(sql, [json.dumps(reports), worker_id])


def forget_progress(db: Database) -> None:
    """Delete the progress that workers keep for jobs that no longer exist."""
    for worker_id, text in db.fetch_by_id(
        "progress", f"{_table()} WHERE progress <> '{{}}'"
    ).items():
        reports = {int(job_id): report for job_id, report in json.loads(text).items()}
        if len(kept := {i: reports[i] for i in existing(db, reports)}) < len(reports):
            save_progress(db, worker_id, kept)


def silent(db: Database, lock: Lock = Lock.NONE) -> list[int]:
    """Return the workers that have missed their heartbeats for longer than their own timeouts."""
    now, heard = db.now(), db.INSTANT_AS_TEXT.format("heartbeat_at")

    def among(where: str, lock: Lock) -> list[int]:
        rows = db.fetch(f"SELECT id, {heard}, timeout FROM {_table()} {where} {db.locking(lock)}")
        return [i for i, at, timeout in rows if is_silent(now - read_instant(at), timeout)]

    found = among("", Lock.NONE)
    return among(f"WHERE id {db.among(found)}", lock) if found and lock is not Lock.NONE else found


def is_silent(since_heartbeat: timedelta, timeout: float | None) -> bool:
    """Return whether a heartbeat has timed out. `timeout` defaults to WORKER_TIMEOUT."""
    return since_heartbeat.total_seconds() > (timeout or settings().worker_timeout)


def remove(db: Database, worker_ids: Collection[int]) -> None:
    db.delete_ids(_table(), worker_ids)


def gone_with_jobs(db: Database) -> list[int]:
    """Return the workers that have no row, and still have jobs."""
    sql = (
        f"SELECT DISTINCT worker_id FROM {JOBS.name} {db.index_hint(CLAIMED)} "
        f"WHERE worker_id IS NOT NULL AND worker_id NOT IN (SELECT id FROM {_table()}) "
        "ORDER BY worker_id"
    )
    # A table that PostgreSQL has just rewritten can look empty to one statement, so two must agree.
    if not (first := db.fetch(sql)):
        return []
    return [worker_id for (worker_id,) in db.fetch(sql) if (worker_id,) in first]
