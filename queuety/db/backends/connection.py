"""Statements, transactions and wake-ups on one of Django's connections."""

import logging
import math
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, ClassVar, TypeVar

from django.apps import apps
from django.db import Error, InterfaceError, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from django.db.models import QuerySet

from queuety import undocumented
from queuety.db.records import Row

T = TypeVar("T")

logger = logging.getLogger("queuety.worker")

CONTENTION_RETRIES = 8
#: A busy process notifies only this often, so workers keep polling this long after a notification.
NOTIFY_INTERVAL = 0.025


class Connection(ABC):
    """One thread's connection.

    A `dedicated` one belongs to the engine, and runs no user code. An `urgent` one, used for
    heartbeats and deadline checks, retries SQLite's write lock constantly, to avoid starvation.
    """

    #: The oldest version that queuety supports, if that is later than the oldest that Django does.
    OLDEST_VERSION: ClassVar[tuple[int, ...]] = ()
    #: Seconds between the queries of an idle worker that nothing can notify.
    POLL_INTERVAL: ClassVar[float] = 0.1
    #: The same interval, for a worker that has subscribed to notifications.
    NOTIFIED_POLL_INTERVAL: ClassVar[float] = 1.0
    CAN_NOTIFY: ClassVar[bool] = True
    #: Whether a statement with no result travels with the next one, and so costs no round trip.
    DEFERS_WRITES: ClassVar[bool] = False
    #: The most text in a statement, unless one row has more. PostgreSQL refuses a message of 1 GB.
    CHARACTERS_PER_STATEMENT: ClassVar[int] = 2**25

    def __init__(
        self, connection: BaseDatabaseWrapper, *, dedicated: bool = False, urgent: bool = False
    ) -> None:
        self.connection = connection
        self.alias: str = connection.alias
        self.dedicated = dedicated
        self.urgent = urgent
        #: Whether to keep the planner on indexes, as a dedicated connection always does.
        self.avoids_scans = False

    def rows(self, model_name: str) -> QuerySet[Any]:
        """Return the rows of one of queuety's models, for work that is too rare to need SQL."""
        return QuerySet(apps.get_model("queuety", model_name), using=self.alias)

    # Statements

    def execute(self, sql: str, params: Sequence[Any] = ()) -> None:
        self._run(sql, params).close()

    def fetch(self, sql: str, params: Sequence[Any] = ()) -> Sequence[Row]:
        with self._run(sql, params) as cursor:
            rows: Sequence[Row] = cursor.fetchall()
        return rows

    def _run(self, sql: str, params: Sequence[Any]) -> CursorWrapper:
        cursor = self.connection.cursor()
        if undocumented.logs_for_debug_alone(self.connection):
            # DEBUG would keep whole batches of state in memory, and log their private keys.
            cursor = undocumented.unlogged_cursor(self.connection, cursor.cursor)
        cursor.execute(sql, params or None)
        return cursor

    # Transactions

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Open a transaction of the engine's own, or a savepoint in the caller's."""
        outermost = not self.in_transaction
        with transaction.atomic(self.alias):
            self._begin(outermost)
            yield

    def batching(self) -> AbstractContextManager[None]:
        """Mark code in which only this object runs statements, which may then be batched."""
        return nullcontext()

    def batched_transaction(self) -> AbstractContextManager[None]:
        """Open a transaction, or a savepoint, that is `batching` from start to end."""
        return self.transaction()

    def transact(self, work: Callable[[], T], *, batched: bool = False, retried: bool = True) -> T:
        """Run `work` in a transaction. A deadlock is retried, except in the caller's own."""
        begin = self.batched_transaction if batched else self.transaction
        for attempt in range(CONTENTION_RETRIES if retried and not self.in_transaction else 0):
            try:
                with begin():
                    return work()
            except Error as error:
                if not self._is_deadlock(error):
                    raise
            time.sleep(random.uniform(0, 0.002 * 2**attempt))
        with begin():
            return work()

    def through_outages(self, work: Callable[[bool], T]) -> T:
        """Do the engine's work on a handler's connection, waiting for the database if need be.

        `work` is told whether it has been tried before, when its commit may have succeeded. In the
        handler's own transaction it is tried once, because that transaction is lost.
        """
        connection, failures = self.connection, 0
        is_open = connection.connection is not None
        commits = connection.autocommit if is_open else connection.settings_dict["AUTOCOMMIT"]
        if connection.in_atomic_block or not commits:
            return work(False)
        while True:
            try:
                return work(failures > 0)
            except Error as error:
                if not self.is_transient(error) or self.is_missing_table(error):
                    raise
                if not self.is_contention(error):
                    self.disconnect()
                if not failures:
                    logger.warning("A handler is waiting for the database: %s", error)
            time.sleep(min(0.01 * 2 ** min(failures, 7), 1) * random.uniform(0.5, 1))
            failures += 1

    def after_commit(self, action: Callable[[], None]) -> None:
        if self.in_callers_transaction:
            transaction.on_commit(action, self.alias)
        else:
            action()

    @property
    def in_transaction(self) -> bool:
        return self.connection.in_atomic_block or not self.connection.get_autocommit()

    @property
    def in_callers_transaction(self) -> bool:
        """Whether the caller has a transaction open. The one that a test runs in does not count."""
        blocks = undocumented.atomic_blocks(self.connection)
        return self.in_transaction and not (blocks and undocumented.is_test_transaction(blocks[-1]))

    @property
    def commits_by_hand(self) -> bool:
        """Whether autocommit was turned off, so that Django will not tell of the commit."""
        if self.connection.in_atomic_block:
            return not undocumented.commits_on_exit(self.connection)
        return not self.connection.get_autocommit()

    def is_transient(self, error: BaseException) -> bool:
        """Return whether the trouble is the database's, so that the same work may succeed later."""
        if isinstance(error, InterfaceError | MemoryError) or self.is_missing_table(error):
            return True
        return isinstance(error, Error) and (self._is_deadlock(error) or self._is_outage(error))

    def is_missing_table(self, error: BaseException) -> bool:
        """Return whether a table or a column is missing, as may happen during a migration."""
        return isinstance(error, Error) and self._is_missing_table(error)

    def is_contention(self, error: BaseException) -> bool:
        """Return whether the work only lost to another transaction, which is routine."""
        return isinstance(error, Error) and self._is_deadlock(error)

    @property
    def is_disconnected(self) -> bool:
        return self.connection.connection is None or not self.connection.is_usable()

    def disconnect(self) -> None:
        with suppress(Error):
            self.connection.close()

    def is_migrated(self) -> bool:
        self.connection.ensure_connection()
        try:
            self.fetch(select_every_column())
        except Error as error:
            if self.is_transient(error) and not self.is_missing_table(error):
                raise
            return False
        return True

    # For vendors to fill in

    @abstractmethod
    def has_raw_transaction(self) -> bool:
        """Return whether the open connection is in a transaction, even one unknown to Django."""

    @abstractmethod
    def _begin(self, outermost: bool) -> None: ...

    @abstractmethod
    def _is_deadlock(self, error: Error) -> bool: ...

    @abstractmethod
    def _is_outage(self, error: Error) -> bool: ...

    @abstractmethod
    def _is_missing_table(self, error: Error) -> bool: ...

    def dedicated_settings(self) -> dict[str, Any]:
        """Return the settings of a dedicated connection."""
        given = self.connection.settings_dict
        return given | {"AUTOCOMMIT": True, "OPTIONS": dict(given["OPTIONS"])}

    @property
    def is_private(self) -> bool:
        """Whether other processes cannot open this database."""
        return False

    def better_settings(self) -> str | None:
        """Return advice if the database is set up badly for workers."""
        return None

    def may_be_full(self, error: BaseException) -> bool:
        """Return whether a driver's failure to connect may be for lack of a spare connection."""
        return False

    def reserve_writing(self) -> None:
        """Make sure that this transaction, which may read first, will be allowed to write."""
        return

    def statement_canceller(self) -> Callable[[], object]:
        """Return a function with which any thread can stop what the open connection is running."""
        return lambda: None

    def notify(self) -> None:
        """Wake idle workers once this transaction has committed, where the database can."""
        blocks = undocumented.atomic_blocks(self.connection)
        in_a_test = blocks and undocumented.is_test_transaction(blocks[0])
        if self.CAN_NOTIFY and not in_a_test and not self.commits_by_hand:
            self.after_commit(self._notify_now)

    def _notify_now(self) -> None:
        if _notifications.take():
            self._wake_workers()

    def _wake_workers(self) -> None:
        """Notify workers. This must not raise: the work is committed, and workers also poll."""
        return

    def listen(self, on_notification: Callable[[], None]) -> int | None:
        """Subscribe to `notify`. Return a descriptor that becomes readable, if there is one."""
        return None

    def read_notifications(self) -> None:
        """Discard what made the descriptor from `listen` readable."""
        return


def select_every_column() -> str:
    """Return a query that has no rows, and fails if one of queuety's columns is missing."""
    models = apps.get_app_config("queuety").get_models()
    tables = [model._meta for model in models if not model._meta.proxy]
    # PostgreSQL would take twenty times as long to plan a join of the tables.
    return " UNION ALL ".join(
        f"SELECT 1 FROM (SELECT t.{', t.'.join(str(field.column) for field in table.fields)} "
        f"FROM {table.db_table} t LIMIT 0) probe"
        for table in tables
    )


class _Allowance:
    """Lets a burst through, and then one in each interval."""

    def __init__(self, burst: int, interval: float) -> None:
        self._slack, self._interval, self._free_at = burst * interval, interval, -math.inf

    def take(self) -> bool:
        now = time.monotonic()
        if is_allowed := self._free_at <= now:
            self._free_at = max(self._free_at, now - self._slack) + self._interval
        return is_allowed


_notifications = _Allowance(20, NOTIFY_INTERVAL)
