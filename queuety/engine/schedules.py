"""Changing the rows of schedules, under their locks."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from queuety import clock
from queuety.db import Database, schedules

if TYPE_CHECKING:
    from queuety.models import Schedule

T = TypeVar("T")


def change(
    db: Database, key: str, work: Callable[["Schedule"], T], *, create: bool = False
) -> T | None:
    """Lock a schedule's row, let `work` change it, and save it. Return None if there is no row."""

    def locked() -> T | None:
        if create:
            schedules.create_or_lock(db, key, clock.now())
        if not (row := db.rows("Schedule").select_for_update().filter(key=key).first()):
            return None
        result = work(row)
        row.save(using=db.alias)
        return result

    return db.transact(locked)


def advance(db: Database, keys: Sequence[str], work: Callable[[list["Schedule"]], T]) -> T:
    """Let `work` change the progress of those schedules that nobody else has locked."""

    def locked() -> T:
        rows = db.rows("Schedule").select_for_update(skip_locked=True).in_bulk(keys)
        result = work(found := [rows[key] for key in keys if key in rows])
        schedules.save_progress(db, found)
        return result

    return db.transact(locked)


def last_run_is_unfinished(db: Database, row: "Schedule") -> bool:
    if not (run_id := row.last_job_id or row.last_workflow_id):
        return False
    runs = db.rows("Job" if row.last_job_id else "Workflow")
    return runs.filter(pk=run_id, finished_at=None).exists()
