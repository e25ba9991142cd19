"""Queries on published events, and on the waits for them."""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from queuety.batched import batched
from queuety.db.backends.base import Database, Lock, placeholders
from queuety.db.records import UNSAVED, EventWaitRecord, Row
from queuety.db.tables import EVENT_WAITS, table_name
from queuety.db.workflows import BATCH_ROWS


class Published(NamedTuple):
    at: datetime
    encoded_data: str


def insert(db: Database, digest: str, key: str, labels: Row, at: datetime, data: str) -> None:
    """Store an event and the row that announces it, or raise IntegrityError if it exists."""
    row = (digest, key, *labels, db.instant(at), data)
    db.execute(
        f"INSERT INTO {table_name('PublishedEvent')} (digest, text, tenant, subject_type, "
        f"subject_id, published_at, encoded_data) VALUES {placeholders(row)}",
        row,
    )
    db.insert(EVENT_WAITS, [EventWaitRecord(UNSAVED, None, digest, is_told=True)], ids=False)


def find(db: Database, digests: Collection[str], *, with_data: bool = True) -> dict[str, Published]:
    """Read events. This takes no lock, since one on a missing key would hold up its publisher."""
    at, found = db.INSTANT_AS_TEXT.format("published_at"), dict[str, Published]()
    for some in batched(list(digests), BATCH_ROWS):
        source = f"{table_name('PublishedEvent')} WHERE digest IN {placeholders(some)}"
        rows = db.fetch_many(["digest", at, "encoded_data" if with_data else "''"], source, some)
        found |= {key: Published(datetime.fromisoformat(at), data) for key, at, data in rows}
    return found


def set_time(db: Database, digest: str, at: datetime) -> None:
    """Change when an event was published, unless another transaction has locked it."""
    table = table_name("PublishedEvent")
    if db.fetch(f"SELECT 1 FROM {table} WHERE digest = %s {db.locking(Lock.SKIP)}", [digest]):
        sql = f"UPDATE {table} SET published_at = %s WHERE digest = %s"
        db.execute(sql, [db.instant(at), digest])


def waits_of(db: Database, workflow_ids: Collection[int]) -> list[EventWaitRecord]:
    where = f"workflow_id {db.among(workflow_ids)}"
    return db.select(EVENT_WAITS, "queuety_eventwait_workflow", where, (), Lock.LATEST)


def due_waits(db: Database, after: int) -> list[EventWaitRecord]:
    where = f"due = TRUE AND id > %s ORDER BY id LIMIT {BATCH_ROWS // 2}"
    return db.select(EVENT_WAITS, "queuety_eventwait_due", where, [after])


def untold_waits(db: Database, digests: Collection[str]) -> list[EventWaitRecord]:
    """Return a batch of the waits for these events. Each event gets an equal share of it."""
    where = f"digest = %s AND is_told = FALSE LIMIT {BATCH_ROWS // (len(digests) or 1)}"
    groups = [(digest,) for digest in digests]
    return db.select_each(EVENT_WAITS, "queuety_eventwait_digest", where, groups, Lock.NONE)


def delete_old(db: Database, by: datetime, *, dry_run: bool) -> int:
    """Delete some old events that no run waits for, or count them all. Return how many."""
    table = table_name("PublishedEvent")
    source = (
        f"{table} {db.index_hint('queuety_published_at')} WHERE published_at <= %s AND NOT EXISTS "
        f"(SELECT 1 FROM {EVENT_WAITS.name} waiter WHERE waiter.digest = {table}.digest)"
    )
    if dry_run:
        return int(db.fetch(f"SELECT COUNT(*) FROM {source}", [db.instant(by)])[0][0])
    source += f" ORDER BY published_at LIMIT {BATCH_ROWS} {db.locking(Lock.SKIP)}"
    if old := [digest for (digest,) in db.fetch_many(["digest"], source, [db.instant(by)])]:
        db.execute(f"DELETE FROM {table} WHERE digest IN {placeholders(old)}", old)
    return len(old)
