"""The end of an atomic handler's transaction on PostgreSQL, in one round trip.

The engine does not lock and read the rows that it knows already. It sends a statement that locks
them and fails if they have changed, then its writes, and then COMMIT, all in one message. If that
statement fails, the server skips the rest, and a savepoint keeps the handler's writes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, cast

from django.db import Error, transaction

from queuety.db.backends.base import Database, Lock
from queuety.db.backends.postgresql import PostgreSQL
from queuety.db.backends.prepared import Statement
from queuety.db.records import JobRecord, WorkflowRecord
from queuety.db.tables import JOBS, SLIM_WORKFLOWS, WORKFLOWS, R, Table

#: Plain SQL cannot raise an error, so this is cast to an integer. It shows in the server's log.
_CHANGED = "queuety: a row changed while an atomic handler ran, so it will be read again"
_FAILED_CAST = "22P02"
_SAVEPOINT: Statement = ("SAVEPOINT handler", ())
#: Some columns never change, and the state changes only together with `visit`.
_UNCOMPARED = "id created_at context tenant subject_type subject_id encoded_state state_changes"
_LITERALS = {(bool, True): "TRUE", (bool, False): "FALSE", (int, False): "0", (str, False): "''"}
_COMPARED = [name for name in WORKFLOWS.columns if name not in _UNCOMPARED.split()]


class Undone(Exception):
    """The batch has had no effect, and the transaction is as the handler left it."""


class LastBatch(PostgreSQL):
    """Stands in for a handler's `Database` from the handler's return to the commit."""

    #: A workflow's row that is taken to be unchanged, and so is not read.
    _known: WorkflowRecord | None = None

    @classmethod
    def on(cls, db: Database, known: WorkflowRecord | None) -> Self | None:
        """Return a batch for this connection, or None if its driver cannot join statements."""
        if not (isinstance(db, PostgreSQL) and db._can_batch):
            return None
        if db.connection.needs_rollback:  # Django's own error then names the handler's mistake.
            return None
        batch = cls(db.connection)
        batch._known = known
        return batch

    @contextmanager
    def committing(self, refusals: tuple[type[Exception], ...]) -> Iterator[None]:
        """Send the statements of this block with COMMIT. Django's own commit then does nothing.

        Raise `Undone` if the work should be done again on rows that are locked and read. That
        includes the `refusals` of the block, whose cause may be a row that is out of date.
        """
        self._unsent = unsent = [_SAVEPOINT]
        self._after_commit = actions = list[Callable[[], None]]()
        try:
            yield
            self._send(("COMMIT", ())).close()
        except Exception as error:
            sqlstate = getattr(error.__cause__, "sqlstate", None)
            is_stale = isinstance(error, Error) and sqlstate == _FAILED_CAST
            if not (is_stale or isinstance(error, refusals)) or not self.has_raw_transaction():
                raise
            if _SAVEPOINT not in unsent:
                self._run("ROLLBACK TO SAVEPOINT handler", ()).close()
            raise Undone from error
        finally:
            self._unsent = self._after_commit = None
        for action in actions:
            transaction.on_commit(action, self.alias)

    def execute(self, sql: str, params: Sequence[Any] = ()) -> None:
        """Write flags and empty values in the SQL, which psycopg caches up to 50 parameters."""
        if params:
            marks = [_LITERALS.get((type(v), bool(v)), "%s") for v in params]
            sql %= tuple(marks)
            params = [value for value, mark in zip(params, marks, strict=True) if mark == "%s"]
        super().execute(sql, params)

    def get(self, table: Table[R], ids: Iterable[int], lock: Lock = Lock.NONE) -> list[R]:
        """Return the known workflow without a query. `expect` must follow, to lock and check it."""
        if table is SLIM_WORKFLOWS and self._known and ids == [self._known.id]:
            return [table.as_stored(cast(R, self._known))]
        return super().get(table, ids, lock)

    def expect(self, job: JobRecord) -> None:
        """Lock a claimed job and the known workflow, or undo the batch if either has changed.

        The statement never waits for a lock, so the time of the transition stays right.
        """
        if run := self._known:
            self._known = None
            self._expect(WORKFLOWS, run, _COMPARED)
        self._expect(JOBS, job, ("status", "token", "attempts"))

    def _expect(self, table: Table[R], record: R, names: Sequence[str]) -> None:
        values = {name: value for name in names if (value := getattr(record, name)) is not None}
        self._to_parameters(table, values)
        tests = " AND ".join(f"{name} {'= %s' if name in values else 'IS NULL'}" for name in names)
        # In a WHERE, the planner would spend longer on these tests than the whole batch takes.
        found = f"SELECT CASE WHEN {tests} THEN '1' END FROM {table.name} WHERE id = %s"
        self.execute(
            f"SELECT COALESCE(({found} FOR UPDATE SKIP LOCKED), '{_CHANGED}')::int",
            [*values.values(), record.id],
        )
