"""PostgreSQL. A batch travels as one array for each column."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from django.db import Error, InterfaceError, OperationalError

from queuety.conf import settings
from queuety.db.base import Column, Database, Lock
from queuety.db.tables import Kind

CHANNEL = "queuety"

_DEADLOCKS = ("40001", "40P01")
# Connection, transaction state (read-only, timed out), resources, locks, shutdown, system.
_OUTAGE_CLASSES = ("08", "25", "53", "55", "57", "58")
# Every statement of the engine has an index. Statistics on tables that churn lead away from it.
_PLANNER = ("enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin", "jit")
# Notice within seconds that a server has vanished without closing the connection.
_LIVENESS = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
}


class PostgreSQL(Database):
    NOW = "clock_timestamp()"
    INSTANT_AS_TEXT = "({} AT TIME ZONE 'UTC')::text || 'Z'"
    OFFSET_LENGTH = 0
    ROWS_PER_STATEMENT = 5000

    def among(self, ids: Iterable[int]) -> str:
        return f"= ANY('{{{','.join(map(int.__repr__, ids))}}}'::bigint[])"

    def locking(self, lock: Lock) -> str:
        return {Lock.WAIT: "FOR UPDATE", Lock.SKIP: "FOR UPDATE SKIP LOCKED"}.get(lock, "")

    def _insert(self, table: str, columns: list[Column], count: int) -> Iterable[int]:
        values, constants = _values(columns)
        source, arrays = _unnest([column for column in columns if not column.is_constant])
        rows = self.fetch(
            f"INSERT INTO {table} ({', '.join(column.name for column in columns)}) "
            f"SELECT {', '.join(values)} "
            f"FROM {source if arrays else f'generate_series(1, {count})'} RETURNING id",
            constants + arrays,
        )
        return [new_id for (new_id,) in rows]

    def _update(self, table: str, columns: list[Column], ids: Sequence[int]) -> None:
        values, constants = _values(columns)
        changes = ", ".join(f"{c.name} = {value}" for c, value in zip(columns, values, strict=True))
        varying = [column for column in columns if not column.is_constant]
        source, arrays = _unnest([Column("id", Kind.INTEGER, ids), *varying])
        self.execute(
            f"UPDATE {table} SET {changes} FROM {source} WHERE {table}.id = batch.id",
            constants + arrays,
        )

    def _begin(self, outermost: bool) -> None:
        if self.dedicated and outermost:
            # Local to the transaction, so that nothing is left on a pooler's connection.
            # The timeout frees the locks of a worker that freezes while it holds them.
            frozen = round(settings().worker_timeout * 1000)
            self.execute(
                "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"
                f"SET LOCAL idle_in_transaction_session_timeout = {frozen};"
                + "".join(f"SET LOCAL {feature} = off;" for feature in _PLANNER)
            )
        elif outermost and "isolation_level" in self.connection.settings_dict["OPTIONS"]:
            self.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")

    def has_raw_transaction(self) -> bool:
        in_transaction, in_error, unknown = 2, 3, 4  # libpq's PGTransactionStatusType
        status = self.connection.connection.info.transaction_status
        if status == unknown:
            raise InterfaceError("The connection is closed.")
        return status in (in_transaction, in_error)

    def _is_deadlock(self, error: Error) -> bool:
        return _sqlstate(error) in _DEADLOCKS

    def _is_outage(self, error: Error) -> bool:
        if sqlstate := _sqlstate(error):
            return sqlstate.startswith(_OUTAGE_CLASSES) and sqlstate != "25P02"  # Already failed.
        return isinstance(error, OperationalError)

    def dedicated_settings(self) -> dict[str, Any]:
        dedicated = super().dedicated_settings()
        dedicated["OPTIONS"] = _LIVENESS | dedicated["OPTIONS"]
        dedicated["OPTIONS"].pop("pool", None)  # The pool is left whole for handlers.
        dedicated["OPTIONS"].pop("server_side_binding", None)
        return dedicated

    def notify(self) -> None:
        self.execute(f"NOTIFY {CHANNEL}")

    def listen(self, on_notice: Callable[[], None]) -> int | None:
        [(backend_pid,)] = self.fetch("SELECT pg_backend_pid()")
        driver = self.connection.connection
        # Behind a pooler, notices would go to whichever client next borrowed the connection.
        behind_pooler = backend_pid != driver.info.backend_pid
        if behind_pooler or not hasattr(driver, "add_notify_handler"):
            return None
        driver.add_notify_handler(lambda notice: on_notice())
        self.execute(f"LISTEN {CHANNEL}")
        return int(driver.fileno())

    def read_notices(self) -> None:
        libpq = self.connection.connection.pgconn
        with self.connection.wrap_database_errors:
            libpq.consume_input()
            while libpq.notifies():
                pass


def _sqlstate(error: Error) -> str | None:
    return getattr(getattr(error.__cause__, "diag", None), "sqlstate", None)


def _values(columns: list[Column]) -> tuple[list[str], list[Any]]:
    """An expression for each column, and the parameters that those use."""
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
    """An array literal. Built here, it costs a tenth of the driver's adapter for lists."""
    if column.kind is not Kind.TEXT:
        return "{" + ",".join(map(str, column.values)).replace("None", "NULL") + "}"
    quoted = [
        "NULL" if text is None else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
        for text in column.values
    ]
    return "{" + ",".join(quoted) + "}"
