"""Which queues are paused."""

from queuety.db.base import Database
from queuety.db.tables import table_name


def paused_sql() -> str:
    return f"SELECT name FROM {table_name('Queue')} WHERE paused = TRUE"


def paused(db: Database) -> frozenset[str]:
    return frozenset(name for (name,) in db.fetch(paused_sql()))


def set_paused(db: Database, name: str, is_paused: bool) -> None:
    changes = "paused = excluded.paused"
    db.upsert(table_name("Queue"), ["name", "paused"], [(name, is_paused)], changes)
