"""What a handler's statements and connections mean for the database session that they use."""

import os
import re

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from queuety.db.django_compat import pools

_WRITES = ("insert", "update", "delete", "replace", "merge")
_READS = ("select", "with", "(")
_TRANSACTION_CONTROL = ("savepoint", "release", "rollback", "commit")
#: Ways for a read or a write to leave something behind: a setting, a lock, a variable or a table.
_SIDE_EFFECTS = ("set_config", "advisory_lock", "get_lock", ":=", "into @", "into temp", ";")
_FUNCTION_AS_TABLE = re.compile(r"from [\w.]+\(")
_SERVER_IS_FULL = re.compile(
    "too many (clients|connections)|remaining connection slots|max_(user_connections|client_conn)",
    re.IGNORECASE,
)


class EngineSQL(str):
    """Marks a statement of queuety's own, which is known to leave the session as it was."""

    __slots__ = ()


def is_plain(sql: object) -> bool:
    """Return whether a statement only reads or writes rows. If in doubt, return False.

    A wrong False only costs the next handler a new connection.
    """
    if not isinstance(sql, str):
        return False
    text = sql.lower().strip(" \t\n;")
    if text.startswith(_READS):
        # A query that reads no table is probably made for the effect of the function that it calls.
        if "(" in text and ("from" not in text or _FUNCTION_AS_TABLE.search(text)):
            return False
    elif not text.startswith(_WRITES + _TRANSACTION_CONTROL):
        return False
    return not any(map(text.__contains__, _SIDE_EFFECTS))


def is_begin(sql: object) -> bool:
    """Return whether a statement only starts a transaction, as Django's do on SQLite."""
    return sql in ("BEGIN", "BEGIN DEFERRED", "BEGIN IMMEDIATE", "BEGIN EXCLUSIVE")


def is_server_full(error: Exception) -> bool:
    """Return whether a server refused to connect because it has no connection to spare."""
    return bool(_SERVER_IS_FULL.search(str(error)))  # libpq gives no code for this.


def close_pool(connection: BaseDatabaseWrapper) -> None:
    if connection.alias in pools(connection):
        connection.close_pool()  # type: ignore[attr-defined]


def forget_pools(connection: BaseDatabaseWrapper) -> object:
    """Make Django open new pools, without closing the present ones. Return those."""
    forgotten = dict(pools(connection))
    pools(connection).clear()
    return forgotten


def make_paths_absolute() -> None:
    """Keep SQLite databases where they are, even if a handler changes the working directory."""
    for connection in connections.all():
        settings = connection.settings_dict
        if connection.vendor == "sqlite" and not connection.is_in_memory_db():  # type: ignore[attr-defined]
            scheme, path = re.match("(file:)?(.*)", os.fspath(settings["NAME"])).groups("")  # type: ignore[union-attr]
            if not os.path.isabs(path):
                settings["NAME"] = scheme + os.path.join(os.getcwd(), path)
