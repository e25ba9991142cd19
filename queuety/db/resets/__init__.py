"""Each database's way to undo what a job has done to a session."""

from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from queuety.db.resets.base import Reset
from queuety.db.resets.mysql import MySQLReset
from queuety.db.resets.sqlite import SQLiteReset

__all__ = ["Reset", "reset_for"]


def reset_for(connection: BaseDatabaseWrapper, driver: Any) -> Reset:
    """Start to watch a driver's connection, which Django is about to set up."""
    # A backend with a `close` of its own, as in django-tenants, remembers things about its session.
    if not type(connection).close.__module__.startswith("django.db."):
        return Reset(connection, driver)
    if connection.Database.__name__ == "psycopg":  # type: ignore[attr-defined]
        from queuety.db.resets.postgresql import PostgreSQLReset

        return PostgreSQLReset.of(connection, driver)
    kinds = {"mysql": MySQLReset, "sqlite": SQLiteReset}
    return kinds.get(connection.vendor, Reset)(connection, driver)
