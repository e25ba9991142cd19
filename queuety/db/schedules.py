"""Finding the schedules that are due, and saving their progress, many to a statement."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from django.db.models import Q, QuerySet
from django.db.models.functions import Left

from queuety.db.backends.base import Database, Lock
from queuety.db.tables import JOBS, WORKFLOWS, read_instant, table_name
from queuety.text import TENANT_SEPARATOR

if TYPE_CHECKING:
    from queuety.models import Schedule

#: The columns that a tick may change.
_PROGRESS = (
    "rules",
    "done_until",
    "next_at",
    "buffered",
    "problem",
    "last_run_at",
    "last_job_id",
    "last_workflow_id",
)


@dataclass(frozen=True, slots=True)
class Pending:
    """What the indexes say about all schedules."""

    next_at: datetime | None
    any_buffered: bool

    @property
    def is_empty(self) -> bool:
        return not (self.next_at or self.any_buffered)


def key_of(name: str, tenant: str) -> str:
    return f"{name}{TENANT_SEPARATOR}{tenant}" if tenant else name


def tenant_in(key: str) -> str:
    return key.partition(TENANT_SEPARATOR)[2]


def named(db: Database, name: str) -> QuerySet[Any]:
    """Return the schedules of all tenants that have this name, and the one with no tenant."""
    prefix = name + TENANT_SEPARATOR
    # SQLite's LIKE ignores case, so the prefix is also compared exactly.
    found: QuerySet[Any] = db.rows("Schedule").annotate(prefix=Left("key", len(prefix)))
    return found.filter(Q(key=name) | Q(key__startswith=prefix, prefix=prefix))


def poll(db: Database) -> Pending:
    """Read the first entry of each index, so that the cost does not grow with the table."""
    next_at = db.INSTANT_AS_TEXT.format("next_at")
    [(first, buffered)] = db.fetch(
        f"SELECT (SELECT {next_at} FROM {_by(db, 'next')} WHERE next_at IS NOT NULL "
        f"ORDER BY next_at LIMIT 1), (SELECT 1 FROM {_by(db, 'buffered')} "
        "WHERE buffered IS NOT NULL ORDER BY buffered LIMIT 1)"
    )
    return Pending(first and read_instant(first), bool(buffered))


def due(db: Database, by: datetime, limit: int) -> list[str]:
    """Return the keys that have been due for longest, passing over rows that others have locked."""
    rows = db.fetch(
        f"SELECT name FROM {_by(db, 'next')} WHERE next_at <= %s ORDER BY next_at "
        f"LIMIT {limit} {db.locking(Lock.SKIP)}",
        [db.instant(by)],
    )
    return [key for (key,) in rows]


def released(db: Database, limit: int) -> list[str]:
    """Return the keys of the schedules whose buffered tick no longer has a run to wait for."""
    has_ended = "NOT EXISTS (SELECT 1 FROM {} run WHERE run.id = {} AND run.finished_at IS NULL)"
    rows = db.fetch(
        f"SELECT name FROM {_by(db, 'buffered')} WHERE buffered IS NOT NULL "
        f"AND {has_ended.format(JOBS.name, 'last_job_id')} "
        f"AND {has_ended.format(WORKFLOWS.name, 'last_workflow_id')} "
        f"LIMIT {limit} {db.locking(Lock.SKIP)}"
    )
    return [key for (key,) in rows]


def create_or_lock(db: Database, key: str, now: datetime) -> None:
    new = (key, False, "{}", db.instant(now))
    db.upsert(table_name("Schedule"), ["name", "paused", "rules", "done_until"], [new])


def save_progress(db: Database, rows: Iterable["Schedule"]) -> None:
    """Save locked rows. An upsert is the one bulk update that is quick on every database."""

    def written(value: object) -> object:
        return db.instant(value) if isinstance(value, datetime) else value

    db.upsert(
        table_name("Schedule"),
        ["name", "paused", *_PROGRESS],
        [(row.key, row.paused, *(written(getattr(row, c)) for c in _PROGRESS)) for row in rows],
        ", ".join(f"{column} = excluded.{column}" for column in _PROGRESS),
    )


def _by(db: Database, index: str) -> str:
    return f"{table_name('Schedule')} {db.index_hint(f'queuety_schedule_{index}')}"
