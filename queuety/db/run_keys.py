"""The keys of runs: the idempotency keys of dispatches and of signals, and unique keys."""

from datetime import datetime
from itertools import chain

from queuety.batched import batched
from queuety.db import workflows
from queuety.db.backends.base import Database, Lock, placeholders
from queuety.db.tables import table_name
from queuety.statuses import ENDED, KeyKind
from queuety.text import digest_of

_COLUMNS = ["digest", "text", "workflow_id", "kind"]


def holder(db: Database, digest: str, lock: Lock = Lock.NONE) -> int | None:
    """Return the latest run to have had a key."""
    sql = f"SELECT workflow_id FROM {table_name('IdempotencyKey')} WHERE digest = %s"
    rows = db.fetch(f"{sql} {db.locking(lock)}", [digest])
    return rows[0][0] if rows else None


def take(
    db: Database, digest: str, text: str, workflow_id: int, sent_at: datetime | None = None
) -> None:
    """Give a workflow the key of its dispatch or of a signal, or raise IntegrityError."""
    sql = f"INSERT INTO {table_name('IdempotencyKey')} ({', '.join(_COLUMNS)}, sent_at)"
    signal = (KeyKind.SIGNAL.value, db.instant(sent_at)) if sent_at else (None, None)
    with db.inserting_key(digest):
        db.execute(f"{sql} VALUES (%s, %s, %s, %s, %s)", [digest, text, workflow_id, *signal])


def take_for_signal(db: Database, workflow_id: int, key: str, now: datetime) -> bool:
    """Note that a locked run has had a signal with this key. Return False if it had before."""
    if holder(db, digest := digest_of(workflow_id, key), Lock.LATEST):
        return False
    take(db, digest, key, workflow_id, now)
    return True


def forget_signals(db: Database, workflow_id: int, by: datetime) -> None:
    """Delete the keys of the signals that a locked run had been sent by this time."""
    table = table_name("IdempotencyKey")
    old = f"SELECT digest FROM {table} WHERE workflow_id = %s AND sent_at <= %s"
    for some in batched(db.fetch(old, [workflow_id, db.instant(by)]), db.ROWS_PER_STATEMENT):
        db.execute(f"DELETE FROM {table} WHERE digest IN {placeholders(some)}", [*chain(*some)])


def unfinished_holder(db: Database, digest: str, lock: Lock = Lock.NONE) -> int | None:
    """Return the run that has a unique key. Its end frees the key, so no worker writes here."""
    found = workflows.outcomes_of(db, [i] if (i := holder(db, digest, lock)) else [], lock)
    return next((i for i, outcome in found.items() if outcome.status not in ENDED), None)


def lock_unique(db: Database, digest: str, text: str) -> int | None:
    """Lock a unique key, and return the run that has it. If none has, call `hand_over` next."""
    with db.inserting_key(digest):
        db.upsert(table_name("IdempotencyKey"), _COLUMNS, [(digest, text, 0, KeyKind.UNIQUE.value)])
    return unfinished_holder(db, digest, Lock.LATEST)


def hand_over(db: Database, digest: str, workflow_id: int) -> None:
    sql = f"UPDATE {table_name('IdempotencyKey')} SET workflow_id = %s WHERE digest = %s"
    db.execute(sql, [workflow_id, digest])
