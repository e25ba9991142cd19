"""Queries for forecasts, and for counting the deadlines that were met and missed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime, timedelta
from itertools import product
from typing import NamedTuple

from queuety.db.backends.base import PRIMARY, Database, Lock
from queuety.db.jobs import EXPIRES, PAST_EXPIRY
from queuety.db.metrics import ALWAYS
from queuety.db.records import WorkflowRecord
from queuety.db.tables import (
    DEADLINE_RESULTS,
    EVENTS,
    JOBS,
    SLA_RESULTS,
    STATELESS_WORKFLOWS,
    STEPS,
    WORKFLOWS,
    R,
    Table,
    read_instant,
    table_name,
)
from queuety.statuses import UNFINISHED, WAITING, Event, JobStatus, Risk, StepStatus, WorkflowStatus

RISK = "queuety_workflow_risk"
BATCH = 500

_CERTAIN = f"risk = '{Risk.CERTAIN}'"
_WATCHED = f"risk = '{Risk.WATCHED}'"
#: The values of `status` and `expires_while_waiting` with which a run does not expire.
_SPARED = [*product(sorted(WAITING), [False]), *product([WorkflowStatus.PAUSED], [False, True])]


class Visit(NamedTuple):
    name: str
    visit: int
    started_at: datetime
    finished_at: datetime


class Group(NamedTuple):
    """The runs of one workflow that have the same mark."""

    risk: Risk
    name: str
    #: A check has nothing to do for a run that has more time left than this.
    horizon: timedelta


def _by_deadline(db: Database, kinds: Iterable[tuple[str, bool]], where: str) -> list[str]:
    """Return a range of the index of deadlines for each `status` and `expires_while_waiting`."""
    return [
        f"{WORKFLOWS.name} {db.index_hint('queuety_workflow_deadline')} WHERE status = '{status}' "
        f"AND expires_while_waiting = {flag} AND {where} ORDER BY deadline_at"
        for status, flag in kinds
    ]


def sources(db: Database) -> list[str]:
    """Return the places in which any row means that there may be work. Each "%s" is the present."""
    workflows = f"{WORKFLOWS.name} {db.index_hint(RISK)}"
    of_its_name = f"{_WATCHED} AND name = f.name {db.correlated_order('name', 'deadline_at')}"
    first_watched = f"SELECT id FROM {workflows} WHERE {of_its_name} LIMIT 1"
    return [
        f"{DEADLINE_RESULTS.name} result ORDER BY result.id",
        f"{SLA_RESULTS.name} result ORDER BY result.id",
        _marked(db, Risk.CERTAIN),
        f"{table_name('Forecast')} f WHERE horizon > 0 AND ({first_watched}) IS NOT NULL",
        f"{JOBS.name} {db.index_hint(EXPIRES)} WHERE {PAST_EXPIRY} ORDER BY expires_at",
        *_by_deadline(db, _SPARED, "deadline_at <= %s"),
    ]


def next_due(db: Database, now: datetime) -> datetime | None:
    """Return the first time at which a check could have anything to do here."""
    results, of_slas, certain, forecast, watched, at_risk, *spared = (
        f"(SELECT 1 FROM {each} LIMIT 1)"
        for each in (
            *sources(db)[:4],
            _marked(db, Risk.WATCHED),
            _marked(db, Risk.AT_RISK),
            *_by_deadline(db, _SPARED, "deadline_at IS NOT NULL"),
        )
    )
    waiting = f"expires_at IS NOT NULL AND status = '{JobStatus.PENDING}' ORDER BY expires_at"
    expiry = (
        f"(SELECT expires_at FROM {JOBS.name} {db.index_hint(EXPIRES)} WHERE {waiting} LIMIT 1)"
    )
    [(is_due, has_groups, may_warn, expires_at)] = db.fetch(
        f"SELECT COALESCE({results}, {of_slas}, {certain}), COALESCE({watched}, {at_risk}), "
        f"COALESCE({forecast}, {', '.join(spared)}), {db.INSTANT_AS_TEXT.format(expiry)}"
    )
    times = [now if is_due else None, expires_at and read_instant(expires_at)]
    for group in groups(db) if has_groups and may_warn else ():
        for run in _members(db, group, None, 1):
            times.append(run.deadline_at and run.deadline_at - group.horizon)
    return min(filter(None, times), default=None)


def due_between(
    db: Database, after: datetime, by: datetime, count: int, tenant: str | None
) -> list[int]:
    """Return some unfinished runs whose deadlines are in this time, including the earliest."""
    kinds = product(sorted(UNFINISHED), [False, True])
    where = "deadline_at > %s AND deadline_at <= %s" + (" AND tenant = %s" if tenant else "")
    parts = [
        f"SELECT * FROM (SELECT id FROM {source} LIMIT {count:d}) p{n}"
        for n, source in enumerate(_by_deadline(db, kinds, where))
    ]
    values = [db.instant(after), db.instant(by), *([tenant] if tenant else [])] * len(parts)
    return [i for (i,) in db.fetch(" UNION ALL ".join(parts), values)]


def certain(db: Database) -> list[int]:
    source = f"{WORKFLOWS.name} {db.index_hint(RISK)} WHERE {_CERTAIN}"
    return sorted(db.fetch_by_id("id", source))


def _marked(db: Database, risk: Risk, where: str = "TRUE") -> str:
    """Sort as the whole index does, or PostgreSQL may read through other runs by their names."""
    return (
        f"{WORKFLOWS.name} {db.index_hint(RISK)} WHERE risk = '{risk}' AND {where} "
        "ORDER BY name, deadline_at, id"
    )


def names(db: Database, risk: Risk) -> Iterator[str]:
    name = ""
    while found := db.fetch(f"SELECT name FROM {_marked(db, risk, 'name > %s')} LIMIT 1", [name]):
        yield (name := found[0][0])


def groups(db: Database) -> Iterator[Group]:
    """Yield the groups that a check watches. It does not read a run that it has marked late."""
    known = horizons(db)
    for name in names(db, Risk.AT_RISK):
        yield Group(Risk.AT_RISK, name, timedelta(0))
    for name in names(db, Risk.WATCHED):
        yield Group(Risk.WATCHED, name, known.get(name, timedelta(0)))


def due_members(
    db: Database, group: Group, after: WorkflowRecord | None, by: datetime
) -> list[WorkflowRecord]:
    """Return the next runs of a group whose deadlines are no later than a time.

    The time is compared here, because with it in the query PostgreSQL 18 may choose the index of
    deadlines and read every late run. One run is read first, since most groups have none due.
    """

    def due(count: int) -> list[WorkflowRecord]:
        return [run for run in _members(db, group, after, count) if (run.deadline_at or by) <= by]

    return due(1) and due(BATCH)


def _members(
    db: Database, group: Group, after: WorkflowRecord | None, count: int
) -> list[WorkflowRecord]:
    """Return the next runs of a group, in the order of their deadlines and ids."""
    since = db.instant((after and after.deadline_at) or ALWAYS)
    where = (
        f"risk = '{group.risk}' AND name = %s AND deadline_at >= %s "
        f"AND (deadline_at > %s OR id > %s) ORDER BY deadline_at, id LIMIT {count:d}"
    )
    values = [group.name, since, since, after.id if after else 0]
    return db.select(STATELESS_WORKFLOWS, RISK, where, values)


def horizons(db: Database) -> dict[str, timedelta]:
    found = db.fetch(f"SELECT name, horizon FROM {table_name('Forecast')} WHERE horizon > 0")
    return {name: timedelta(seconds=min(horizon, 10**9)) for name, horizon in found}


def recent_runs(db: Database, name: str, lock: Lock = Lock.NONE) -> str:
    sql = f"SELECT runs FROM {table_name('Forecast')} WHERE name = %s {db.locking(lock)}"
    return next((text for (text,) in db.fetch(sql, [name])), "[]")


def lock_recent_runs(db: Database, name: str) -> str:
    db.upsert(table_name("Forecast"), ["name", "runs", "horizon"], [(name, "[]", 0)])
    return recent_runs(db, name, Lock.WAIT)


def save_recent_runs(db: Database, name: str, runs: str, horizon: float) -> None:
    sql = f"UPDATE {table_name('Forecast')} SET runs = %s, horizon = %s WHERE name = %s"
    db.execute(sql, [runs, horizon, name])


def lock_results(db: Database, table: Table[R], last_id: int) -> list[R]:
    where = f"id <= {last_id:d} ORDER BY id LIMIT {BATCH}"
    return db.select(table, PRIMARY, where, (), Lock.SKIP)


def first_completions(db: Database, workflow_ids: Collection[int]) -> dict[int, int]:
    """Return the visit on which each of these workflows first completed, if it has."""
    if not workflow_ids:
        return {}
    source = (
        f"{EVENTS.name} {db.index_hint('queuety_event_workflow')} "
        f"WHERE workflow_id {db.among(workflow_ids)} AND event = '{Event.WORKFLOW_COMPLETED}'"
    )
    rows = db.fetch_many(["workflow_id", "COALESCE(visit, 0)"], source)
    return dict(sorted(map(tuple, rows), reverse=True))


def visits_of(db: Database, workflow_ids: Collection[int]) -> dict[int, list[Visit]]:
    """Return the times of each workflow's visits, oldest first."""
    times = map(db.INSTANT_AS_TEXT.format, ("started_at", "finished_at"))
    source = (
        f"{STEPS.name} {db.index_hint('queuety_step_workflow')} "
        f"WHERE workflow_id {db.among(workflow_ids)} AND status <> '{StepStatus.REWOUND}'"
    )
    rows = db.fetch_many(["workflow_id", "visit", "name", *times], source) if workflow_ids else []
    found = defaultdict(list)
    for workflow_id, visit, name, began, ended in sorted(map(tuple, rows)):
        found[workflow_id].append(Visit(name, visit, read_instant(began), read_instant(ended)))
    return found
