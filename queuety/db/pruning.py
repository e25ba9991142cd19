"""Finding and deleting old rows, a bounded number at a time."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime, timedelta
from typing import Any

from queuety.batched import batched
from queuety.db import dismissals
from queuety.db.backends.base import PRIMARY, Database, Lock, placeholders
from queuety.db.jobs import OF_WORKFLOW
from queuety.db.tables import EVENTS, JOBS, STEPS, WAITS, WORKFLOWS, Table, table_name
from queuety.statuses import FINAL, Event, JobStatus, Role, WorkflowStatus
from queuety.text import number_for

JOBS_AT_ONCE = 1000
WORKFLOWS_AT_ONCE = 200
ROWS_AT_ONCE = 3000
ROUNDS_AT_ONCE = 20

#: The models whose rows go with their workflow.
_HISTORY = (
    "LogEvent",
    "Step",
    "Job",
    "Signal",
    "Wait",
    "EventWait",
    "Join",
    "ItemPage",
    "Chunk",
    "SlaClock",
)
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


def delete_jobs(db: Database, ids: list[int], status: str, by: datetime) -> list[int]:
    """Delete jobs and return their ids. Keep any that was retried, or whose handler still runs."""
    found = db.fetch_by_id(
        "unique_digest",
        f"{JOBS.name} {db.index_hint(PRIMARY)} WHERE id {db.among(ids)} AND status = %s "
        f"AND finished_at <= %s AND worker_id IS NULL {db.locking(Lock.SKIP)}",
        [status, db.instant(by)],
    )
    if digests := [digest for digest in found.values() if digest]:
        keys = table_name("UniqueKey")  # A key that is locked is passing to another job.
        where = f"digest IN {placeholders(digests)} AND job_id {db.among(found)}"
        free = db.fetch(f"SELECT digest FROM {keys} WHERE {where} {db.locking(Lock.SKIP)}", digests)
        _delete_keys(db, keys, [digest for (digest,) in free])
    if found:
        source = (
            f"{EVENTS.name} {db.index_hint('queuety_event_job')} WHERE job_id {db.among(found)}"
        )
        db.delete_ids(EVENTS.name, db.fetch_by_id("id", source))
        db.delete_ids(JOBS.name, found)
    return list(found)


def unneeded(db: Database, ids: list[int]) -> list[int]:
    """Return the workflows with no work, running SLA, failed hook, waiter or unfinished parent."""
    if not ids:
        return []
    needed = db.fetch(
        f"SELECT workflow_id FROM {JOBS.name} {db.index_hint(OF_WORKFLOW)} "
        f"WHERE workflow_id {db.among(ids)} AND (finished_at IS NULL OR worker_id IS NOT NULL "
        f"OR (role = '{Role.COMPENSATION}' AND status = '{JobStatus.BURIED}') "
        f"OR ({dismissals.is_reported_sql()})) "
        f"UNION SELECT id FROM {WORKFLOWS.name} WHERE id {db.among(ids)} "
        "AND sla_check_at IS NOT NULL "
        f"UNION SELECT target_id FROM {WAITS.name} WHERE target_id {db.among(ids)} "
        f"UNION SELECT workflow_id FROM {WAITS.name} WHERE workflow_id {db.among(ids)} AND owns "
        f"UNION SELECT child.id FROM {WORKFLOWS.name} child JOIN {WORKFLOWS.name} parent "
        f"ON parent.id = child.parent_id "
        f"WHERE child.id {db.among(ids)} AND parent.status IN {_UNFINISHED}"
    )
    return sorted(set(ids).difference(workflow_id for (workflow_id,) in needed))


def delete_workflows(db: Database, ids: list[int]) -> bool:
    """Delete locked workflows. Return False if there was only time for part of their history."""
    if not ids:
        return True
    owned = f"WHERE workflow_id {db.among(ids)}"
    for table in map(table_name, _HISTORY):
        rows = db.fetch_by_id("id", f"{table} {owned} LIMIT {ROWS_AT_ONCE}")
        db.delete_ids(table, rows)
        if len(rows) == ROWS_AT_ONCE:
            return False
    # The ORM's signals delete the files.
    db.rows("Artifact").filter(workflow__in=ids).delete()
    keys = table_name("IdempotencyKey")
    held = [key for (key,) in db.fetch(f"SELECT digest FROM {keys} {owned}")]
    for some in batched(held, ROWS_AT_ONCE):  # A unique key may have passed to a new run by now.
        db.execute(f"DELETE FROM {keys} {owned} AND digest IN {placeholders(some)}", some)
    # By their keys, since on MariaDB a delete by any other column would lock gaps.
    dismissed = db.rows("Dismissal").filter(workflow__in=ids).values_list("pk", flat=True)
    db.rows("Dismissal").filter(pk__in=list(dismissed)).delete()
    db.delete_ids(WORKFLOWS.name, ids)
    return True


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
    listed = list(digests)
    for start in range(0, len(listed), db.ROWS_PER_STATEMENT):
        some = listed[start : start + db.ROWS_PER_STATEMENT]
        for digest, workflow_id, size in db.fetch(
            f"SELECT definition_digest, id, state_size FROM {WORKFLOWS.name} "
            f"WHERE status IN {_UNFINISHED} AND definition_digest IN {placeholders(some)}",
            some,
        ):
            found[digest][workflow_id] = size
    return found


def _delete_keys(db: Database, table: str, digests: list[str]) -> None:
    if digests:
        db.execute(f"DELETE FROM {table} WHERE digest IN {placeholders(digests)}", digests)


def delete_early_history(db: Database, workflow_id: int, by: datetime) -> None:
    """Delete the steps, jobs and log from before a time, of a locked run that is continuing as new.

    Only the oldest rows are read, so the cost does not grow with the history that stays.
    """
    for table, at, order, only in (
        (STEPS, "finished_at", "visit", "TRUE"),
        (JOBS, "finished_at", "visit", f"role = '{Role.STEP}' AND worker_id IS NULL"),
        (EVENTS, "created_at", "id", f"event <> '{Event.WORKFLOW_STARTED}'"),
    ):
        oldest = (
            f"(SELECT id, {at} FROM {table.name} WHERE workflow_id = %s AND {only} "
            f"ORDER BY {order} LIMIT {ROWS_AT_ONCE}) oldest WHERE {at} <= %s"
        )
        for _ in range(ROUNDS_AT_ONCE):
            ids = db.fetch_by_id("id", oldest, [workflow_id, db.instant(by)])
            db.delete_ids(table.name, ids)
            if len(ids) < ROWS_AT_ONCE:
                break
