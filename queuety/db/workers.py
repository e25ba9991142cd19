"""Who is alive, by the database's clock."""

import secrets
import socket
from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta

from queuety import clock
from queuety.conf import settings
from queuety.db import slots
from queuety.db.base import Database, Lock
from queuety.db.jobs import CLAIMED
from queuety.db.tables import JOBS, table_name


@dataclass(frozen=True, slots=True)
class WorkerRecord:
    id: int
    pid: int


def new_id() -> int:
    """Random, so that it is known before the worker's row exists, and is never reused."""
    return secrets.randbits(62) + 1


def _table() -> str:
    return table_name("Worker")


def beat(db: Database, workers: Collection[WorkerRecord]) -> None:
    """Record that the workers are alive, registering those that are new or were given up."""
    if not workers:
        return
    with db.transaction():
        now = db.instant(db.now())
        ids = db.among(worker.id for worker in workers)
        db.execute(f"UPDATE {_table()} SET heartbeat_at = %s WHERE id {ids}", [now])
        known = {
            worker_id for (worker_id,) in db.fetch(f"SELECT id FROM {_table()} WHERE id {ids}")
        }
        for worker in workers:
            if worker.id not in known:
                db.execute(
                    f"INSERT INTO {_table()} (id, host, pid, heartbeat_at) VALUES (%s, %s, %s, %s)",
                    [worker.id, socket.gethostname(), worker.pid, now],
                )


def silent(db: Database, lock: Lock = Lock.NONE) -> list[int]:
    cutoff = db.now() - timedelta(seconds=settings().worker_timeout)
    sql = f"SELECT id FROM {_table()} WHERE heartbeat_at < %s {db.locking(lock)}"
    return [worker_id for (worker_id,) in db.fetch(sql, [db.instant(cutoff)])]


def remove(db: Database, worker_ids: Collection[int]) -> None:
    if worker_ids:
        slots.free_abandoned(db, worker_ids, clock.now())
        db.delete_ids(_table(), worker_ids)


def gone_with_jobs(db: Database) -> list[int]:
    """Workers that have no row, and still have jobs."""
    rows = db.fetch(
        f"SELECT DISTINCT worker_id FROM {JOBS.name} {db.index_hint(CLAIMED)} "
        f"WHERE worker_id IS NOT NULL AND worker_id NOT IN (SELECT id FROM {_table()}) "
        "ORDER BY worker_id"
    )
    return [worker_id for (worker_id,) in rows]
