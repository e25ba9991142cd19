"""What the engine asks of a database. Each vendor's module fills in its SQL."""

import math
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from functools import cache
from typing import Any, ClassVar, TypeVar

from django.apps import apps
from django.db import Error, InterfaceError, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper

from queuety.db.records import Row
from queuety.db.tables import Kind, R, Table

T = TypeVar("T")

CONTENTION_RETRIES = 8
PRIMARY = "PRIMARY"
#: A busy process notifies only this often, so for as long after a notice, workers look unasked.
NOTICE_INTERVAL = 0.025


class Lock(Enum):
    NONE = auto()
    LATEST = auto()  # No lock is needed, but a caller's old snapshot will not do.
    WAIT = auto()
    SKIP = auto()


@dataclass(slots=True)
class Column:
    """The values to write to one column: one for each row, or a single one for them all."""

    name: str
    kind: Kind
    values: Sequence[Any]

    @property
    def is_constant(self) -> bool:
        return len(self.values) == 1

    def part(self, start: int, stop: int) -> "Column":
        return self if self.is_constant else Column(self.name, self.kind, self.values[start:stop])


class Database(ABC):
    """One thread's connection.

    A `dedicated` one belongs to the engine, and runs no user code. An `urgent` one writes seldom,
    and must not be crowded out when it does.
    """

    #: Where it is above Django's own.
    OLDEST_VERSION: ClassVar[tuple[int, ...]] = ()
    NOW: ClassVar[str]
    #: Turns an instant into ISO text in UTC, which is quicker to read than a driver's datetime.
    INSTANT_AS_TEXT: ClassVar[str]
    #: Two values as one text, with a space between.
    JOINED: ClassVar[str] = "{} || ' ' || {}"
    #: How many characters of the offset `+00:00` to drop from an instant that is written.
    OFFSET_LENGTH: ClassVar[int] = 6
    ROWS_PER_STATEMENT: ClassVar[int]
    #: Seconds between the queries of an idle worker that nothing can notify.
    POLL_INTERVAL: ClassVar[float] = 0.1
    #: The same, for one that has subscribed to notices.
    NOTIFIED_POLL_INTERVAL: ClassVar[float] = 1.0
    CAN_NOTIFY: ClassVar[bool] = True
    #: Whether a statement with no result travels with the next one, and so costs no round trip.
    DEFERS_WRITES: ClassVar[bool] = False

    def __init__(
        self, connection: BaseDatabaseWrapper, *, dedicated: bool = False, urgent: bool = False
    ) -> None:
        self.connection = connection
        self.alias: str = connection.alias
        self.dedicated = dedicated
        self.urgent = urgent

    # Statements

    def execute(self, sql: str, params: Sequence[Any] = ()) -> None:
        self._run(sql, params).close()

    def fetch(self, sql: str, params: Sequence[Any] = ()) -> Sequence[Row]:
        with self._run(sql, params) as cursor:
            rows: Sequence[Row] = cursor.fetchall()
        return rows

    def fetch_many(
        self, columns: Sequence[str], source: str, params: Sequence[Any] = ()
    ) -> Sequence[Sequence[Any]]:
        """For a result that may have hundreds of rows. `source` is all that follows FROM."""
        return self.fetch(f"SELECT {', '.join(columns)} FROM {source}", params)

    def fetch_by_id(self, column: str, source: str, params: Sequence[Any] = ()) -> dict[int, Any]:
        return {row[0]: row[1] for row in self.fetch_many(["id", column], source, params)}

    def _run(self, sql: str, params: Sequence[Any]) -> CursorWrapper:
        cursor = self.connection.cursor()
        if self.connection.queries_logged and not self.connection.force_debug_cursor:
            # DEBUG would keep whole batches of state in memory, and log their private keys.
            cursor = self.connection.make_cursor(cursor.cursor)
        cursor.execute(sql, params or None)
        return cursor

    def instant(self, moment: datetime) -> str:
        """A UTC datetime as a parameter."""
        return moment.isoformat(" ")[: -self.OFFSET_LENGTH or None]

    def among(self, ids: Iterable[int]) -> str:
        """The SQL that follows a column to test it against some ids."""
        return f"IN ({','.join(map(int.__repr__, ids))})"

    def now(self) -> datetime:
        """The database's clock, by which workers are judged alive."""
        return datetime.fromisoformat(
            self.fetch(f"SELECT {self.INSTANT_AS_TEXT.format(self.NOW)}")[0][0]
        )

    # Records

    def select(
        self,
        table: Table[R],
        index: str,
        where: str,
        params: Sequence[Any] = (),
        lock: Lock = Lock.NONE,
    ) -> list[R]:
        source = f"{table.name} {self.index_hint(index)} WHERE {where} {self.locking(lock)}"
        return table.read(self.fetch_many(_readable(table, self.INSTANT_AS_TEXT), source, params))

    def get(self, table: Table[R], ids: Iterable[int], lock: Lock = Lock.NONE) -> list[R]:
        if not (ordered := sorted(ids)):
            return []
        return self.select(table, PRIMARY, f"id {self.among(ordered)} ORDER BY id", (), lock)

    def newest_id(self, table: Table[R]) -> int:
        return int(self.fetch(f"SELECT MAX(id) FROM {table.name}")[0][0] or 0)

    def distinct(self, table: str, index: str, column: str, where: str = "TRUE") -> list[str]:
        """Jumps from one value to the next in an index, and so reads one entry for each."""
        first = f"SELECT {column} FROM {table} {self.index_hint(index)} WHERE {where}"
        rows = self.fetch(
            f"WITH RECURSIVE found(value) AS (SELECT ({first} ORDER BY {column} LIMIT 1) UNION ALL "
            f"SELECT ({first} AND {column} > value ORDER BY {column} LIMIT 1) FROM found "
            "WHERE value IS NOT NULL) SELECT value FROM found WHERE value IS NOT NULL"
        )
        return [value for (value,) in rows]

    def insert(
        self, table: Table[R], records: Sequence[R], *, ids: bool = True, **constants: Any
    ) -> None:
        """Give the records their ids, if those are wanted. `constants` fill other columns."""
        if len(records) == 1:
            self._insert_one(table, records[0], ids, constants)
        elif records:
            self._insert_many(table, records, ids, constants)

    def _insert_one(self, table: Table[R], record: R, ids: bool, row: dict[str, Any]) -> None:
        for name, value in zip(table.columns, table.row_of(record), strict=True):
            if value is not None:
                row[name] = value
        del row["id"]
        for name in table.instants & row.keys():
            row[name] = self.instant(row[name])
        for name in table.words:
            row[name] = str(row[name])
        sql = f"INSERT INTO {table.name} ({', '.join(row)}) VALUES {placeholders(row)}"
        record.id = self._insert_row(sql, [*row.values()], ids)

    def _insert_row(self, sql: str, params: list[Any], ids: bool) -> int:
        with self._run(sql, params) as cursor:
            return int(cursor.lastrowid)

    def _insert_many(
        self, table: Table[R], records: Sequence[R], ids: bool, constants: dict[str, Any]
    ) -> None:
        rows = zip(*map(table.row_of, records), strict=True)
        columns = [
            self._column(table, name, values)
            for name, values in zip(table.columns, rows, strict=True)
            if name != "id" and (values[0] is not None or values.count(None) < len(values))
        ]
        columns += [self._column(table, name, (value,)) for name, value in constants.items()]
        for start, stop in self._parts(len(records), columns):
            parts = [column.part(start, stop) for column in columns]
            for record, new_id in zip(
                records[start:stop], self._insert(table.name, parts, stop - start, ids), strict=ids
            ):
                record.id = new_id

    def save(self, table: Table[R], records: Iterable[R]) -> None:
        """Write what has changed since the records were read."""
        changing = table.changing_of
        changed = [(row, r.stored) for r in records if (row := changing(r)) != r.stored]
        if not changed:
            return
        new, old = (list(zip(*rows, strict=True)) for rows in zip(*changed, strict=True))
        columns = [
            self._column(table, name, after)
            for name, after, before in zip(table.changing, new, old, strict=True)
            if after != before
        ]
        for start, stop in self._parts(len(changed), columns):
            parts, ids = [column.part(start, stop) for column in columns], new[0][start:stop]
            if all(column.is_constant for column in parts):
                changes = ", ".join(f"{column.name} = %s" for column in parts)
                self.execute(
                    f"UPDATE {table.name} {self.index_hint(PRIMARY)} SET {changes} "
                    f"WHERE id {self.among(ids)}",
                    [column.values[0] for column in parts],
                )
            else:
                self._update(table.name, parts, ids)

    def delete(self, table: Table[R], records: Sequence[R]) -> None:
        self.delete_ids(table.name, [record.id for record in records])

    def delete_ids(self, table: str, ids: Collection[int]) -> None:
        if ids:
            self.execute(f"DELETE {self.deleting_from(table)} WHERE id {self.among(ids)}")

    def deleting_from(self, table: str) -> str:
        return f"FROM {table}"

    def upsert(
        self, table: str, columns: Sequence[str], rows: Iterable[Row], changes: str = ""
    ) -> None:
        """Insert or lock rows whose first column is their primary key, in the order of that key.

        `changes` are the assignments for rows that exist, where `excluded.x` is the new value.
        """
        key, ordered = columns[0], sorted(rows)
        for start in range(0, len(ordered), self.ROWS_PER_STATEMENT):
            some = ordered[start : start + self.ROWS_PER_STATEMENT]
            self.execute(
                f"INSERT INTO {table} ({', '.join(columns)}) "
                f"VALUES {', '.join([placeholders(columns)] * len(some))} "
                f"{self._on_conflict(key, changes or f'{key} = excluded.{key}')}",
                [value for row in some for value in row],
            )

    def _on_conflict(self, key: str, changes: str) -> str:
        return f"ON CONFLICT ({key}) DO UPDATE SET {changes}"

    def _column(self, table: Table[R], name: str, values: Sequence[Any]) -> Column:
        kind = table.kinds[name]
        if values[0] == values[-1] and values.count(values[0]) == len(values):
            values = values[:1]
        if kind is Kind.INSTANT:
            texts = {moment: moment and self.instant(moment) for moment in set(values)}
            values = list(map(texts.__getitem__, values))
        elif name in table.words:
            values = list(map(str, values))
        return Column(name, kind, values)

    def _parts(self, count: int, columns: list[Column]) -> Iterator[tuple[int, int]]:
        """The ranges of rows that fit in one statement each."""
        for start in range(0, count, self.ROWS_PER_STATEMENT):
            yield start, min(start + self.ROWS_PER_STATEMENT, count)

    # Transactions

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """A transaction of the engine's own, or a savepoint in the caller's."""
        outermost = not self.in_transaction
        with transaction.atomic(self.alias):
            self._begin(outermost)
            yield

    def together(self) -> AbstractContextManager[None]:
        """Part of a transaction in which only this object runs statements. They may be batched."""
        return nullcontext()

    def own_transaction(self) -> AbstractContextManager[None]:
        """A transaction, or a savepoint, that is `together` from start to end."""
        return self.transaction()

    def transact(self, work: Callable[[], T], *, own: bool = False) -> T:
        """Run `work` in a transaction. If that is not the caller's, contention is retried."""
        begin = self.own_transaction if own else self.transaction
        for attempt in range(0 if self.in_transaction else CONTENTION_RETRIES):
            try:
                with begin():
                    return work()
            except Error as error:
                if not self._is_deadlock(error):
                    raise
            time.sleep(random.uniform(0, 0.002 * 2**attempt))
        with begin():
            return work()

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
        """Like `atomic(durable=True)`, it does not count the transaction that a test runs in."""
        blocks = self.connection.atomic_blocks
        return self.in_transaction and not (blocks and getattr(blocks[-1], "_from_testcase", False))

    def is_transient(self, error: BaseException) -> bool:
        """Whether the trouble is the database's, so that the same work may succeed later."""
        if isinstance(error, InterfaceError):
            return True
        return isinstance(error, Error) and (self._is_deadlock(error) or self._is_outage(error))

    def is_contention(self, error: BaseException) -> bool:
        """Whether it only lost to another transaction, which is routine."""
        return isinstance(error, Error) and self._is_deadlock(error)

    def disconnect(self) -> None:
        with suppress(Error):
            self.connection.close()

    def is_migrated(self) -> bool:
        self.connection.ensure_connection()
        models = apps.get_app_config("queuety").get_models()
        tables = [model._meta for model in models if not model._meta.proxy]
        columns = ", ".join(f"{t.db_table}.{field.column}" for t in tables for field in t.fields)
        try:
            self.fetch(f"SELECT {columns} FROM {', '.join(t.db_table for t in tables)} LIMIT 0")
        except Error as error:
            if self.is_transient(error):
                raise
            return False
        return True

    # For vendors to fill in

    @abstractmethod
    def locking(self, lock: Lock) -> str:
        """The clause that ends a SELECT."""

    @abstractmethod
    def has_raw_transaction(self) -> bool:
        """Whether the open connection is in a transaction, even one that Django does not know."""

    @abstractmethod
    def _insert(
        self, table: str, columns: list[Column], count: int, ids: bool
    ) -> Iterable[int]: ...

    @abstractmethod
    def _update(self, table: str, columns: list[Column], ids: Sequence[int]) -> None: ...

    @abstractmethod
    def _begin(self, outermost: bool) -> None: ...

    @abstractmethod
    def _is_deadlock(self, error: Error) -> bool: ...

    @abstractmethod
    def _is_outage(self, error: Error) -> bool: ...

    def dedicated_settings(self) -> dict[str, Any]:
        """The settings of a dedicated connection."""
        return deepcopy(self.connection.settings_dict) | {"AUTOCOMMIT": True}

    @property
    def is_private(self) -> bool:
        """Whether other processes cannot open this database."""
        return False

    def better_settings(self) -> str | None:
        """Advice for a database that is set up badly for workers."""
        return None

    def check_storable(self, text: str) -> None:
        """Raises InvalidState if a statement could not carry this value."""
        return

    def index_hint(self, index: str) -> str:
        """What follows a table's name to keep the planner on an index."""
        return ""

    def reserve_writing(self) -> None:
        """Make sure that this transaction, which may read first, will be allowed to write."""
        return

    def revoke(self) -> None:
        """From another thread, end a transaction that would keep the engine from writing."""
        return

    @contextmanager
    def inserting_key(self, digest: str) -> Iterator[None]:
        """Surrounds the insertion of a unique key that others may be inserting too."""
        yield

    def lock_keys(self, table: str, digests: Collection[str]) -> None:
        """Lock the rows of these digests, inserting those that are missing."""
        self.upsert(table, ["digest"], [(digest,) for digest in digests])

    def notify(self) -> None:
        """Wake idle workers once this transaction has committed, where the database can."""
        blocks = self.connection.atomic_blocks
        may_commit = (
            not getattr(blocks[0], "_from_testcase", False)
            if blocks
            else self.connection.autocommit
        )
        if self.CAN_NOTIFY and may_commit:
            self.after_commit(self._notify_now)

    def _notify_now(self) -> None:
        if _notices.take():
            self._wake_workers()

    def _wake_workers(self) -> None:
        """Must not raise: the work is committed, and workers also poll."""
        return

    def listen(self, on_notice: Callable[[], None]) -> int | None:
        """Subscribe to `notify`. Returns a descriptor to wait on before `read_notices`, if any."""
        return None

    def read_notices(self) -> None:
        """Discard what made the descriptor from `listen` readable."""
        return


class _Allowance:
    """Lets a burst through, and then one in each interval."""

    def __init__(self, burst: int, interval: float) -> None:
        self._slack, self._interval, self._free_at = burst * interval, interval, -math.inf

    def take(self) -> bool:
        now = time.monotonic()
        if is_allowed := self._free_at <= now:
            self._free_at = max(self._free_at, now - self._slack) + self._interval
        return is_allowed


_notices = _Allowance(20, NOTICE_INTERVAL)


def placeholders(values: Sized) -> str:
    return f"({', '.join(['%s'] * len(values))})"


@cache
def _readable(table: Table[Any], instant_as_text: str) -> list[str]:
    return [
        instant_as_text.format(name)
        if table.kinds[name] is Kind.INSTANT
        else table.read_as.get(name, name)
        for name in table.columns
    ]
