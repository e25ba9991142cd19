"""PostgreSQL. A batch travels as one array for each column."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from django.db import Error, InterfaceError, OperationalError
from django.db.backends.utils import CursorWrapper

from queuety.conf import settings
from queuety.db.base import Column, Database, Lock
from queuety.db.prepared import Session, Statement
from queuety.db.records import UNSAVED, Row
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
    DEFERS_WRITES = True

    #: The statements that will go with the next one to be answered.
    _unsent: list[Statement] | None = None
    #: Only in a transaction that Django does not know of.
    _after_commit: list[Callable[[], None]] | None = None
    _session: "Session | None" = None

    def execute(self, sql: str, params: Sequence[Any] = ()) -> None:
        if self._unsent is None:
            super().execute(sql, params)
        else:
            self._unsent.append((sql, params))

    def fetch(self, sql: str, params: Sequence[Any] = ()) -> Sequence[Row]:
        if self._unsent is None and not self.dedicated:
            return super().fetch(sql, params)
        with self._send((sql, params)) as cursor:
            while self._has_psycopg_3 and cursor.nextset():
                pass
            rows: Sequence[Row] = cursor.fetchall()
        return rows

    def _send(self, last: Statement) -> CursorWrapper:
        statements = [*(self._unsent or ()), last]
        if self._unsent:
            self._unsent.clear()
        if self.dedicated and (session := self._own_session()).is_direct:
            statements = session.shorten(statements)
        params = [value for _, values in statements for value in values]
        texts = (
            sql if values or not params else sql.replace("%", "%%") for sql, values in statements
        )
        try:
            return self._run(";".join(texts), params)
        except BaseException:
            if self._session:
                self._session.forget()
            raise

    def _own_session(self) -> "Session":
        self.connection.ensure_connection()
        driver = self.connection.connection
        if not self._session or self._session.driver is not driver:
            [(backend_pid,)] = super().fetch("SELECT pg_backend_pid()")
            # Behind a pooler, whatever is left on a session would go to its next client.
            is_direct = backend_pid == driver.info.backend_pid
            if is_direct:
                super().execute(_settings("SET"))
            self._session = Session(driver, is_direct)
        return self._session

    def among(self, ids: Iterable[int]) -> str:
        return f"= ANY('{{{','.join(map(int.__repr__, ids))}}}'::bigint[])"

    def locking(self, lock: Lock) -> str:
        return {Lock.WAIT: "FOR UPDATE", Lock.SKIP: "FOR UPDATE SKIP LOCKED"}.get(lock, "")

    def _insert_row(self, sql: str, params: list[Any], ids: bool) -> int:
        if ids:
            return int(self.fetch(f"{sql} RETURNING id", params)[0][0])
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

    @property
    def _can_batch(self) -> bool:
        binds_on_server = self.connection.settings_dict["OPTIONS"].get("server_side_binding")
        return self._unsent is None and self._has_psycopg_3 and not binds_on_server

    @contextmanager
    def together(self) -> Iterator[None]:
        if not self._can_batch:
            yield
            return
        self._unsent = unsent = list[Statement]()
        try:
            yield
            if unsent:
                self._send(unsent.pop()).close()
        finally:
            self._unsent = None

    @contextmanager
    def own_transaction(self) -> Iterator[None]:
        if self.in_transaction or not self._can_batch:
            with self.transaction(), self.together():
                yield
            return
        if self.dedicated:
            self._own_session()
        self._after_commit = actions = list[Callable[[], None]]()
        try:
            with self.together():  # Django's own BEGIN and COMMIT would each be a round trip.
                self.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
                self._limit_this_transaction()
                yield
                self.execute("COMMIT")
        except BaseException:
            with suppress(Error, AttributeError):  # The connection may be gone.
                if self.has_raw_transaction():
                    self.execute("ROLLBACK")
            raise
        finally:
            self._after_commit = None
        for action in actions:
            action()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._unsent is None:
            if self.dedicated and not self.in_transaction:
                self._own_session()
            with super().transaction():
                yield
            return
        self.execute("SAVEPOINT part")
        actions = [] if self._after_commit is None else self._after_commit
        kept = len(actions)
        try:
            yield
        except Exception as error:
            if not isinstance(error, Error):  # That may be an earlier statement's, sent just now.
                self.execute("ROLLBACK TO SAVEPOINT part; RELEASE part")
                del actions[kept:]
            raise
        self.execute("RELEASE part")

    @property
    def in_transaction(self) -> bool:
        return self._after_commit is not None or super().in_transaction

    def after_commit(self, action: Callable[[], None]) -> None:
        if self._after_commit is None:
            super().after_commit(action)
        else:
            self._after_commit.append(action)

    @property
    def _has_psycopg_3(self) -> bool:
        return bool(self.connection.Database.__name__ == "psycopg")  # type: ignore[attr-defined]

    def _begin(self, outermost: bool) -> None:
        if outermost and (
            self.dedicated or "isolation_level" in self.connection.settings_dict["OPTIONS"]
        ):
            self.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            self._limit_this_transaction()

    def _limit_this_transaction(self) -> None:
        if self._session and not self._session.is_direct:
            self.execute(_settings("SET LOCAL"))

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

    def _wake_workers(self) -> None:
        # Not in the transaction itself: all that notify commit under one lock.
        with suppress(Error):
            self.execute(f"NOTIFY {CHANNEL}")

    def listen(self, on_notice: Callable[[], None]) -> int | None:
        session = self._own_session()
        if not session.is_direct or not self._has_psycopg_3:
            return None
        own_pid = session.driver.info.backend_pid
        session.driver.add_notify_handler(lambda n: None if n.pid == own_pid else on_notice())
        self.execute(f"LISTEN {CHANNEL}")
        return int(session.driver.fileno())

    def read_notices(self) -> None:
        libpq = self.connection.connection.pgconn
        with self.connection.wrap_database_errors:
            libpq.consume_input()
            while libpq.notifies():
                pass


def _settings(verb: str) -> str:
    # The timeout frees the locks of a worker that freezes while it holds them.
    frozen = round(settings().worker_timeout * 1000)
    values = [
        f"idle_in_transaction_session_timeout = {frozen}",
        "plan_cache_mode = force_generic_plan",
    ]
    values += [f"{feature} = off" for feature in _PLANNER]
    return ";".join(f"{verb} {value}" for value in values)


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
