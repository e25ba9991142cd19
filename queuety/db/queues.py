"""Which queues are paused, and how much is waiting on each."""

from collections.abc import Container, Sequence
from datetime import datetime

from queuety.db.backends.base import Database
from queuety.db.tables import JOBS, table_name
from queuety.statuses import Lane

READY = "queuety_job_ready"
WITHIN_TENANT = "rank_at, run_at, id"
#: The order of that index within a queue, and of the jobs at a gate.
IN_LINE = f"priority DESC, tenant, {WITHIN_TENANT}"
#: The queues that a worker serves. None stands for all of them.
Queues = Sequence[str] | None


def is_ready_sql(lane: Lane = Lane.SHARED) -> str:
    return f"ready = TRUE AND lane = '{lane}'"


def is_served(name: str, queues: Queues, on_hold: Container[str]) -> bool:
    return name not in on_hold and (queues is None or name in queues)


def paused_sql() -> str:
    return f"SELECT name FROM {table_name('Queue')} WHERE paused = TRUE"


def paused(db: Database) -> frozenset[str]:
    return frozenset(name for (name,) in db.fetch(paused_sql()))


def set_paused(db: Database, name: str, is_paused: bool) -> None:
    changes = "paused = excluded.paused"
    db.upsert(table_name("Queue"), ["name", "paused"], [(name, is_paused)], changes)


def names_with_jobs_ready(db: Database, lane: Lane = Lane.SHARED) -> list[str]:
    return db.distinct(JOBS.name, READY, "queue", is_ready_sql(lane), "ready", "lane")


def backlogs(
    db: Database, names: Sequence[str], most: int | None
) -> list[tuple[int, datetime | None]]:
    """Return, for each queue, how many jobs are ready and when the oldest of them fell due."""
    source = f"{JOBS.name} {db.index_hint(READY)} WHERE {is_ready_sql()} AND queue = %s"
    limit = "" if most is None else f"ORDER BY {IN_LINE} LIMIT {most:d}"
    # If the count stops early, the job that waits longest is likely to have the lowest priority.
    lowest = f"SELECT priority FROM {source} ORDER BY priority LIMIT 1"
    last = (
        f"(SELECT run_at FROM {source} AND priority = ({lowest}) ORDER BY tenant, rank_at LIMIT 1)"
    )
    times = ", ".join(map(db.INSTANT_AS_TEXT.format, ["MIN(run_at)", last]))
    parts = [
        f"SELECT {n}, COUNT(*), {times} FROM (SELECT run_at FROM {source} {limit}) AS found"
        for n in range(len(names))
    ]
    params = [name for name in names for _ in range(3)]
    return [
        (count, min(map(datetime.fromisoformat, filter(None, oldest)), default=None))
        for _, count, *oldest in sorted(
            db.fetch(" UNION ALL ".join(parts), params) if names else []
        )
    ]
