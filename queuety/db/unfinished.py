"""Counting unfinished work in groups, each of which needs the same code."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from queuety.db import workflows
from queuety.db.backends.base import Database
from queuety.db.records import JobRecord, StepRecord, WorkflowRecord
from queuety.db.tables import JOBS, WHOLE_JOBS, WORKFLOWS, table_name
from queuety.statuses import ACTIVE, ENDED, Role, SlaStatus, WorkflowStatus


def _words(statuses: frozenset[WorkflowStatus]) -> str:
    return str(tuple(sorted(map(str, statuses))))


_UNFINISHED_RUNS = f"status IN {_words(ACTIVE | {WorkflowStatus.PAUSED})}"
_UNFINISHED_CALLS = "finished_at IS NULL AND arguments IS NOT NULL AND options LIKE %s"
_CALLS = '%"takes":"call"%'


class Workflows(NamedTuple):
    digest: str
    step_index: int
    count: int  # type: ignore[assignment]
    newest: int
    #: If so, only compensations and hooks are left.
    has_ended: bool


class Jobs(NamedTuple):
    count: int  # type: ignore[assignment]
    oldest: int
    newest: int


def workflow_groups(db: Database) -> list[Workflows]:
    owing = (
        f"status IN {_words(ENDED - {WorkflowStatus.COMPLETED})} AND (memo LIKE %s OR memo LIKE %s)"
    )
    return [
        Workflows._make([*row, has_ended])
        for has_ended, where, values in [
            (False, _UNFINISHED_RUNS, []),
            (True, owing, ['%"must_undo"%', '%"hooks_owed"%']),
        ]
        for row in db.fetch(
            f"SELECT definition_digest, step_index, COUNT(*), MAX(id) FROM {WORKFLOWS.name} "
            f"WHERE {where} GROUP BY definition_digest, step_index",
            values,
        )
    ]


def job_groups(db: Database) -> list[Jobs]:
    """Leave out the jobs of steps, which the definitions of their workflows cover."""
    kind = db.group_key("role", "handler", "options")
    sql = (
        f"SELECT COUNT(*), MIN(id), MAX(id) FROM {JOBS.name} "
        f"WHERE finished_at IS NULL AND role <> '{Role.STEP}' GROUP BY {kind}"
    )
    return [Jobs(*row) for row in db.fetch(sql)]


def open_slas(db: Database) -> Sequence[Sequence[Any]]:
    """Return each spec of the clocks that could still be missed, with a count and a workflow."""
    where = f"open_status IN ('{SlaStatus.RUNNING}', '{SlaStatus.PAUSED}')"
    source = f"{table_name('SlaClock')} WHERE {where} GROUP BY {db.group_key('spec')}"
    return db.fetch(f"SELECT MAX(spec), COUNT(*), MAX(workflow_id) FROM {source}")


def runs_of(db: Database, digest: str) -> Iterator[list[WorkflowRecord]]:
    """Yield the unfinished runs of one definition, a batch at a time."""
    source = f"{WORKFLOWS.name} WHERE {_UNFINISHED_RUNS} AND definition_digest = %s"
    for batch in workflows.batches(db.fetch_by_id("state_size", source, [digest])):
        yield db.get(WORKFLOWS, batch)


def visits_of(db: Database, runs: list[WorkflowRecord]) -> dict[int, list[StepRecord]]:
    """Read the histories of several runs at once, without large outputs."""
    found: dict[int, list[StepRecord]] = {run.id: [] for run in runs}
    if runs:
        where = f"workflow_id {db.among(found)} ORDER BY workflow_id, visit"
        for visit in db.select(workflows.SLIM_STEPS, "queuety_step_workflow", where):
            found[visit.workflow_id].append(visit)
    return found


def handlers_of_calls(db: Database) -> set[str]:
    """Return the paths of the job functions that have unfinished jobs."""
    sql = f"SELECT DISTINCT handler FROM {JOBS.name} WHERE {_UNFINISHED_CALLS}"
    return {path for (path,) in db.fetch(sql, [_CALLS])}


def calls_of(db: Database, handler: str) -> Iterator[JobRecord]:
    source = f"{JOBS.name} WHERE {_UNFINISHED_CALLS} AND handler = %s"
    for batch in workflows.batches(db.fetch_by_id("LENGTH(arguments)", source, [_CALLS, handler])):
        yield from db.get(WHOLE_JOBS, batch)
