"""Deleting workflows and jobs with all that is stored about them, for retention and erasure.

Rows are deleted by their primary keys, since on MariaDB any other column would lock gaps.
"""

from collections.abc import Collection, Sequence
from datetime import datetime
from functools import cache

from django.db.models import CASCADE, ForeignObjectRel

from queuety.batched import batched
from queuety.db import slots, workflows
from queuety.db.backends.base import PRIMARY, Database, Lock, placeholders
from queuety.db.jobs import OF_WORKFLOW
from queuety.db.records import Row
from queuety.db.tables import CLOCKS, EVENTS, JOBS, SLOTS, STEPS, WAITS, WORKFLOWS, table_name
from queuety.statuses import Event, Role, WorkflowStatus

JOBS_AT_ONCE = 1000
WORKFLOWS_AT_ONCE = 200
ROWS_AT_ONCE = 3000
ROUNDS_AT_ONCE = 20


def descendants(db: Database, ids: Collection[int], *, only_steps: bool) -> dict[int, int]:
    """Return the parent of each workflow that descends from these."""
    found: dict[int, int] = {}
    source = f"{WORKFLOWS.name} {db.index_hint('queuety_workflow_parent')} WHERE "
    source += "is_step = TRUE AND " * only_steps
    while ids:
        level: dict[int, int] = {}
        for some in batched(ids, WORKFLOWS_AT_ONCE):
            level |= db.fetch_by_id("parent_id", f"{source} parent_id {db.among(some)}")
        ids = level.keys() - found.keys()
        found |= level
    return found


def lock_workflows(db: Database, ids: Collection[int], lock: Lock) -> Collection[int]:
    return db.ids(WORKFLOWS, PRIMARY, f"id {db.among(ids)} ORDER BY id", (), lock) if ids else ()


def stop_workflows(db: Database, ids: Collection[int], memo: str | None, now: datetime) -> None:
    """End workflows with this memo, running no hook or compensation, and delete their work."""
    lock_workflows(db, ids, Lock.WAIT)
    db.execute(
        f"UPDATE {WORKFLOWS.name} {db.index_hint(PRIMARY)} SET memo = %s, status = CASE WHEN "
        f"finished_at IS NULL THEN '{WorkflowStatus.CANCELLED}' ELSE status END, finished_at = "
        "COALESCE(finished_at, %s), wake_at = NULL, overdue_at = NULL, risk = NULL, "
        f"sla_check_at = NULL WHERE id {db.among(ids)}",
        [memo, db.instant(now)],
    )
    owned = f"workflow_id {db.among(ids)}"
    db.delete_ids(WAITS.name, db.fetch_by_id("id", f"{WAITS.name} WHERE {owned}"))
    where = f"{owned} AND (finished_at IS NULL OR worker_id IS NOT NULL)"
    unfinished = db.ids(JOBS, OF_WORKFLOW, where)
    for some in batched(sorted(unfinished), JOBS_AT_ONCE):
        delete_jobs(db, some, now)


def delete_workflows(db: Database, ids: Collection[int]) -> bool:
    """Delete locked workflows that have ended. Return False if only part of their history went."""
    if not ids:
        return True
    for table, key, column in tables_of_workflows():
        owned = f"{column} {db.among(ids)}"
        rows = db.fetch(f"SELECT {key} FROM {table} WHERE {owned} LIMIT {ROWS_AT_ONCE}")
        _delete(db, table, key, rows, owned)
        if len(rows) == ROWS_AT_ONCE:
            return False
    db.rows("Artifact").filter(workflow__in=ids).delete()  # The ORM's signals delete the files.
    workflows.tell_waiters(db, [*ids])
    db.delete_ids(WORKFLOWS.name, ids)
    return True


@cache
def tables_of_workflows() -> list[tuple[str, str, str]]:
    """Return the name, key and column of each of queuety's tables that Django would cascade to."""
    return [
        (meta.db_table, str(meta.pk.column), str(each.field.column))
        for each in WORKFLOWS.model._meta.get_fields(include_hidden=True)
        if isinstance(each, ForeignObjectRel) and each.on_delete is CASCADE
        if (meta := each.field.model._meta).app_label == "queuety"
        if meta.object_name != "Artifact"
    ]


def delete_jobs(db: Database, ids: Collection[int], now: datetime) -> int:
    """Delete jobs and return how many went. A running handler keeps its slots until it returns."""
    if not ids:
        return 0
    source = db.source(JOBS, PRIMARY, f"id {db.among(ids)} ORDER BY id", Lock.WAIT)
    rows = db.fetch_many(["id", "unique_digest", "limits"], source)
    if not (found := [job_id for job_id, _, _ in rows]):
        return 0
    if digests := [digest for _, digest, _ in rows if digest]:
        keys = table_name("UniqueKey")  # A key that is locked is passing to another job.
        owned = f"job_id {db.among(found)}"
        where = f"digest IN {placeholders(digests)} AND {owned} {db.locking(Lock.SKIP)}"
        free = db.fetch(f"SELECT digest FROM {keys} WHERE {where}", digests)
        _delete(db, keys, "digest", free, owned)
    for slot in (held := slots.of_jobs(db, [job_id for job_id, _, limits in rows if limits])):
        slot.free_at = slot.free_at if slot.worker_id else now
    db.save(SLOTS, held)
    db.delete_ids(EVENTS.name, db.ids(EVENTS, "queuety_event_job", f"job_id {db.among(found)}"))
    db.delete_ids(JOBS.name, found)
    return len(found)


def delete_early_history(db: Database, workflow_id: int, by: datetime) -> None:
    """Delete the history from before a time, of a locked run that is continuing as new.

    Only the oldest rows are read, so the cost does not grow with the history that stays.
    """
    for table, at, order, only in (
        (STEPS, "finished_at", "visit", "TRUE"),
        (JOBS, "finished_at", "visit", f"role = '{Role.STEP}' AND worker_id IS NULL"),
        (CLOCKS, "ended_at", "id", "is_latest = FALSE"),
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


def _delete(db: Database, table: str, key: str, rows: Sequence[Row], owned: str) -> None:
    """Delete rows by their keys. A unique key may have passed to other work meanwhile."""
    if key == "id":
        db.delete_ids(table, [row_id for (row_id,) in rows])
    elif keys := [each for (each,) in rows]:
        db.execute(f"DELETE FROM {table} WHERE {key} IN {placeholders(keys)} AND {owned}", keys)
