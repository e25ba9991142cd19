"""What dispatch looks up by digest: definitions and idempotency keys.

A dispatch relies on a stored definition from its look until its commit, and retention cannot see
its run in the meantime. So retention locks a definition's rows before it looks for runs:

- A dispatch that comes after the lock passes over those rows, and stores a copy of its own.
- A dispatch that came before holds a shared lock on MySQL and MariaDB, so retention skips that row.
  On PostgreSQL a row lock would be a write, so retention waits for the table's users instead.

No dispatch waits for retention, except on SQLite, which has one writer at a time.
"""

import json
import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

from queuety.db.backends.base import PRIMARY, Database, Lock, placeholders
from queuety.db.tables import WORKFLOWS, table_name

CHEAP_TO_SEND = 8000
DEFINITIONS_AT_ONCE = 1000
RUNS_AT_ONCE = 10_000
#: The pauses, in seconds, while retention waits for open dispatches. Then it gives up.
DISPATCH_WAITS = (0.005, 0.02, 0.05, 0.1, 0.2)

_CHILD = re.compile(r'"child":"([0-9a-f]{32})"')
_NEWEST = "(SELECT MAX(id) FROM {table} WHERE digest = %s)"
#: Each finds a row of a digest that retention has neither locked nor deleted.
_USABLE = {
    "sqlite": "SELECT 1 FROM {table} WHERE digest = %s LIMIT 1",
    # Locking or deleting a row sets its xmax, which even an older snapshot sees.
    "postgresql": "SELECT 1 FROM {table} WHERE digest = %s AND xmax = 0 LIMIT 1",
    # Only the outer read locks. Locking by the digest, or by a null id, could lock a gap.
    "mysql": f"SELECT 1 FROM {{table}} WHERE {_NEWEST} IS NOT NULL AND id = {_NEWEST}",
}


def definition_content(db: Database, digest: str) -> str | None:
    sql = f"SELECT content FROM {table_name('Definition')} WHERE digest = %s LIMIT 1"
    rows = db.fetch(sql, [digest]) or db.fetch(f"{sql} {db.locking(Lock.LATEST)}", [digest])
    return rows[0][0] if rows else None


def usable_definition(vendor: str) -> str:
    """Return a query that finds a row if a dispatch may rely on the definition with a digest."""
    return _USABLE[vendor].format(table=table_name("Definition"))


def keep_definition(db: Database, digest: str, content: str) -> None:
    """Store a definition if it is missing. Retention or a rollback may remove it at any time."""
    table = table_name("Definition")
    stored = f"{usable_definition(db.connection.vendor)} {db.locking(Lock.SHARE_OR_SKIP)}"
    if db.DEFERS_WRITES and len(content) <= CHEAP_TO_SEND:
        sql = f"INSERT INTO {table} (digest, content) SELECT %s, %s WHERE NOT EXISTS ({stored})"
        db.execute(sql, [digest, content, digest])
    elif not db.fetch(stored, [digest] * stored.count("%s")):
        db.execute(f"INSERT INTO {table} (digest, content) VALUES (%s, %s)", [digest, content])


def renew_definition(db: Database, digest: str, content: str) -> None:
    """Keep a definition for a run that exists already.

    On SQLite, retention takes a second look only at new runs, so the definition gets a new row.
    """
    if not db.locking(Lock.SKIP):
        db.execute(f"DELETE FROM {table_name('Definition')} WHERE digest = %s", [digest])
    keep_definition(db, digest, content)


def definition_ids(db: Database) -> dict[int, str]:
    """Return the digest of every stored definition, by the id of its row."""
    return db.fetch_by_id("digest", table_name("Definition"))


def child_digests(db: Database) -> set[str]:
    """Return the digests of the definitions that some stored definition may start."""
    sql = f"SELECT content FROM {table_name('Definition')} WHERE content LIKE %s"
    rows = db.fetch(sql, ['%"child":"%'])
    return {digest for (content,) in rows for digest in _CHILD.findall(content)}


def digests_of_runs(db: Database, newest: int) -> Iterator[set[str]]:
    """Yield the digests that runs have, a page at a time, going back from the run `newest`."""
    source = f"{WORKFLOWS.name} {db.index_hint(PRIMARY)} WHERE id <= %s ORDER BY id DESC"
    page = f"SELECT id, definition_digest FROM {source} LIMIT {RUNS_AT_ONCE}"
    sql = f"SELECT definition_digest, MIN(id) FROM ({page}) page GROUP BY definition_digest"
    while rows := db.fetch(sql, [newest]):
        yield {digest for digest, _ in rows}
        newest = min(oldest for _, oldest in rows) - 1


def delete_unused(db: Database, ids: Collection[int], searched_to: int) -> int:
    """Delete those of these definitions that nothing needs, and return how many went.

    The caller is in a transaction, and has found no run of them up to the id `searched_to`.
    """
    table = table_name("Definition")
    source = f"{table} {db.index_hint(PRIMARY)} WHERE id {db.among(ids)} {db.locking(Lock.SKIP)}"
    locked = db.fetch(f"SELECT id, digest, content FROM {source}")
    if not locked or not _wait_for_dispatches(db):
        return 0
    # Parents first: a parent's definition goes only once its runs can start no more children.
    needed = child_digests(db)
    names = {row_id: name for row_id, _, content in locked if (name := _name_in(content))}
    if listed := sorted(set(names.values())):
        # Only SQLite commits ids in order, and there a long search would stop all other writers.
        after = 0 if db.locking(Lock.SKIP) else searched_to
        where = f"name IN {placeholders(listed)} AND id > %s"
        source = db.source(WORKFLOWS, "queuety_workflow_name", where)
        sql = f"SELECT DISTINCT definition_digest FROM {source}"
        needed.update(digest for (digest,) in db.fetch(sql, [*listed, after]))
    unused = [row_id for row_id, digest, _ in locked if row_id in names and digest not in needed]
    db.delete_ids(table, unused)
    return len(unused)


def _name_in(content: str) -> str | None:
    """Return the name that a definition's runs have, or None if the definition is damaged."""
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(content)["name"])
    return None


def _wait_for_dispatches(db: Database) -> bool:
    """Return whether all transactions that had looked at definitions by now have ended in time."""
    if db.connection.vendor != "postgresql":
        return True
    # A prepared transaction has no process, and its identifier may have changed.
    sql = (
        "SELECT virtualtransaction, pid IS NULL FROM pg_locks WHERE relation = %s::regclass "
        "AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) "
        "AND pid IS DISTINCT FROM pg_backend_pid() AND mode IN "
        "('AccessShareLock', 'RowExclusiveLock')"
    )
    table = [table_name("Definition")]
    users = {name for name, _ in db.fetch(sql, table)}
    for pause in DISPATCH_WAITS:
        if not users:
            break
        time.sleep(pause)
        users = {name for name, is_prepared in db.fetch(sql, table) if is_prepared or name in users}
    return not users
