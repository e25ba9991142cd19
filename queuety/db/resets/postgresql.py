"""PostgreSQL's reset, which travels in one message with the next job's first statement."""

from contextlib import suppress
from functools import cache
from typing import Any, Self, cast
from uuid import uuid4

import psycopg
from django.db.backends.base.base import BaseDatabaseWrapper
from psycopg.errors import ActiveSqlTransaction, InvalidTransactionTermination, error_from_result
from psycopg.generators import execute
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult
from psycopg.sql import quote

from queuety.db.backends.prepared import PREFIX, has_prepared
from queuety.db.resets.base import Reset

_ATTRIBUTE = "queuety_reset"
_IDLE = TransactionStatus.IDLE
#: These are the parts of DISCARD ALL, which cannot share a message and would drop every plan.
_DISCARD = (
    "RESET ALL;SET SESSION AUTHORIZATION DEFAULT;RESET ROLE;CLOSE ALL;UNLISTEN *;DISCARD TEMP;"
    "DISCARD SEQUENCES;SELECT pg_catalog.pg_advisory_unlock_all()"
)
#: Finds the statements that a job has prepared, and not those of queuety, the driver or a pooler.
_PREPARED_BY_JOBS = (
    "SELECT pg_catalog.quote_ident(name) FROM pg_catalog.pg_prepared_statement() "
    f"WHERE from_sql AND NOT pg_catalog.starts_with(name, '{PREFIX}')"
)
#: Drops those statements. It is slower than DEALLOCATE ALL, which would drop the others too.
_DEALLOCATE_JOBS = "DO " + quote(
    f"DECLARE each_name text; BEGIN FOR each_name IN {_PREPARED_BY_JOBS} LOOP "
    "EXECUTE 'DEALLOCATE ' || each_name; END LOOP; END"
)
#: The results of set-up statements that only mark out a transaction.
_NOT_REPEATED = ("BEGIN", "COMMIT", "SAVEPOINT", "RELEASE")
#: PgBouncer sets these for each client, so they are part of the set-up.
_SET_BY_POOLERS = (
    "client_encoding",
    "DateStyle",
    "TimeZone",
    "standard_conforming_strings",
    "application_name",
)


