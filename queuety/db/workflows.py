"""Queries that find workflows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from operator import attrgetter

from queuety.batched import batched_by_size
from queuety.codec import with_changes
from queuety.db import risks
from queuety.db.backends.base import PRIMARY, Database, Lock, placeholders
from queuety.db.jobs import HOOKS_OWED, NEAREST_DEADLINE
from queuety.db.records import (
    ClockRecord,
    SignalRecord,
    StepRecord,
    WaitRecord,
    WorkflowOutcome,
    WorkflowRecord,
)
from queuety.db.tables import (
    CLOCKS,
    EVENTS,
    JOBS,
    JOINS,
    SIGNALS,
    SMALL_STATE,
    STEPS,
    WAITS,
    WORKFLOWS,
    R,
    Table,
)
from queuety.statuses import ACTIVE, Event, StepStatus, WorkflowStatus
from queuety.validation import as_id, no_workflow

BATCH_ROWS = 500
BATCH_BYTES = 16 * 2**20
MAX_DUE = 10_000
RECENT_VISITS = 10

_IN_SPAN = "workflow_id = %s AND visit >= %s AND visit < %s"

#: Steps with no output if that is large, so that a piece of a history has a bounded size.
SLIM_STEPS = Table(
    "Step",
    StepRecord,
    encoded_output="CASE WHEN LENGTH(encoded_output) > 4096 THEN '' ELSE encoded_output END",
)

#: The size of each workflow's state, by id: enough to plan batches without reading the states.
Sizes = Mapping[int, int]


@dataclass(frozen=True, slots=True)
class Overdue:
    workflows: Sizes
    hooks_owed: bool
    #: Whether a `RiskCheck` could find anything to do.
    has_risks: bool


@dataclass(slots=True)
class StepInput:
    """What a claimed step needs of its workflow. `state` is None if it did not fit the batch."""

    state: str | None
    deadline_at: datetime | None


def find(
    db: Database, given_id: object, table: Table[WorkflowRecord] = WORKFLOWS
) -> WorkflowRecord:
    for run in db.get(table, [as_id(given_id) or 0]):
        return run
    raise no_workflow(given_id)


def batches(sizes: Sizes) -> Iterator[list[int]]:
    """Group ids so that neither a transaction nor its memory grows with the backlog."""
    return batched_by_size(sizes, sizes.__getitem__, BATCH_ROWS, BATCH_BYTES)


def past_a_deadline(db: Database, now: datetime, most: int) -> Overdue:
    """Find overdue workflows, reading up to `most` from each range of an index.

    Most checks find none. So the first statement only asks whether there are any, which is cheaper.
    """
    due = [f"{source} AND {at} <= %s ORDER BY {at}" for source, at in _deadline_ranges(db)]
    hooks = [f"{JOBS.name} {db.index_hint(i)} WHERE {where}" for i, where in HOOKS_OWED.items()]
    groups = [[f"(SELECT 1 FROM {s} LIMIT 1)" for s in g] for g in (due, hooks, risks.sources(db))]
    sql = "SELECT " + ", ".join(f"COALESCE({', '.join(probes)})" for probes in groups)
    [(any_due, hooks_owed, has_risks)] = db.fetch(sql, [db.instant(now)] * sql.count("%s"))
    sql = " UNION ALL ".join(
        f"SELECT * FROM (SELECT id, state_size FROM {source} LIMIT {most:d}) AS p{n}"
        for n, source in enumerate(due)
    )
    rows = db.fetch(sql, [db.instant(now)] * len(due)) if any_due else []
    return Overdue(dict(sorted(map(tuple, rows))), bool(hooks_owed), bool(has_risks))


def next_deadline(db: Database) -> datetime | None:
    """Return the earliest deadline or SLA that a check would act on."""
    probes = [
        db.INSTANT_AS_TEXT.format(
            f"(SELECT {at} FROM {source} AND {at} IS NOT NULL ORDER BY {at} LIMIT 1)"
        )
        for source, at in _deadline_ranges(db)
    ]
    [found] = db.fetch(f"SELECT {', '.join(probes)}")
    return min(map(datetime.fromisoformat, filter(None, found)), default=None)


def nearest_deadlines(db: Database, by: datetime, count: int) -> list[int]:
    """Return some workflows that a check at that time would expire, including the soonest."""
    parts = [
        f"SELECT * FROM (SELECT id FROM {source} AND {at} <= %s ORDER BY {at} LIMIT {count:d}) p{n}"
        for n, (source, at) in enumerate(_deadline_ranges(db)[:-2])
    ]
    return [i for (i,) in db.fetch(" UNION ALL ".join(parts), [db.instant(by)] * len(parts))]


def _deadline_ranges(db: Database) -> list[tuple[str, str]]:
    """Return each range of an index that holds deadlines which count, with its column."""
    expirable = [(WorkflowStatus.RUNNING, False), *((s, True) for s in sorted(ACTIVE))]
    hard = f"{WORKFLOWS.name} {db.index_hint('queuety_workflow_deadline')}"
    soft = f"{WORKFLOWS.name} {db.index_hint('queuety_workflow_overdue')}"
    ranges = [
        (f"{hard} WHERE status = '{status}' AND expires_while_waiting = {flag}", "deadline_at")
        for status, flag in expirable
    ]
    return [
        *ranges,
        # IS TRUE keeps a planner with no statistics from reading every run of these statuses.
        (f"{soft} WHERE (status IN {tuple(map(str, sorted(ACTIVE)))}) IS TRUE", "overdue_at"),
        (f"{WORKFLOWS.name} {db.index_hint('queuety_workflow_sla')} WHERE TRUE", "sla_check_at"),
    ]


def done_sleeping(db: Database, now: datetime) -> Sizes:
    """Lock a batch of the workflows whose timers have run out."""
    where = f"wake_at <= %s ORDER BY wake_at LIMIT {BATCH_ROWS}"
    source = db.source(WORKFLOWS, "queuety_workflow_wake", where, Lock.SKIP)
    return db.fetch_by_id("state_size", source, [db.instant(now)])


def sizes_of(db: Database, ids: Collection[int]) -> Sizes:
    """Return the size of each workflow's state, leaving out unknown ids. Take no lock."""
    return db.fetch_by_id("state_size", f"{WORKFLOWS.name} WHERE id {db.among(ids)}") if ids else {}


