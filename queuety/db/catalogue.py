"""What dispatch looks up by digest: definitions and idempotency keys."""

from queuety.db.base import Database, Lock
from queuety.db.tables import table_name

CHEAP_TO_SEND = 8000


def definition_content(db: Database, digest: str) -> str | None:
    sql = f"SELECT content FROM {table_name('Definition')} WHERE digest = %s LIMIT 1"
    rows = db.fetch(sql, [digest]) or db.fetch(f"{sql} {db.locking(Lock.LATEST)}", [digest])
    return rows[0][0] if rows else None


def keep_definition(db: Database, digest: str, content: str) -> None:
    """Looks every time, since a rollback or a test's flush may have removed the row."""
    table = table_name("Definition")
    stored = f"SELECT 1 FROM {table} WHERE digest = %s LIMIT 1"
    if db.DEFERS_WRITES and len(content) <= CHEAP_TO_SEND:
        sql = f"INSERT INTO {table} (digest, content) SELECT %s, %s WHERE NOT EXISTS ({stored})"
        db.execute(sql, [digest, content, digest])
    elif not db.fetch(stored, [digest]):
        db.execute(f"INSERT INTO {table} (digest, content) VALUES (%s, %s)", [digest, content])


def key_holder(db: Database, digest: str, lock: Lock = Lock.NONE) -> int | None:
    sql = f"SELECT workflow_id FROM {table_name('IdempotencyKey')} WHERE digest = %s"
    rows = db.fetch(f"{sql} {db.locking(lock)}", [digest])
    return rows[0][0] if rows else None


def take_key(db: Database, digest: str, text: str, workflow_id: int) -> None:
    """Raises IntegrityError if another workflow has the key."""
    with db.inserting_key(digest):
        db.execute(
            f"INSERT INTO {table_name('IdempotencyKey')} (digest, text, workflow_id) "
            "VALUES (%s, %s, %s)",
            [digest, text, workflow_id],
        )
