"""MySQL and MariaDB. A statement must fit in one packet, and locks may reach beyond their rows.

They share a class, because only a connected server can say which of the two it is.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain
from typing import Any

from django.db import Error
from django.db.backends.utils import CursorWrapper

from queuety.conf import settings
from queuety.db.backends.base import PRIMARY, Column, Database, Lock, placeholders
from queuety.db.tables import R, Table
from queuety.exceptions import InvalidState

# A row changed since the snapshot, a deadlock, or a conflict in a replication group.
_DEADLOCKS = (1020, 1213, 3101)
# Disk or table full, too many connections, shutdown, lock wait, read-only, killed, timed out.
_OUTAGES = (1021, 1114, 1040, 1053, 1205, 1290, 1836, 1317, 1927, 1969)
# MySQL's own codes for timed out, offline, cut off from its group, unavailable, killed and idle.
_OUTAGES_OF_MYSQL = (3024, 3032, 3100, 3168, 3169, 4031)
# No such column, table or index, no privilege, or a table whose definition has just changed.
_SCHEMA_CHANGES = (1054, 1146, 1176, 1142, 1143, 1412)
# A lock that was not granted at once, on MariaDB and on MySQL.
_LOCK_REFUSED = (1205, 3572)
_TRANSACTION_IN_PROGRESS = 1568
# The server, or the user, has no connection to spare.
_SERVER_IS_FULL = (1040, 1203, 1226)
_CONNECTION_ERRORS = (*range(1152, 1162), *range(2000, 3000))
_SMALLEST_PACKET = 2**20  # What any server in real use allows.
_ROW_MARGIN = 2**17  # Room for the rest of a row, beside its one large value.
_LONG_STATEMENT = 2000
#: A key in the settings of a dedicated connection, and on its driver once MariaDB has been told.
_IDLE_TIMEOUT = "QUEUETY_IDLE_TRANSACTION_TIMEOUT"


class MySQL(Database):
    OLDEST_VERSION = (8, 4)
    NOW = "UTC_TIMESTAMP(6)"
    INSTANT_AS_TEXT = "CONCAT({}, 'Z')"
    JOINED = "CONCAT({}, ' ', {})"
    UNION_MEMBER = "({})"
    CAN_NOTIFY = False
    ROWS_PER_STATEMENT = 250  # FIELD() searches its arguments for each row.
    CHARACTERS_PER_STATEMENT = (_SMALLEST_PACKET - _ROW_MARGIN) // 4

    _id_step = 0

    @property
    def is_mariadb(self) -> bool:
        if self.connection.connection is None:
            self.connection.ensure_connection()  # Django would open another only to find this out.
        return bool(self.connection.mysql_is_mariadb)  # type: ignore[attr-defined]

    def _run(self, sql: str, params: Sequence[Any], *options: str) -> CursorWrapper:
        """Run a statement. On MariaDB, `options` change the session's settings while it runs."""
        # Both servers would plan a long list of ids in a way that may scan and lock the table.
        if not self.is_mariadb:
            if len(sql) > _LONG_STATEMENT and sql.startswith(("SELECT ", "UPDATE ")):
                sql = sql.replace(" ", " /*+ SET_VAR(range_optimizer_max_mem_size = 0) */ ", 1)
            return super()._run(sql, params)
        if len(sql) > _LONG_STATEMENT:
            options += ("in_predicate_conversion_threshold = 0",)
        if self._refuses_newer_rows:
            options += ("innodb_snapshot_isolation = OFF",)
        prefix = f"SET STATEMENT {', '.join(options)} FOR " if options else ""
        return super()._run(prefix + sql, params)

    @property
    def _refuses_newer_rows(self) -> bool:
        """Whether MariaDB would end a caller's transaction that locks a row after its snapshot.

        The settings do not tell, since any one transaction may choose REPEATABLE READ.
        """
        if self.dedicated or not self.in_transaction:
            return False
        return self.connection.get_database_version() >= (11, 6, 2)

    def locking(self, lock: Lock) -> str:
        if lock is Lock.LATEST:
            return "" if self.dedicated else "LOCK IN SHARE MODE"
        if lock is Lock.SHARE_OR_SKIP:
            return f"{'LOCK IN SHARE MODE' if self.is_mariadb else 'FOR SHARE'} SKIP LOCKED"
        return {Lock.WAIT: "FOR UPDATE", Lock.SKIP: "FOR UPDATE SKIP LOCKED"}.get(lock, "")

    def index_hint(self, index: str) -> str:
        # The server prefers to scan a small table, and would then wait for unrelated locked rows.
        return f"FORCE INDEX ({index})"

    def correlated_order(self, fixed: str, order: str) -> str:
        """MariaDB would sort if the fixed columns were named, and MySQL if they were not."""
        return f"ORDER BY {order}" if self.is_mariadb else f"ORDER BY {fixed}, {order}"

    def lock_beside_deletions(self, table: Table[R], index: str, where: str) -> list[R]:
        """Lock by id, since a deadlock in the index would end a caller's transaction for good."""
        # The engine retries its own, and a read with no lock is current only at READ COMMITTED.
        if self.dedicated or not self._reads_committed:
            return super().lock_beside_deletions(table, index, where)
        return self.get(table, self.ids(table, index, where), Lock.WAIT)

    def group_key(self, *columns: str) -> str:
        """Group by a digest, since the server would group long text on disk, and ignore case."""
        return f"SHA2(CONCAT_WS(' ', {', '.join(columns)}), 256)"

    def distinct(
        self, table: str, index: str, column: str, where: str = "TRUE", *fixed: str
    ) -> list[str]:
        source, groups = f"{table} {self.index_hint(index)} WHERE {where}", [*fixed, column]
        rows = self.fetch(f"SELECT {column} FROM {source} GROUP BY {', '.join(groups)}")
        return [value for (value,) in rows]

    def delete_ids(self, table: str, ids: Collection[int]) -> None:
        """Look each row up, since even with a hint a list of most of a table's ids is a scan."""
        if ids:
            wanted = f"JSON_TABLE('{sorted(ids)}', '$[*]' COLUMNS (id BIGINT PATH '$')) wanted"
            self.execute(
                f"DELETE {table} FROM {wanted} STRAIGHT_JOIN {table} {self.index_hint(PRIMARY)} "
                f"ON {table}.id = wanted.id"
            )

    @property
    def _reads_committed(self) -> bool:
        level = self.connection.settings_dict["OPTIONS"].get("isolation_level", "read committed")
        return str(level).lower() == "read committed"

    def _insert(self, table: str, columns: list[Column], count: int, ids: bool) -> Iterable[int]:
        values = [list(c.values) * count if c.is_constant else c.values for c in columns]
        names, rows = ", ".join(c.name for c in columns), ",".join([placeholders(columns)] * count)
        sql = f"INSERT INTO {table} ({names}) VALUES {rows}"
        params = list(chain.from_iterable(zip(*values, strict=True)))
        if ids and self.is_mariadb:
            return [new_id for (new_id,) in self.fetch(f"{sql} RETURNING id", params)]
        first = self._insert_row(sql, params, ids)
        if not ids:
            return ()
        # In every lock mode, InnoDB reserves the ids of a list of VALUES in one piece.
        self._id_step = self._id_step or self.fetch("SELECT @@auto_increment_increment")[0][0]
        return range(first, first + count * self._id_step, self._id_step)

    def _update(self, table: str, columns: list[Column], ids: Sequence[int]) -> None:
        keys = ",".join(map(str, ids))
        by_id = f"ELT(FIELD(id, {keys}), {','.join(['%s'] * len(ids))})"
        changes = ", ".join(f"{c.name} = {'%s' if c.is_constant else by_id}" for c in columns)
        self.execute(
            f"UPDATE {table} FORCE INDEX (PRIMARY) SET {changes} WHERE id IN ({keys})",
            [value for column in columns for value in column.values],
        )

    def check_storable(self, text: str) -> None:
        if len(text) <= self.CHARACTERS_PER_STATEMENT:
            return
        # The server would close the connection, which would end the caller's transaction.
        [(limit,)] = self.fetch("SELECT @@max_allowed_packet")
        size = len(text) + sum(map(text.count, "\\\"'"))
        if size + _ROW_MARGIN > limit:
            raise InvalidState(
                f"Cannot store a value of {size:,} bytes: the server's max_allowed_packet is "
                f"{limit:,} bytes. Raise that limit, or keep large data out of the state."
            )

    def _begin(self, outermost: bool) -> None:
        self._id_step = 0  # After a failover, the server may have another.
        if outermost and not self._reads_committed:
            self.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Have the server free the locks of a worker that freezes in an engine's transaction."""
        seconds = self.connection.settings_dict.get(_IDLE_TIMEOUT)
        is_limited = seconds and not self.in_transaction
        if is_limited and not self.is_mariadb:
            # MySQL has one timeout for all idle sessions, so it is short only in the transaction.
            self.execute("SET @queuety_wait = @@wait_timeout, wait_timeout = %s", [seconds])
        elif is_limited and _IDLE_TIMEOUT not in vars(self.connection.connection):
            self.execute("SET SESSION idle_transaction_timeout = %s", [seconds])
            vars(self.connection.connection)[_IDLE_TIMEOUT] = seconds
        try:
            with super().transaction():
                yield
        finally:
            if is_limited and self.connection.connection is not None and not self.is_mariadb:
                with suppress(Error):  # The transaction may have committed. A new session is fine.
                    self.execute("SET wait_timeout = @queuety_wait")

    def _on_conflict(self, key: str, changes: str) -> str:
        if not self.is_mariadb:
            return f"AS excluded ON DUPLICATE KEY UPDATE {changes}"
        return "ON DUPLICATE KEY UPDATE " + re.sub(r"excluded\.(\w+)", r"VALUES(\1)", changes)

    @contextmanager
    def inserting_key(self, digest: str) -> Iterator[None]:
        # Two transactions that wait for the same uncommitted key deadlock if it is rolled back,
        # so they queue here instead. If the wait runs out, the key's uniqueness still holds.
        self.fetch("SELECT GET_LOCK(%s, @@innodb_lock_wait_timeout)", [digest])
        try:
            yield
        finally:
            self.fetch("SELECT RELEASE_LOCK(%s)", [digest])

    def lock_keys(self, table: str, digests: Collection[str]) -> None:
        try:
            if len(digests) > 1 and self._lock_keys_at_once(table, sorted(digests)):
                return
        except Error as error:
            if _code(error) not in _LOCK_REFUSED or not self.has_raw_transaction():
                raise
        # One at a time: the server sees no deadlock that involves a named lock.
        for digest in sorted(digests):
            with self.inserting_key(digest):
                super().lock_keys(table, [digest])

    def _lock_keys_at_once(self, table: str, digests: list[str]) -> bool:
        """Lock keys without waiting for any. Return False, or raise, if one is in use."""
        values = ",".join(["(%s)"] * len(digests))
        sql = f"INSERT INTO {table} (digest) VALUES {values} ON DUPLICATE KEY UPDATE digest=digest"
        if self.is_mariadb:
            self._run(sql, digests, "innodb_lock_wait_timeout = 0").close()
            return True
        # MySQL's INSERT always waits. So a read locks the keys that exist, while named locks keep
        # others from inserting the rest. Above READ COMMITTED, that read would lock gaps too.
        if not self._reads_committed:
            return False
        try:
            names = " AND ".join(["GET_LOCK(%s, 0)"] * len(digests))
            if has_names := bool(self.fetch(f"SELECT {names}", digests)[0][0]):
                source = f"{table} FORCE INDEX (PRIMARY) WHERE digest IN {placeholders(digests)}"
                self.fetch(f"SELECT 1 FROM {source} FOR UPDATE NOWAIT", digests)
                self.execute(sql, digests)
            return has_names
        finally:
            self.execute(f"DO {', '.join(['RELEASE_LOCK(%s)'] * len(digests))}", digests)

    def has_raw_transaction(self) -> bool:
        if self.is_mariadb:
            return bool(self.fetch("SELECT @@in_transaction")[0][0])
        try:  # This changes nothing, and MySQL refuses it only in a transaction.
            self.execute("SET @@transaction_read_only = @@transaction_read_only")
        except Error as error:
            if _code(error) != _TRANSACTION_IN_PROGRESS:
                raise
            return True
        return False

    def may_be_full(self, error: BaseException) -> bool:
        return _code(error) in _SERVER_IS_FULL

    def statement_canceller(self) -> Callable[[], object]:
        # mysqlclient gives the id only when idle.
        session_id = self.connection.connection.thread_id()

        def cancel() -> None:
            other = self.connection.get_new_connection(self.connection.get_connection_params())
            with closing(other):
                other.cursor().execute(f"KILL QUERY {session_id:d}")

        return cancel

    def _is_deadlock(self, error: Error) -> bool:
        return _code(error) in _DEADLOCKS

    def _is_outage(self, error: Error) -> bool:
        return _code(error) in _OUTAGES + _OUTAGES_OF_MYSQL + _CONNECTION_ERRORS

    def _is_missing_table(self, error: Error) -> bool:
        return _code(error) in _SCHEMA_CHANGES

    def better_settings(self) -> str | None:
        if self._reads_committed:
            return None
        return (
            'Remove its "isolation_level" option. Above READ COMMITTED, a transaction that signals '
            "or controls a workflow locks gaps in indexes, and holds up other workflows too."
        )

    def dedicated_settings(self) -> dict[str, Any]:
        dedicated = super().dedicated_settings()
        options = {"connect_timeout": 5, "read_timeout": 60} | dedicated["OPTIONS"]
        dedicated["OPTIONS"] = options | {"isolation_level": "read committed"}
        dedicated[_IDLE_TIMEOUT] = math.ceil(settings().worker_timeout)
        return dedicated


def _code(error: BaseException) -> object:
    return next(iter(error.args), None)
