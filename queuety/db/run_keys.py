"""The keys of runs: the idempotency keys of dispatches and of signals, and unique keys."""

from queuety.db import workflows
from queuety.db.backends.base import Database, Lock
from queuety.db.tables import table_name
from queuety.statuses import ENDED, KeyKind
from queuety.text import digest_of

_COLUMNS = ["digest", "text", "workflow_id", "kind"]


def holder(db: Database, digest: str, lock: Lock = Lock.NONE) -> int | None:
    """Return the latest run to have had a key."""
    sql = f"SELECT workflow_id FROM {table_name('IdempotencyKey')} WHERE digest = %s"
    rows = db.fetch(f"{sql} {db.locking(lock)}", [digest])
    return rows[0][0] if rows else None


def take(db: Database, digest: str, text: str, workflow_id: int, kind: str | None = None) -> None:
    """Give an idempotency key to a workflow, or raise IntegrityError if another has it."""
    sql = f"INSERT INTO {table_name('IdempotencyKey')} ({', '.join(_COLUMNS)})"
    with db.inserting_key(digest):
        db.execute(f"{sql} VALUES (%s, %s, %s, %s)", [digest, text, workflow_id, kind])


def take_for_signal(db: Database, workflow_id: int, key: str) -> bool:
    """Note that a locked run has had a signal with this key. Return False if it had before."""
    if holder(db, digest := digest_of(workflow_id, key), Lock.LATEST):
        return False
    take(db, digest, key, workflow_id, KeyKind.SIGNAL.value)
    return True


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
