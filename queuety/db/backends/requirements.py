"""What queuety requires of a database server."""

from queuety.db.backends.base import Database
from queuety.db.backends.mysql import MySQL
from queuety.db.tables import JOBS


def unmet_requirement(db: Database) -> str | None:
    """Connect to the server, and return why queuety cannot work on it, or None if it can."""
    oldest = db.OLDEST_VERSION
    if isinstance(db, MySQL) and db.is_mariadb:
        oldest = max(oldest, (10, 6))  # SKIP LOCKED
    if db.connection.get_database_version() < oldest:
        return f"queuety needs {db.connection.display_name} {'.'.join(map(str, oldest))} or later."
    return _unmet_by_mysql(db) if isinstance(db, MySQL) else None


def _unmet_by_mysql(db: MySQL) -> str | None:
    # These are the session's values, so that a project's `init_command` counts.
    [(logs_statements, default_engine, table_engine)] = db.fetch(
        "SELECT @@log_bin AND @@sql_log_bin AND @@binlog_format = 'STATEMENT', "
        "@@default_storage_engine, (SELECT engine FROM information_schema.tables "
        "WHERE table_schema = DATABASE() AND table_name = %s)",
        [JOBS.name],
    )
    if logs_statements:
        return (
            f"The database {db.alias!r} has binlog_format=STATEMENT, with which InnoDB refuses "
            "writes at READ COMMITTED, the isolation level that queuety uses. "
            "Set binlog_format to MIXED or ROW."
        )
    if (engine := table_engine or default_engine) != "InnoDB":
        remedy = "Convert its tables" if table_engine else "Set default_storage_engine"
        return (
            f"queuety needs InnoDB's transactions and row locks, but the database {db.alias!r} "
            f"uses {engine}. {remedy} to InnoDB."
        )
    return None
