"""Set-based SQL statements on queuety's tables, for each supported database.

Locks are taken in one order: workflows by id, unique keys, jobs, then slots. Whoever locks a
workflow's job without the workflow (a claim, a retry falling due, an admission) skips locked rows.
Only admission and `recount_limits` lock limits, by id, and they wait for no other kind of row. So
a work cycle never admits, and an admission claims only jobs that need no other lock.
"""

from django.db import connections, router

from queuety.db.backends.base import Database
from queuety.db.backends.mysql import MySQL
from queuety.db.backends.postgresql import PostgreSQL
from queuety.db.backends.sqlite import SQLite
from queuety.db.tables import WORKFLOWS
from queuety.exceptions import InvalidContext

__all__ = ["BEFORE_USE", "VENDORS", "Database", "database", "dedicated_database"]

VENDORS: dict[str, type[Database]] = {"postgresql": PostgreSQL, "sqlite": SQLite, "mysql": MySQL}
#: An attribute of the connections that handlers use. It replaces a connection that has been lost.
BEFORE_USE = "queuety_before_use"


def database(alias: str | None = None) -> Database:
    """Return this thread's connection to the database that queuety writes to and reads from."""
    connection = connections[alias or router.db_for_write(WORKFLOWS.model)]
    if connection.vendor not in VENDORS:
        raise InvalidContext(
            f"queuety needs SQLite, PostgreSQL, MySQL or MariaDB, but the database "
            f"{connection.alias!r} is {connection.display_name}."
        )
    if before_use := vars(connection).get(BEFORE_USE):
        before_use()
    return VENDORS[connection.vendor](connection)


def dedicated_database(alias: str | None = None, *, urgent: bool = False) -> Database:
    """Give this thread, which must run no user code, a connection set up for the engine."""
    shared = database(alias)
    connection = type(shared.connection)(shared.dedicated_settings(), shared.alias)
    connections[shared.alias] = connection
    return type(shared)(connection, dedicated=True, urgent=urgent)
