"""Queries on what a workflow or a job is doing now. They take no lock."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from queuety.db.backends.base import PRIMARY, Database
from queuety.db.jobs import OF_WORKFLOW
from queuety.db.records import JobRecord
from queuety.db.tables import JOBS, JOINS, WAITS, Table, read_instant, table_name
from queuety.statuses import JobStatus, Role

#: The search for a fan-out's busy job starts among this many of the items that were queued last.
NEWEST_ITEMS = 1000


@dataclass(frozen=True, slots=True)
class JoinCounts:
    total: int
    queued: int
    succeeded: int
    failed: int


@dataclass(frozen=True, slots=True)
class SavedProgress:
    """What a job's row and its worker's row hold about the job's progress."""

    job_id: int
    options: str
    on_job: str | None
    on_worker: str | None


class Heartbeat(NamedTuple):
    worker_id: int
    host: str
    pid: int
    lane: str | None
    queues: str
    timeout: float | None
    must_restart: bool
    started_at: datetime
    age: timedelta


def unfinished(db: Database, table: Table[Any], ids: Collection[int]) -> set[int]:
    """Return the ids of those workflows, or those jobs, that exist and have not ended."""
    among, params = db.among_bound(ids)
    return set(db.ids(table, PRIMARY, f"id {among} AND finished_at IS NULL", params))


def join_counts(db: Database, workflow_id: int) -> JoinCounts | None:
    source = db.source(JOINS, "queuety_join_workflow", "workflow_id = %s")
    found = db.fetch(f"SELECT total, queued, succeeded, failed FROM {source}", [workflow_id])
    return JoinCounts(*found[0]) if found else None


def busy_job(
    db: Database, workflow_id: int, visit: int, join: JoinCounts | None
) -> JobRecord | None:
    """Return an unfinished job of a visit, and prefer one that is running.

    A large fan-out is searched from its start only if all of its newest items have finished.
    """
    where = f"workflow_id = %s AND visit = %s AND role = '{Role.STEP}' AND finished_at IS NULL"
    running_first = "ORDER BY worker_id IS NULL, id LIMIT 1"
    searches = [running_first]
    if join and join.queued > NEWEST_ITEMS:
        newest = f"AND item >= {join.queued - NEWEST_ITEMS:d} {running_first}"
        searches = [newest, "ORDER BY item LIMIT 1"]
    for search in searches:
        for job in db.select(JOBS, OF_WORKFLOW, f"{where} {search}", [workflow_id, visit]):
            return job
    return None


def awaited_ids(db: Database, workflow_id: int, visit: int, most: int) -> list[int]:
    """Return the first few of the workflows that a visit waits for."""
    where = f"workflow_id = %s AND visit = %s ORDER BY id LIMIT {most:d}"
    source = db.source(WAITS, "queuety_wait_workflow", where)
    return [target for (target,) in db.fetch_many(["target_id"], source, [workflow_id, visit])]


def progress_of_job(db: Database, job_id: int) -> list[SavedProgress]:
    return _saved_progress(db, PRIMARY, "id = %s", [job_id])


def progress_of_visit(db: Database, workflow_id: int, visit: int) -> list[SavedProgress]:
    """Return the progress of a visit's jobs, apart from the items of a fan-out."""
    where = "workflow_id = %s AND visit = %s AND item IS NULL"
    return _saved_progress(db, OF_WORKFLOW, where, [workflow_id, visit])


def _saved_progress(db: Database, index: str, where: str, params: list[int]) -> list[SavedProgress]:
    on_worker = f"SELECT progress FROM {table_name('Worker')} holder WHERE holder.id = worker_id"
    source = db.source(JOBS, index, f"{where} AND status <> '{JobStatus.COMPLETED}'")
    found = db.fetch(f"SELECT id, options, progress, ({on_worker}) FROM {source}", params)
    return [SavedProgress(*row) for row in found]


def heartbeats(db: Database) -> list[Heartbeat]:
    """Return each worker process, with the age of its heartbeat by the database's clock."""
    times = ", ".join(map(db.INSTANT_AS_TEXT.format, ["started_at", "heartbeat_at", db.NOW]))
    found = db.fetch(
        f"SELECT id, host, pid, lane, queues, timeout, must_restart, {times} "
        f"FROM {table_name('Worker')} ORDER BY host, pid"
    )
    beats = []
    for *columns, must_restart, started_at, heard_at, now in found:
        age = read_instant(now) - read_instant(heard_at)
        beats.append(Heartbeat._make([*columns, bool(must_restart), read_instant(started_at), age]))
    return beats
