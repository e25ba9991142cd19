"""Finding the old rows that retention may delete, a bounded number at a time."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any

from queuety.batched import batched
from queuety.db import dismissals
from queuety.db.backends.base import PRIMARY, Database, Lock, placeholders
from queuety.db.deleting import JOBS_AT_ONCE, WORKFLOWS_AT_ONCE
from queuety.db.jobs import OF_WORKFLOW
from queuety.db.records import Row
from queuety.db.tables import JOBS, WAITS, WORKFLOWS, Table, read_instant, table_name
from queuety.statuses import FINAL, JobStatus, Role, WorkflowStatus
from queuety.text import number_for

#: The series of the tally that says when leftovers were last looked for.
_SWEEPS = "sweeps"
_UNFINISHED = str(tuple(map(str, sorted(frozenset(WorkflowStatus) - FINAL))))


def finished(db: Database, table: Table[Any], status: str, by: datetime) -> Iterator[list[int]]:
    """Yield the ids of finished workflows, or of finished standalone jobs, oldest first."""
    count, role = WORKFLOWS_AT_ONCE, ""
    if table is JOBS:
        count, role = JOBS_AT_ONCE, f"AND role = '{Role.JOB}'"
    source = (
        f"{table.name} {db.index_hint(f'{table.name}_finished')} "
        f"WHERE status = %s {role} AND finished_at <= %s"
    )
    columns = ["id", db.INSTANT_AS_TEXT.format("finished_at")]
    after, params = "", list[Any]()
    while rows := db.fetch_many(
        columns,
        f"{source} {after} ORDER BY finished_at, id LIMIT {count}",
        [status, db.instant(by), *params],
    ):
        yield [row_id for row_id, _ in rows]
        last_id, last_at = rows[-1][0], db.instant(datetime.fromisoformat(rows[-1][1]))
        after = "AND finished_at >= %s AND (finished_at > %s OR id > %s)"
        params = [last_at, last_at, last_id]


def lock_finished(
    db: Database, table: Table[Any], ids: list[int], status: str, by: datetime
) -> list[int]:
    """Lock those of the rows that are still that old. Leave out a job whose handler still runs."""
    is_idle = "AND worker_id IS NULL" if table is JOBS else ""
    where = f"id {db.among(ids)} AND status = %s AND finished_at <= %s {is_idle}"
    return db.ids(table, PRIMARY, where, [status, db.instant(by)], Lock.SKIP)


def needed(db: Database, ids: Iterable[int]) -> Iterator[int]:
    """Yield the workflows that have not ended, or have work, an SLA, a failed hook or a waiter."""
    for among in map(db.among, batched(ids, WORKFLOWS_AT_ONCE)):
        for (workflow_id,) in db.fetch(
            f"SELECT workflow_id FROM {JOBS.name} {db.index_hint(OF_WORKFLOW)} "
            f"WHERE workflow_id {among} AND (finished_at IS NULL OR worker_id IS NOT NULL "
            f"OR (role = '{Role.COMPENSATION}' AND status = '{JobStatus.BURIED}') "
            f"OR ({dismissals.is_reported_sql()})) "
            f"UNION SELECT target_id FROM {WAITS.name} WHERE target_id {among} "
            f"UNION SELECT workflow_id FROM {WAITS.name} WHERE workflow_id {among} AND owns "
            f"UNION SELECT id FROM {WORKFLOWS.name} WHERE id {among} "
            "AND (finished_at IS NULL OR sla_check_at IS NOT NULL)"
        ):
            yield workflow_id


def with_unfinished_parent(db: Database, ids: Collection[int]) -> Iterable[Row]:
    """Return the id, the end and the parent's memo of each workflow whose parent may go on."""
    ended_at = db.INSTANT_AS_TEXT.format("child.finished_at")
    sql = (
        f"SELECT child.id, {ended_at}, parent.memo FROM {WORKFLOWS.name} child "
        f"JOIN {WORKFLOWS.name} parent ON parent.id = child.parent_id "
        f"WHERE child.id {db.among(ids)} AND parent.status IN {_UNFINISHED}"
    )
    return [(i, at and read_instant(at), memo) for i, at, memo in db.fetch(sql)] if ids else []


def begin_sweep(db: Database, now: datetime, interval: timedelta) -> bool:
    """Return whether no process has swept within the interval, and if so note that this one does.

    Two processes may both be told to sweep, which only wastes some work.
    """
    tallies, row_id = db.rows("Tally"), number_for(_SWEEPS)
    if tallies.filter(pk=row_id, updated_at__gt=now - interval, updated_at__lte=now).exists():
        return False
    at = db.instant(now)
    db.upsert(
        table_name("Tally"),
        ["id", "series", "period", "handler", "failed", "bucket", "count", "seconds", "updated_at"],
        [(row_id, _SWEEPS, at, "", False, 0, 0, 0, at)],
        "updated_at = excluded.updated_at",
    )
    return True


def definitions_with(db: Database, kinds: Collection[str]) -> set[str]:
    """Return the digests of the definitions that have a step of one of these kinds."""
    tests = " OR ".join(["content LIKE %s"] * len(kinds))
    sql = f"SELECT digest FROM {table_name('Definition')} WHERE {tests}"
    return {digest for (digest,) in db.fetch(sql, [f'%"kind":"{kind}"%' for kind in kinds])}


def unfinished_with(db: Database, digests: Collection[str]) -> dict[str, dict[int, int]]:
    """Return the sizes of the states, by definition and id, of runs that could still go on."""
    found = defaultdict[str, dict[int, int]](dict)
    for some in batched(digests, db.ROWS_PER_STATEMENT):
        for digest, workflow_id, size in db.fetch(
            f"SELECT definition_digest, id, state_size FROM {WORKFLOWS.name} "
            f"WHERE status IN {_UNFINISHED} AND definition_digest IN {placeholders(some)}",
            some,
        ):
            found[digest][workflow_id] = size
    return found
