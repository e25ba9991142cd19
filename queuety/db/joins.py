"""Queries on steps that run many jobs. The caller holds the workflow's lock."""

from collections.abc import Collection

from queuety.db.backends.base import Database, Lock
from queuety.db.jobs import OF_WORKFLOW
from queuety.db.records import BranchResult, JobRecord, JoinRecord, PageRecord
from queuety.db.tables import JOBS, JOINS, PAGES
from queuety.statuses import JobStatus

_PAGES = "queuety_page_workflow"


def of(db: Database, workflow_ids: Collection[int]) -> list[JoinRecord]:
    where = f"workflow_id {db.among(workflow_ids)}"
    return db.select(JOINS, "queuety_join_workflow", where, (), Lock.LATEST)


def page_with(db: Database, workflow_id: int, item: int) -> PageRecord:
    where = "workflow_id = %s AND first_item <= %s ORDER BY first_item DESC LIMIT 1"
    return db.select(PAGES, _PAGES, where, [workflow_id, item], Lock.LATEST)[0]


def delete_pages(db: Database, workflow_id: int) -> None:
    db.delete_ids(PAGES.name, db.ids(PAGES, _PAGES, "workflow_id = %s", [workflow_id], Lock.LATEST))


def results(db: Database, workflow_id: int, visit: int) -> dict[int, BranchResult]:
    where = f"workflow_id = {workflow_id:d} AND visit = {visit:d} AND item IS NOT NULL"
    source = db.source(JOBS, OF_WORKFLOW, where, Lock.LATEST)
    rows = db.fetch_many(["item", "status", "result", "error_message"], source)
    statuses = {status.value: status for status in JobStatus}
    return {item: BranchResult(statuses[status], text, error) for item, status, text, error in rows}


def next_held(db: Database, workflow_id: int, visit: int, first_item: int) -> list[JobRecord]:
    where = (
        f"workflow_id = %s AND visit = %s AND item >= %s AND status = '{JobStatus.PENDING}' "
        "AND ready IS NULL AND wake_at IS NULL ORDER BY item LIMIT 1"
    )
    return db.select(JOBS, OF_WORKFLOW, where, [workflow_id, visit, first_item], Lock.WAIT)