def step_inputs(db: Database, ids: list[int], *, of_items: bool = False) -> dict[int, StepInput]:
    """Read what steps need. Large states are read for the first ids only, up to one batch.

    The items of a `for_each` share a state of their own, which is on its join.
    """
    if not ids:
        return {}
    source, holder = f"{WORKFLOWS.name} run", "run"
    if of_items:
        source, holder = f"{source} JOIN {JOINS.name} fan ON fan.workflow_id = run.id", "fan"
    size = f"{holder}.state_size"
    state = [f"{holder}.encoded_state", "NULL" if of_items else "run.state_changes"]
    deadline = db.INSTANT_AS_TEXT.format(NEAREST_DEADLINE)
    if_small = [f"CASE WHEN {size} <= {SMALL_STATE} THEN {column} END" for column in state]
    among, params = db.among_bound(set(ids))
    rows = db.fetch_many(
        ["run.id", size, deadline, *if_small], f"{source} WHERE run.id {among}", params
    )
    inputs = {
        workflow_id: StepInput(with_changes(text, changes), at and datetime.fromisoformat(at))
        for workflow_id, _, at, text, changes in rows
    }
    if large := {workflow_id: length for workflow_id, length, _, text, _ in rows if text is None}:
        first = db.among(next(batches({i: large[i] for i in ids if i in large})))
        for workflow_id, text, changes in db.fetch(
            f"SELECT run.id, {', '.join(state)} FROM {source} WHERE run.id {first}"
        ):
            inputs[workflow_id].state = with_changes(text or "", changes)
    return inputs


def states_of(db: Database, ids: Collection[int], lock: Lock = Lock.NONE) -> dict[int, str]:
    source = db.source(WORKFLOWS, PRIMARY, f"id {db.among(ids)}", lock)
    rows = db.fetch(f"SELECT id, encoded_state, state_changes FROM {source}")
    return {workflow_id: with_changes(state, changes) for workflow_id, state, changes in rows}


def outcomes_of(db: Database, ids: Collection[int], lock: Lock) -> dict[int, WorkflowOutcome]:
    source = db.source(WORKFLOWS, PRIMARY, f"id {db.among(ids)}", lock)
    columns = ["id", "status", "error_message", db.INSTANT_AS_TEXT.format("finished_at")]
    return {
        i: WorkflowOutcome(WorkflowStatus(status), error, at and datetime.fromisoformat(at))
        for i, status, error, at in (db.fetch_many(columns, source) if ids else [])
    }


def visit_record(db: Database, workflow_id: int, visit: int) -> StepRecord | None:
    where = "workflow_id = %s AND visit = %s"
    found = db.select(STEPS, "queuety_step_workflow", where, [workflow_id, visit], Lock.LATEST)
    return found[0] if found else None


def rows_of(db: Database, table: Table[R], workflow_id: int) -> list[R]:
    """Return a workflow's steps, events, signals or clocks."""
    names = {STEPS.name: "step", EVENTS.name: "event", SIGNALS.name: "signal", CLOCKS.name: "clock"}
    where = "workflow_id = %s ORDER BY id"
    return db.select(
        table, f"queuety_{names[table.name]}_workflow", where, [workflow_id], Lock.LATEST
    )


def latest_clocks(db: Database, ids: Collection[int], lock: Lock) -> list[ClockRecord]:
    where = f"workflow_id {db.among(ids)} AND is_latest = TRUE"
    return db.select(CLOCKS, "queuety_clock_workflow", where, (), lock)


def visits(db: Database, workflow_id: int, first: int = 0) -> list[StepRecord]:
    where = "workflow_id = %s AND visit >= %s ORDER BY visit, id"
    return db.select(STEPS, "queuety_step_workflow", where, [workflow_id, first], Lock.LATEST)


