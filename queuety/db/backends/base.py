"""What the engine asks of a database. Each vendor's module fills in its SQL."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from functools import cache
from typing import Any, ClassVar

from queuety.batched import batched
from queuety.db.backends.connection import Connection
from queuety.db.records import UNSAVED, Row
from queuety.db.tables import Kind, R, Table

PRIMARY = "PRIMARY"
MAX_UNION = 500  # SQLite allows no more.


class Lock(Enum):
    NONE = auto()
    LATEST = auto()  # Read the latest committed row, even in a transaction with an older snapshot.
    WAIT = auto()
    SKIP = auto()
    SHARE_OR_SKIP = auto()  # Only MySQL and MariaDB take this lock.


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


class Database(Connection):
    """A connection that reads and writes the engine's records, many to a statement."""

    NOW: ClassVar[str]
    #: Turns an instant into ISO text in UTC, which is quicker to read than a driver's datetime.
    INSTANT_AS_TEXT: ClassVar[str]
    #: SQL that joins two values into one text, with a space between.
    JOINED: ClassVar[str] = "{} || ' ' || {}"
    #: How many characters of the offset `+00:00` to drop from an instant that is written.
    OFFSET_LENGTH: ClassVar[int] = 6
    #: Makes a query that has a LIMIT fit to be part of a UNION.
    UNION_MEMBER: ClassVar[str] = "SELECT * FROM ({})"
    ROWS_PER_STATEMENT: ClassVar[int]

    def fetch_many(
        self, columns: Sequence[str], source: str, params: Sequence[Any] = ()
    ) -> Sequence[Sequence[Any]]:
        """Fetch a result that may have hundreds of rows. `source` is all that follows FROM."""
        return self.fetch(f"SELECT {', '.join(columns)} FROM {source}", params)

    def fetch_by_id(self, column: str, source: str, params: Sequence[Any] = ()) -> dict[int, Any]:
        return {row[0]: row[1] for row in self.fetch_many(["id", column], source, params)}

    def instant(self, moment: datetime) -> str:
        """Return a UTC datetime as a parameter."""
        return moment.isoformat(" ")[: -self.OFFSET_LENGTH or None]

    def among(self, ids: Iterable[int]) -> str:
        """Return the SQL that follows a column to test it against some ids."""
        return f"IN ({','.join(map(int.__repr__, ids))})"

    def among_bound(self, ids: Iterable[int]) -> tuple[str, list[str]]:
        """Return the same test with its parameters, for a frequent statement that is prepared."""
        return self.among(ids), []

    def now(self) -> datetime:
        """Return the time by the database's clock."""
        return datetime.fromisoformat(
            self.fetch(f"SELECT {self.INSTANT_AS_TEXT.format(self.NOW)}")[0][0]
        )

    def select(
        self,
        table: Table[R],
        index: str,
        where: str,
        params: Sequence[Any] = (),
        lock: Lock = Lock.NONE,
    ) -> list[R]:
        columns = _readable(table, self.INSTANT_AS_TEXT)
        return table.read(self.fetch_many(columns, self.source(table, index, where, lock), params))

    def source(self, table: Table[R], index: str, where: str, lock: Lock = Lock.NONE) -> str:
        """Return all that follows FROM in a query that reads a table by one of its indexes."""
        return f"{table.name} {self.index_hint(index)} WHERE {where} {self.locking(lock)}"

    def ids(
        self,
        table: Table[R],
        index: str,
        where: str,
        params: Sequence[Any] = (),
        lock: Lock = Lock.NONE,
    ) -> list[int]:
        return [
            i for (i,) in self.fetch_many(["id"], self.source(table, index, where, lock), params)
        ]

    def select_each(
        self, table: Table[R], index: str, where: str, groups: Sequence[Row], lock: Lock
    ) -> list[R]:
        """Select once for each group of parameters, in two statements. The order is not kept."""
        if len(groups) == 1:
            return self.select(table, index, where, groups[0], lock)
        ids = self.fetch_each("id", self.source(table, index, where, lock), groups)
        return self.get(table, ids, lock)

    def fetch_each(self, column: str, source: str, groups: Sequence[Row]) -> list[Any]:
        """Read a column once for each group of parameters, and return all the values together."""
        query, values = self.UNION_MEMBER.format(f"SELECT {column} AS value FROM {source}"), []
        for some in batched(groups, MAX_UNION):
            union = f"({' UNION ALL '.join([query] * len(some))}) AS everything"
            params = [value for group in some for value in group]
            values += [value for (value,) in self.fetch_many(["value"], union, params)]
        return values

    def get(self, table: Table[R], ids: Iterable[int], lock: Lock = Lock.NONE) -> list[R]:
        if not (ordered := sorted(ids)):
            return []
        among, params = self.among_bound(ordered)
        return self.select(table, PRIMARY, f"id {among} ORDER BY id", params, lock)

    def newest_id(self, table: Table[R]) -> int:
        return int(self.fetch(f"SELECT MAX(id) FROM {table.name}")[0][0] or 0)

    def distinct(
        self, table: str, index: str, column: str, where: str = "TRUE", *fixed: str
    ) -> list[str]:
        """Return a column's distinct values, reading only one entry of the index for each.

        `fixed` are the columns that come before it in the index, to which `where` gives one value.
        """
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
        """Insert records, with `constants` in other columns. With `ids`, they get their ids."""
        if len(records) == 1:
            self._insert_one(table, records[0], ids, constants)
        elif records:
            self._insert_many(table, records, ids, constants)

    def insert_while_locking(self, table: Table[R], record: R, other_id: int) -> bool:
        """Insert a record in a statement that locks another row. Return False if that has gone."""
        source = self.source(table, PRIMARY, f"id = {other_id:d}", Lock.WAIT)
        self._insert_one(table, record, True, {}, source)
        return record.id != UNSAVED

    def _insert_one(
        self, table: Table[R], record: R, ids: bool, row: dict[str, Any], source: str = ""
    ) -> None:
        for name, value in zip(table.columns, table.row_of(record), strict=True):
            if value is not None and name != "id":
                row[name] = value
        self._to_parameters(table, row)
        marks = placeholders(row)
        values = f"SELECT {marks[1:-1]} FROM {source}" if source else f"VALUES {marks}"
        sql = f"INSERT INTO {table.name} ({', '.join(row)}) {values}"
        record.id = self._insert_row(sql, [*row.values()], ids)

    def _to_parameters(self, table: Table[R], row: dict[str, Any]) -> None:
        for name in row.keys() & table.words:
            row[name] = str(row[name])
        for name in row.keys() & table.instants:
            row[name] = row[name] and self.instant(row[name])
        self.check_storable("".join([value for value in row.values() if type(value) is str]))

    def _insert_row(self, sql: str, params: list[Any], ids: bool) -> int:
        with self._run(sql, params) as cursor:
            return int(cursor.lastrowid) if cursor.rowcount else UNSAVED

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
        changed = [(new, r.stored) for r in records if (new := changing(r)) != r.stored]
        if len(changed) == 1:
            values = zip(table.changing, *changed[0], strict=True)
            row = {name: after for name, after, before in values if after != before}
            self._to_parameters(table, row)
            self._set(table, row, changed[0][0][:1])
        elif changed:
            self._save_many(table, changed)

    def _save_many(self, table: Table[R], changed: list[tuple[Row, Row]]) -> None:
        new, old = (list(zip(*rows, strict=True)) for rows in zip(*changed, strict=True))
        columns = [
            self._column(table, name, after)
            for name, after, before in zip(table.changing, new, old, strict=True)
            if after != before
        ]
        for start, stop in self._parts(len(changed), columns):
            parts, ids = [column.part(start, stop) for column in columns], new[0][start:stop]
            if all(column.is_constant for column in parts):
                self._set(table, {part.name: part.values[0] for part in parts}, ids)
            else:
                self._update(table.name, parts, ids)

    def _set(self, table: Table[R], row: dict[str, Any], ids: Iterable[int]) -> None:
        among, params = self.among_bound(ids)
        sql = f"UPDATE {table.name} {self.index_hint(PRIMARY)} SET {' = %s, '.join(row)} = %s"
        self.execute(f"{sql} WHERE id {among}", [*row.values(), *params])

    def delete(self, table: Table[R], records: Sequence[R]) -> None:
        self.delete_ids(table.name, [record.id for record in records])

    def delete_ids(self, table: str, ids: Collection[int]) -> None:
        if ids:
            self.execute(f"DELETE FROM {table} WHERE id {self.among(ids)}")

    def upsert(
        self, table: str, columns: Sequence[str], rows: Iterable[Row], changes: str = ""
    ) -> None:
        """Insert or lock rows whose first column is their primary key, in the order of that key.

        `changes` are the assignments for rows that exist, where `excluded.x` is the new value.
        """
        key = columns[0]
        for some in batched(sorted(rows), self.ROWS_PER_STATEMENT):
            self.execute(
                f"INSERT INTO {table} ({', '.join(columns)}) "
                f"VALUES {', '.join([placeholders(columns)] * len(some))} "
                f"{self._on_conflict(key, changes or f'{key} = excluded.{key}')}",
                [value for row in some for value in row],
            )

    def lock_counters(self, table: str, column: str, ids: Collection[int]) -> None:
        """Lock rows in the order of their ids. Insert those that are missing, with a count of 0."""
        self.upsert(table, ["id", column], [(each, 0) for each in ids])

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
        """Yield the ranges of rows that fit in one statement each."""
        texts = [column for column in columns if column.kind is Kind.TEXT]
        for start in range(0, count, self.ROWS_PER_STATEMENT):
            yield from self._fitting(texts, start, min(start + self.ROWS_PER_STATEMENT, count))

    def _fitting(self, texts: list[Column], start: int, stop: int) -> Iterator[tuple[int, int]]:
        parts = [column.part(start, stop) for column in texts]
        characters = sum(
            sum(map(len, filter(None, part.values))) * (stop - start if part.is_constant else 1)
            for part in parts
        )
        if characters > self.CHARACTERS_PER_STATEMENT:
            if stop - start > 1:
                middle = (start + stop) // 2
                yield from self._fitting(texts, start, middle)
                yield from self._fitting(texts, middle, stop)
                return
            self.check_storable("".join(part.values[0] or "" for part in parts))
        yield start, stop

    # For vendors to fill in

    @abstractmethod
    def locking(self, lock: Lock) -> str:
        """Return the clause that ends a SELECT which takes this lock."""

    @abstractmethod
    def _insert(
        self, table: str, columns: list[Column], count: int, ids: bool
    ) -> Iterable[int]: ...

    @abstractmethod
    def _update(self, table: str, columns: list[Column], ids: Sequence[int]) -> None: ...

    def check_storable(self, text: str) -> None:
        """Raise InvalidState if a statement could not carry this value."""
        return

    def index_hint(self, index: str) -> str:
        """Return what follows a table's name to keep the planner on an index."""
        return ""

    def correlated_order(self, fixed: str, order: str) -> str:
        """Return a subquery's ORDER BY. `fixed` orders the columns that the outer query fixes."""
        return f"ORDER BY {order}"

    def lock_beside_deletions(self, table: Table[R], index: str, where: str) -> list[R]:
        """Lock rows by an index whose other entries may be being deleted, without a deadlock.

        The caller must ensure that no row comes to match `where` meanwhile.
        """
        return self.select(table, index, where, (), Lock.WAIT)

    def group_key(self, *columns: str) -> str:
        """Return what follows GROUP BY to group long texts that are exactly equal."""
        return ", ".join(columns)

    @contextmanager
    def inserting_key(self, digest: str) -> Iterator[None]:
        """Surround the insertion of a unique key that other transactions may be inserting too."""
        yield

    def lock_keys(self, table: str, digests: Collection[str]) -> None:
        """Lock the rows of these digests, inserting those that are missing."""
        self.upsert(table, ["digest"], [(digest,) for digest in digests])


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