class PostgreSQLReset(Reset):
    """Discards the session's state, and repeats the statements that set it up.

    A pooler may give each transaction another session. So there every transaction begins with a
    reset, which the server skips if the same job was the last to use that session.
    """

    driver: psycopg.Connection[Any]

    def __init__(self, connection: BaseDatabaseWrapper, driver: psycopg.Connection[Any]) -> None:
        super().__init__(connection, driver)
        self._set_up: list[str] = []
        self._is_recording = True
        self._checks_each_transaction = False
        #: Whether the next transaction has to be preceded by the reset.
        self._is_due = False
        #: The reset, and how many results it gives. That is 0 until it has been sent once.
        self._sql, self._results = "", 0
        self._encoding = driver.pgconn.parameter_status(b"client_encoding")
        driver.cursor_factory = _carrying(cast(type, driver.cursor_factory))
        hooks = {"wait": self._wait, "set_autocommit": self._set_autocommit}
        vars(driver).update({_ATTRIBUTE: self, **hooks})

    @classmethod
    def of(cls, connection: BaseDatabaseWrapper, driver: psycopg.Connection[Any]) -> Self:
        """Return the reset of a connection, which Django's pool may have handed out before."""
        reset: Self | None = vars(driver).get(_ATTRIBUTE)
        if reset is None:
            reset = cls(connection, driver)
            if pool := getattr(connection, "pool", None):
                reset._send(_DISCARD)
                pool._configure(driver)  # The pool did this before anything could record it.
        elif reset.is_used:  # A thread that a handler started has had it.
            reset.end_job()
        return reset

    def end_set_up(self) -> None:
        self.is_used = False
        if not self._is_recording:
            return
        self._is_recording, info = False, self.driver.info
        pid, prepared = self._send(f"SELECT pg_catalog.pg_backend_pid();{_PREPARED_BY_JOBS}")
        is_pooled = int(pid.get_value(0, 0) or 0) != info.backend_pid
        # Only that kind of reset can drop the set-up's prepared statements before repeating it.
        self._checks_each_transaction = is_pooled or prepared.ntuples > 0
        if is_pooled:
            values = {name: info.parameter_status(name) for name in _SET_BY_POOLERS}
            self._set_up[:0] = [f"SET {k} = {quote(v)}" for k, v in values.items() if v]
        if self._checks_each_transaction:
            self._name_next_job()

    def _plain_reset(self) -> str:
        spares_others = self.driver.prepare_threshold is not None or has_prepared(self.driver)
        deallocation = _DEALLOCATE_JOBS if spares_others else "DEALLOCATE ALL"
        # It commits, so that the job cannot roll it back. The line breaks end any comments.
        set_up = "\n;".join(["BEGIN", *self._set_up, "COMMIT;"]) if self._set_up else ""
        return f"BEGIN;{_DISCARD};{deallocation};COMMIT;{set_up}"

    def _name_next_job(self) -> None:
        job = quote(uuid4().hex)
        statements = [_DISCARD, _DEALLOCATE_JOBS, *self._set_up, f"SET queuety.job = {job}"]
        body = (
            f"BEGIN IF pg_catalog.current_setting('queuety.job', true) IS DISTINCT FROM {job} THEN "
            f"{''.join(f'EXECUTE {quote(sql)};' for sql in statements)} END IF; END"
        )
        self._sql, self._results, self._is_due = f"BEGIN;DO {quote(body)};COMMIT;", 3, True

    def end_job(self) -> bool:
        if self.driver.pgconn.transaction_status == TransactionStatus.ACTIVE:
            self.driver.cancel()  # The job was interrupted, and closing would not stop the server.
            return False
        if self.driver.pgconn.parameter_status(b"client_encoding") != self._encoding:
            return False  # The server would misread the message that has the reset.
        self.is_used = self._is_due = False
        if self._checks_each_transaction:
            self._name_next_job()
            self._reset_before("")  # A pooler is about to give the session to other programs.
            return True
        self._sql = self._plain_reset()
        if self._results:
            self._is_due = True
        else:  # The first is sent at once, so that no job finds out if the set-up cannot repeat.
            self._results = self._reset_before("")
        return True

    def flush(self) -> None:
        if self._is_due and not self._checks_each_transaction:
            self._reset_before("")

    def _reset_before(self, begin: str) -> int:
        """Send the reset, with a BEGIN or with nothing. Return the number of results."""
        self._is_due = self._checks_each_transaction
        return len(self._send(self._sql + begin))

    def _send(self, sql: str) -> list[PGresult]:
        """Run SQL below the driver's lock, which may be held. An error closes the connection."""
        driver = self.driver
        driver.pgconn.send_query(sql.encode(driver.info.encoding))
        results: list[PGresult] = type(driver).wait(driver, execute(driver.pgconn))
        if results[-1].status == ExecStatus.FATAL_ERROR:
            driver.pgconn.finish()
            raise error_from_result(results[-1])
        return results

    # What the driver calls

    @property
    def _must_reset_now(self) -> bool:
        libpq = self.driver.pgconn
        is_wanted = self._is_due and self.is_active
        return is_wanted and libpq.transaction_status == _IDLE and not libpq.pipeline_status

    def _set_autocommit(self, value: bool) -> None:
        """Leave the reset for the BEGIN that follows."""
        was_due, self._is_due = self._is_due, False
        try:
            type(self.driver).set_autocommit(self.driver, value)
        finally:
            self._is_due = was_due

    def _wait(self, *args: Any, **kwargs: Any) -> Any:
        """Reset before whatever cannot carry the reset, such as COPY or a named cursor."""
        self.is_used = True
        if self._must_reset_now:
            self._reset_before("")
        return type(self.driver).wait(self.driver, *args, **kwargs)

    def execute(
        self, cursor: Any, run: Any, sql: Any, params: Any, options: dict[str, Any]
    ) -> None:
        """Run a cursor's statement, after the reset if that is due."""
        if self._must_reset_now:
            is_plain = isinstance(cursor, psycopg.ClientCursor) and type(sql) is str and not options
            begin = "" if self.driver.autocommit else self.driver._get_tx_start_command().decode()
            if is_plain and self._execute_joined(cursor, run, begin, sql, params):
                return
            if begin:
                self._reset_before(begin)
        run(sql, params, **options)
        if self._is_recording and cursor.statusmessage not in _NOT_REPEATED:
            with psycopg.ClientCursor(self.driver) as binder:
                self._set_up.append(binder.mogrify(sql, params))

    def _execute_joined(self, cursor: Any, run: Any, begin: str, sql: str, params: Any) -> bool:
        """Return False, with nothing done, if the statement needs a message to itself."""
        reset = self._sql if params is None else self._sql.replace("%", "%%")
        results = self._results + bool(begin)
        self._is_due, self.driver._autocommit = False, True  # Or it would send a BEGIN first.
        try:
            run(f"{reset}{begin};\n{sql}", params)
        except (ActiveSqlTransaction, InvalidTransactionTermination):  # VACUUM is one of these.
            if begin:
                raise
            return False
        except BaseException:
            self._is_due = True  # After a syntax error, none of the message has run.
            raise
        finally:
            self.driver._autocommit = not begin
            self._is_due |= self._checks_each_transaction
        if hasattr(cursor, "set_result"):  # It is new in psycopg 3.3, and quicker.
            with suppress(IndexError):  # An empty statement has no result.
                cursor.set_result(results)
        else:
            for _ in range(results):
                cursor.nextset()
        return True


@cache
def _carrying(base: Any) -> Any:
    """Return a kind of cursor whose statements can carry the reset."""

    class Cursor(base):  # type: ignore[misc]
        def execute(self, query: Any, params: Any = None, **options: Any) -> Self:
            reset: PostgreSQLReset = vars(self.connection)[_ATTRIBUTE]
            reset.execute(self, super().execute, query, params, options)
            return self

    return Cursor