def visits_in(
    db: Database, workflow_id: int, span: range, status: StepStatus | None = None
) -> list[StepRecord]:
    """Read part of a workflow's history, oldest first and without large outputs. Take no lock."""
    only = f"AND status = '{status}'" if status else ""
    where = f"{_IN_SPAN} {only} ORDER BY visit"
    values = [workflow_id, span.start, span.stop]
    return db.select(SLIM_STEPS, "queuety_step_workflow", where, values) if span else []


def recent_visits(db: Database, before: Mapping[int, int]) -> list[StepRecord]:
    """Read, as `visits_in` does, the last few visits before a given one of each workflow."""
    groups = [(i, visit - RECENT_VISITS, visit) for i, visit in before.items()]
    found = db.select_each(SLIM_STEPS, "queuety_step_workflow", _IN_SPAN, groups, Lock.NONE)
    return sorted(found, key=attrgetter("visit"))


def first_state(db: Database, workflow_id: int) -> str:
    """Return the state that a run started with."""
    return _logged_state(db, "ORDER BY id", workflow_id)


def input_at(db: Database, workflow_id: int, visit: int) -> str:
    """Return a function's arguments at a visit. They change each time that it continues as new."""
    return _logged_state(db, "AND COALESCE(visit, 0) <= %s ORDER BY id DESC", workflow_id, visit)


def _logged_state(db: Database, rest: str, *params: int) -> str:
    where = f"workflow_id = %s AND encoded_state IS NOT NULL {rest} LIMIT 1"
    found = db.select(EVENTS, "queuety_event_workflow", where, params, Lock.LATEST)
    return next((event.encoded_state or "{}" for event in found), "{}")


def last_undoable(db: Database, workflow_id: int, before: int) -> StepRecord | None:
    where = "workflow_id = %s AND visit < %s AND undo_state IS NOT NULL ORDER BY visit DESC LIMIT 1"
    found = db.select(STEPS, "queuety_step_workflow", where, [workflow_id, before], Lock.LATEST)
    return found[0] if found else None


def unread_signals(
    db: Database, workflow_id: int, name: str, most: int | None
) -> list[SignalRecord]:
    where = "workflow_id = %s AND name = %s ORDER BY id" + (f" LIMIT {most:d}" if most else "")
    return db.select(SIGNALS, "queuety_signal_workflow", where, [workflow_id, name], Lock.LATEST)


def visits_with_signal(db: Database, workflow_id: int, names: Sequence[str]) -> list[int]:
    """Return the visits on which the log says that a signal with one of these names came."""
    where = f"workflow_id = %s AND event = '{Event.SIGNAL_RECEIVED}' AND message IN "
    source = db.source(EVENTS, "queuety_event_workflow", where + placeholders(names), Lock.LATEST)
    rows = db.fetch_many(["visit", "message"], source, [workflow_id, *names])
    return [visit or 0 for visit, name in rows if name in names]  # MySQL may ignore case.


def step_indexes(db: Database, workflow_id: int) -> dict[int, int]:
    """Return the index of the step of each visit that has ended, unless the step was skipped."""
    source = db.source(STEPS, "queuety_step_workflow", "workflow_id = %s", Lock.LATEST)
    rows = db.fetch_many(["visit", "step_index", "status"], source, [workflow_id])
    return {row[0]: row[1] for row in rows if row[2] != StepStatus.SKIPPED}


def awaited_ids(db: Database, workflow_id: int, visit: int) -> set[int]:
    source = db.source(
        WAITS, "queuety_wait_workflow", "workflow_id = %s AND visit = %s", Lock.LATEST
    )
    return set(db.fetch_by_id("target_id", source, [workflow_id, visit]).values())


def free_waits(db: Database, workflow_id: int, visit: int) -> list[WaitRecord]:
    """Lock a visit's waits. Skip locked rows: they are about to fall due and be deleted."""
    where = "workflow_id = %s AND visit = %s"
    return db.select(WAITS, "queuety_wait_workflow", where, [workflow_id, visit], Lock.SKIP)


def due_waits(db: Database, after: int) -> list[WaitRecord]:
    where = f"due = TRUE AND id > %s ORDER BY id LIMIT {BATCH_ROWS // 2}"
    return db.select(WAITS, "queuety_wait_due", where, [after])


def tell_waiters(db: Database, ended: list[int]) -> None:
    """Make the waits for these workflows due. The caller holds the workflows' locks."""
    if ended:
        where = f"target_id {db.among(ended)}"
        waits = db.select(WAITS, "queuety_wait_target", where, (), Lock.WAIT)
        for wait in waits:
            wait.due = True
        db.save(WAITS, waits)


def owners_of(db: Database, ids: Collection[int]) -> dict[int, int]:
    """Return the workflow that runs each of these children as a step. Take no lock."""
    where = f"target_id {db.among(ids)}"
    waits = db.select(WAITS, "queuety_wait_target", where) if ids else []
    return {wait.target_id: wait.workflow_id for wait in waits if wait.owns}
