"""PostgreSQL's transactions. A write travels with the next read, and so costs no round trip."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from django.db import Error, InterfaceError
from django.db.backends.utils import CursorWrapper

from queuety import undocumented
from queuety.conf import settings
from queuety.db.backends.connection import Connection
from queuety.db.backends.prepared import NOT_PREPARED, SESSION, Session, Statement
from queuety.db.records import Row

# These are turned off. Every statement has an index, and stale statistics lead the planner off it.
_PLANNER = ("enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin", "jit")


class Pipeline(Connection):
    DEFERS_WRITES = True

    #: The statements that will be sent with the next one whose result is needed.
    _unsent: list[Statement] | None = None
    #: What to do after the commit. It is set only in a transaction that Django does not know of.
    _after_commit: list[Callable[[], None]] | None = None

    def execute(self, sql: str, params: Sequence[Any] = ()) -> None:
        if self._unsent is None:
            super().execute(sql, params)
        elif sum(len(p) for p in params if type(p) is str) > self.CHARACTERS_PER_STATEMENT // 32:
            self._send((sql, params)).close()  # Sent now, so that large statements do not add up.
        else:
            self._unsent.append((sql, params))

    def fetch(self, sql: str, params: Sequence[Any] = ()) -> Sequence[Row]:
        if self.avoids_scans and not self._binds_on_server:  # The message is one transaction.
            sql = "".join([*(f"SET LOCAL {feature} = off;" for feature in _PLANNER), sql])
        elif self._unsent is None and not self.dedicated:
            return super().fetch(sql, params)
        return self._last_rows(self._send((sql, params)))

    def fetch_atomically(self, sql: str, params: Sequence[Any]) -> Sequence[Row]:
        """Run a frequent statement that writes, as a transaction by itself, and prepare it.

        In the caller's transaction it has a savepoint, so that its error does not end that one.
        """
        # If the connection has to be replaced, that must come before its session is looked up.
        undocumented.close_if_health_check_fails(self.connection)
        begin: Callable[[], AbstractContextManager[None]]
        begin = self.transaction if self.in_transaction else nullcontext
        if self._can_batch and not self.dedicated and (session := self._session()).is_direct:
            texts, values = zip(*session.by_name(sql, params), strict=True)
            try:
                with begin():
                    return self._last_rows(self._run(";".join(texts), values[-1]))
            except Error as error:
                if getattr(error.__cause__, "sqlstate", None) not in NOT_PREPARED:
                    raise
                session.is_direct = False
        with begin():
            return self.fetch(sql, params)

    def _last_rows(self, cursor: CursorWrapper) -> Sequence[Row]:
        with cursor:
            while self._has_psycopg_3 and cursor.nextset():
                pass
            rows: Sequence[Row] = cursor.fetchall()
        return rows

    def _send(self, last: Statement) -> CursorWrapper:
        statements = [*(self._unsent or ()), last]
        if self._unsent:
            self._unsent.clear()
        session = self._session() if self.dedicated else None
        if session and session.is_direct:
            statements = session.shorten(statements)
        params = [value for _, values in statements for value in values]
        texts = (
            sql if values or not params else sql.replace("%", "%%") for sql, values in statements
        )
        try:
            return self._run(";".join(texts), params)
        except BaseException:
            if session:
                session.forget()
            raise

    def _session(self) -> Session:
        """Connect if need be, and return the session. A new one of the engine's own is set up."""
        self.connection.ensure_connection()
        kept = vars(self.connection.connection)
        session: Session | None = kept.get(SESSION)
        if session is None:
            session = Session(self._is_direct())
            if self.dedicated and session.is_direct:
                super().execute(_settings("SET"))
            kept[SESSION] = session
        return session

    def _is_direct(self) -> bool:
        """Return False behind a pooler, which gives a session as it is to its next client."""
        driver = self.connection.connection
        # Django does not see this query, so a test's count of queries does not depend on its order.
        with self.connection.wrap_database_errors, driver.cursor() as cursor:
            cursor.execute("SELECT pg_backend_pid()")
            return bool(cursor.fetchone()[0] == driver.info.backend_pid)

    @property
    def _can_batch(self) -> bool:
        return self._unsent is None and self._has_psycopg_3 and not self._binds_on_server

    @property
    def _binds_on_server(self) -> bool:
        """Return whether parameters are sent apart from the SQL, which rules out joining it."""
        options = self.connection.settings_dict["OPTIONS"]
        if (factory := options.get("cursor_factory")) is None:
            return bool(options.get("server_side_binding"))
        client_cursor = self.connection.Database.ClientCursor  # type: ignore[attr-defined]
        return not (isinstance(factory, type) and issubclass(factory, client_cursor))

    @contextmanager
    def batching(self) -> Iterator[None]:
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
    def batched_transaction(self) -> Iterator[None]:
        if self.in_transaction or not self._can_batch:
            with self.transaction(), self.batching():
                yield
            return
        if self.dedicated:
            self._session()
        self._after_commit = actions = list[Callable[[], None]]()
        try:
            with self.batching():  # Django's own BEGIN and COMMIT would each be a round trip.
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
                self._session()
            with super().transaction():
                yield
            return
        self.execute("SAVEPOINT part")
        actions = [] if self._after_commit is None else self._after_commit
        kept = len(actions)
        try:
            yield
        except Exception as error:
            if not isinstance(error, Error):  # A database error may belong to an earlier statement.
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
        # `batched_transaction` comes here if it cannot batch, and the server's default may differ.
        options = self.connection.settings_dict["OPTIONS"]
        if outermost and (self.dedicated or "isolation_level" in options or not self._can_batch):
            self.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            self._limit_this_transaction()

    def _limit_this_transaction(self) -> None:
        if self.dedicated and not self._session().is_direct:
            self.execute(_settings("SET LOCAL"))

    @property
    def is_disconnected(self) -> bool:
        # Django's test would also fail in a transaction that has had an error.
        return self.connection.connection is None or bool(self.connection.connection.closed)

    def has_raw_transaction(self) -> bool:
        in_transaction, in_error, unknown = 2, 3, 4  # libpq's PGTransactionStatusType
        status = self.connection.connection.info.transaction_status
        if status == unknown:
            raise InterfaceError("The connection is closed.")
        return status in (in_transaction, in_error)


def _settings(verb: str) -> str:
    # The timeout frees the locks of a worker that freezes while it holds them.
    frozen = round(settings().worker_timeout * 1000)
    values = [
        f"idle_in_transaction_session_timeout = {frozen}",
        "plan_cache_mode = force_generic_plan",
    ]
    values += [f"{feature} = off" for feature in _PLANNER]
    return ";".join(f"{verb} {value}" for value in values)
