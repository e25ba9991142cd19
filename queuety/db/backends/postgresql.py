"""PostgreSQL. A batch travels as one array for each column."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

from django.db import Error, OperationalError

from queuety.db.backends.base import Column, Database, Lock
from queuety.db.backends.pipeline import Pipeline
from queuety.db.records import UNSAVED, Row
from queuety.db.tables import Kind

CHANNEL = "queuety"

_DEADLOCKS = ("40001", "40P01")
# Connection, transaction state (read-only, timed out), resources, locks, shutdown, system.
_OUTAGE_CLASSES = ("08", "25", "53", "55", "57", "58")
# No such table, column or schema, no privilege, or a prepared statement whose table has changed.
_SCHEMA_CHANGES = ("42P01", "42703", "3F000", "42501", "0A000")
# Notice within seconds that a server has vanished without closing the connection.
_LIVENESS = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
}
_ADDRESS = {"host", "hostaddr", "port", "service", "dbname", "user", "sslmode"}


class PostgreSQL(Pipeline, Database):
    NOW = "clock_timestamp()"
    INSTANT_AS_TEXT = "({} AT TIME ZONE 'UTC')::text || 'Z'"
    OFFSET_LENGTH = 0
    ROWS_PER_STATEMENT = 5000

    def among(self, ids: Iterable[int]) -> str:
        return f"= ANY('{{{','.join(map(int.__repr__, ids))}}}'::bigint[])"

    def among_bound(self, ids: Iterable[int]) -> tuple[str, list[str]]:
        if len(listed := [*map(int.__repr__, ids)]) == 1:
            return "= %s", listed
        return "= ANY(%s::bigint[])", [f"{{{','.join(listed)}}}"]

    def fetch_each(self, column: str, source: str, groups: Sequence[Row]) -> list[Any]:
        if not groups:
            return []
        columns = [
            Column(f"p{n}", Kind.TEXT if isinstance(values[0], str) else Kind.INTEGER, values)
            for n, values in enumerate(zip(*groups, strict=True))
        ]
        batch, arrays = _unnest(columns)
        query = f"SELECT {column} FROM {source % tuple(f'batch.{c.name}' for c in columns)}"
        rows = self.fetch(f"SELECT found.* FROM {batch}, LATERAL ({query}) AS found", arrays)
        return [value for (value,) in rows]

    def locking(self, lock: Lock) -> str:
        return {Lock.WAIT: "FOR UPDATE", Lock.SKIP: "FOR UPDATE SKIP LOCKED"}.get(lock, "")

    def _insert_row(self, sql: str, params: list[Any], ids: bool) -> int:
        if ids:
            return next((i for (i,) in self.fetch(f"{sql} RETURNING id", params)), UNSAVED)
        self.execute(sql, params)
        return UNSAVED

    def _insert(self, table: str, columns: list[Column], count: int, ids: bool) -> Iterable[int]:
        values, params = _values(columns)
        source, arrays = _unnest([column for column in columns if not column.is_constant])
        source, params = source if arrays else f"generate_series(1, {count})", params + arrays
        rows = f"SELECT {', '.join(values)} FROM {source}"
        sql = f"INSERT INTO {table} ({', '.join(column.name for column in columns)}) {rows}"
        if ids:
            return [new_id for (new_id,) in self.fetch(f"{sql} RETURNING id", params)]
        self.execute(sql, params)
        return ()

    def _update(self, table: str, columns: list[Column], ids: Sequence[int]) -> None:
        values, constants = _values(columns)
        changes = ", ".join(f"{c.name} = {value}" for c, value in zip(columns, values, strict=True))
        varying = [column for column in columns if not column.is_constant]
        source, arrays = _unnest([Column("id", Kind.INTEGER, ids), *varying])
        self.execute(
            f"UPDATE {table} SET {changes} FROM {source} WHERE {table}.id = batch.id",
            constants + arrays,
        )

    def lock_counters(self, table: str, column: str, ids: Collection[int]) -> None:
        source, arrays = _unnest([Column("id", Kind.INTEGER, sorted(ids))])
        # A row that fails the condition is locked all the same, and gets no new version.
        self.execute(
            f"INSERT INTO {table} (id, {column}) SELECT id, 0 FROM {source} "
            f"ON CONFLICT (id) DO UPDATE SET {column} = 0 WHERE FALSE",
            arrays,
        )

    def _is_deadlock(self, error: Error) -> bool:
        return _sqlstate(error) in _DEADLOCKS

    def _is_outage(self, error: Error) -> bool:
        if sqlstate := _sqlstate(error):
            # 25P02 only follows an earlier error.
            return sqlstate.startswith(_OUTAGE_CLASSES) and sqlstate != "25P02"
        return isinstance(error, OperationalError)

    def _is_missing_table(self, error: Error) -> bool:
        return _sqlstate(error) in _SCHEMA_CHANGES

    def dedicated_settings(self) -> dict[str, Any]:
        dedicated = super().dedicated_settings()
        dedicated["OPTIONS"] = _LIVENESS | dedicated["OPTIONS"]
        dedicated["OPTIONS"].pop("pool", None)  # The pool is left whole for handlers.
        # The engine joins statements, which needs Django's own cursor that binds on the client.
        dedicated["OPTIONS"].pop("server_side_binding", None)
        dedicated["OPTIONS"].pop("cursor_factory", None)
        return dedicated

    def may_be_full(self, error: BaseException) -> bool:
        """Return whether the server is up, since libpq gives no code for a refused connection."""
        if not getattr(error, "pgconn", None):  # The error is not libpq's.
            return False
        from psycopg import conninfo, pq

        given = self.connection.get_connection_params()
        where = {key: given[key] for key in given.keys() & _ADDRESS}
        return (
            pq.PGconn.ping(conninfo.make_conninfo("", **_LIVENESS | where).encode()) == pq.Ping.OK
        )

    def statement_canceller(self) -> Callable[[], object]:
        cancel: Callable[[], object] = self.connection.connection.cancel
        return cancel

    def _wake_workers(self) -> None:
        # Sent after the commit, because transactions that NOTIFY commit under one global lock.
        with suppress(Error):
            self.execute(f"NOTIFY {CHANNEL}")

    def listen(self, on_notification: Callable[[], None]) -> int | None:
        if not self._session().is_direct or not self._has_psycopg_3:
            return None
        driver = self.connection.connection
        own_pid = driver.info.backend_pid
        driver.add_notify_handler(lambda n: None if n.pid == own_pid else on_notification())
        self.execute(f"LISTEN {CHANNEL}")
        return int(driver.fileno())

    def read_notifications(self) -> None:
        libpq = self.connection.connection.pgconn
        with self.connection.wrap_database_errors:
            libpq.consume_input()
            while libpq.notifies():
                pass


def _sqlstate(error: Error) -> str | None:
    return getattr(getattr(error.__cause__, "diag", None), "sqlstate", None)


def _values(columns: list[Column]) -> tuple[list[str], list[Any]]:
    """Return an expression for each column, and the parameters that the expressions use."""
    values, constants = [], []
    for column in columns:
        if not column.is_constant:
            values.append(f"batch.{column.name}")
        elif column.values[0] is None:
            values.append("NULL")
        else:
            values.append(f"%s::{column.kind.value}")
            constants.append(column.values[0])
    return values, constants


def _unnest(columns: list[Column]) -> tuple[str, list[Any]]:
    arrays = ", ".join(f"%s::{column.kind.value}[]" for column in columns)
    names = ", ".join(column.name for column in columns)
    return f"unnest({arrays}) AS batch({names})", list(map(_array, columns))


def _array(column: Column) -> str:
    """Return an array literal. Building it here is quicker than the driver's adapter for lists."""
    if column.kind is not Kind.TEXT:
        return "{" + ",".join(map(str, column.values)).replace("None", "NULL") + "}"
    quoted = [
        "NULL" if text is None else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
        for text in column.values
    ]
    return "{" + ",".join(quoted) + "}"
