"""Queries that find jobs.

A probe for any one row has an ORDER BY, without which PostgreSQL may scan the table in the hope
of an early match. No ORDER BY names a column that is fixed already: MariaDB would sort.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from queuety.batched import batched
from queuety.db.backends.base import PRIMARY, Database, Lock, placeholders
from queuety.db.lines import Head, HeadSearch
from queuety.db.queues import READY, Queues, is_ready_sql, paused, paused_sql
from queuety.db.records import FUNCTION_HANDLER, JobRecord
from queuety.db.slots import GATE
from queuety.db.tables import (
    EVENT_WAITS,
    EVENTS,
    JOBS,
    SLOTS,
    WAITS,
    WORKFLOWS,
    Table,
    read_instant,
)
from queuety.statuses import HOOK_QUEUE, Event, JobStatus, Lane, Role, WorkflowStatus
from queuety.validation import as_id, no_job

CLAIMED = "queuety_job_worker"
#: Each paused queue takes three columns, and a result on PostgreSQL has at most 1,664.
MAX_PROBED = 100
OF_WORKFLOW = "queuety_job_workflow"
EXPIRES = "queuety_job_expires"
#: `WorkflowRecord.nearest_deadline_at`, for the workflow that is called "run".
NEAREST_DEADLINE = (
    "CASE WHEN run.parents_deadline_at IS NULL OR run.deadline_at < run.parents_deadline_at "
    "THEN run.deadline_at ELSE run.parents_deadline_at END"
)

#: The token of the claim that owns the job called "job", or null if it is not processing. Anything
#: else that is done to a processing job changes its attempts.
LIVE_TOKEN = f"CASE WHEN job.status = '{JobStatus.PROCESSING}' THEN job.token END"
PAST_EXPIRY = f"expires_at <= %s AND status = '{JobStatus.PENDING}'"

#: By index, the conditions for a hook that is ready, is claimed, or has a retry due by some time.
HOOKS_OWED = {
    READY: f"ready = TRUE AND lane IN ('{Lane.HOOKS}', '{Lane.ALONE}') "
    f"AND queue = '{HOOK_QUEUE}' ORDER BY lane",
    CLAIMED: f"worker_id IS NOT NULL AND queue = '{HOOK_QUEUE}' ORDER BY worker_id",
    "queuety_job_wake": f"wake_at <= %s AND queue = '{HOOK_QUEUE}' ORDER BY wake_at",
}


@dataclass(frozen=True, slots=True)
class PollResult:
    """What a poll has found: ready jobs, timers, and paused queues."""

    heads: dict[str, Head]  # Of each queue that has ready jobs.
    next_retry: datetime | None
    next_timer: datetime | None
    next_admission: datetime | None
    waits_due: bool
    any_blocked: bool
    paused: frozenset[str]  # The paused queues, which `heads` leaves out.


@dataclass(frozen=True, slots=True)
class ClaimStatus:
    """The present status of a claimed job and of its workflow."""

    token: int | None  # None unless it is processing.
    workflow_status: WorkflowStatus | None
    visit: int | None
    deadline_at: datetime | None


def find(db: Database, given_id: object, table: Table[JobRecord] = JOBS) -> JobRecord:
    for job in db.get(table, [as_id(given_id) or 0]):
        return job
    raise no_job(given_id)


def poll(db: Database, lane: Lane, queues: Queues, expected: Collection[str] = ()) -> PollResult:
    """Find what is due. It takes one query if `expected` has the few queues that are busy."""
    search = HeadSearch(db, lane, queues, expected)
    timers = [
        db.INSTANT_AS_TEXT.format(
            f"(SELECT {column} FROM {table} WHERE {column} IS NOT NULL ORDER BY {column} LIMIT 1)"
        )
        for table, column in _timers()
    ]
    is_blocked = f"SELECT 1 FROM {JOBS.name} {db.index_hint(GATE)} WHERE gate < 0 ORDER BY gate"
    flags = [f"({probe} LIMIT 1)" for probe in (*_due_waits(), paused_sql(), is_blocked)]
    [(retry, timer, admission, wait, event, any_paused, blocked, *found)] = db.fetch(
        f"SELECT {', '.join([*timers, *flags, *search.probes])}", search.starts
    )
    heads = search.finish(found)
    on_hold = paused(db) if any_paused else frozenset()
    return PollResult(
        {queue: head for queue, head in heads.items() if queue not in on_hold},
        next_retry=retry and read_instant(retry),
        next_timer=timer and read_instant(timer),
        next_admission=admission and read_instant(admission),
        waits_due=bool(wait or event),
        any_blocked=blocked is not None,
        paused=on_hold,
    )


def blocked_gates(db: Database, *, hooks: bool | None = None) -> list[int]:
    """Return one gate for each cause for which jobs are blocked, optionally of hooks or not."""
    gates = [int(gate) for gate in db.distinct(JOBS.name, GATE, "gate", "gate < 0")]
    return [gate for gate in gates if hooks in (None, gate % 2 == 1)]


def past_expiry(db: Database, now: datetime, count: int) -> list[JobRecord]:
    where = f"{PAST_EXPIRY} ORDER BY expires_at LIMIT {count:d}"
    return db.select(JOBS, EXPIRES, where, [db.instant(now)], Lock.SKIP)


def done_sleeping(db: Database, now: datetime, count: int) -> list[JobRecord]:
    where = f"wake_at <= %s ORDER BY wake_at LIMIT {count:d}"
    return db.select(JOBS, "queuety_job_wake", where, [db.instant(now)], Lock.SKIP)


def unfinished_steps(
    db: Database, workflow_ids: Collection[int], visit: int, lock: Lock
) -> list[JobRecord]:
    return db.select(JOBS, OF_WORKFLOW, _unfinished(db, workflow_ids, visit), (), lock)


def unfinished_step_ids(db: Database, workflow_ids: Collection[int], visit: int) -> dict[int, int]:
    """Return the workflow of each unfinished job of a visit, whether or not the job is locked."""
    source = f"{JOBS.name} {db.index_hint(OF_WORKFLOW)}"
    return db.fetch_by_id("workflow_id", f"{source} WHERE {_unfinished(db, workflow_ids, visit)}")


def _unfinished(db: Database, workflow_ids: Collection[int], visit: int) -> str:
    return (
        f"workflow_id {db.among(workflow_ids)} AND visit = {visit:d} AND role = '{Role.STEP}' "
        f"AND status <> '{JobStatus.COMPLETED}'"
    )


def claimed_steps(db: Database, workflow_id: int) -> Collection[int]:
    """Return the ids of a workflow's step jobs that a process may be running, from any visit."""
    where = f"workflow_id = {workflow_id:d} AND role = '{Role.STEP}' AND worker_id IS NOT NULL"
    return db.ids(JOBS, OF_WORKFLOW, where, (), Lock.LATEST)


def ready_functions(db: Database, after_id: int) -> list[JobRecord]:
    where = f"id > {after_id:d} AND handler = '{FUNCTION_HANDLER}' AND ready = TRUE ORDER BY id"
    return db.select(JOBS, PRIMARY, where)


def existing(db: Database, job_ids: Collection[int]) -> Collection[int]:
    return db.fetch_by_id("id", f"{JOBS.name} WHERE id {db.among(job_ids)}")


def held_by(db: Database, worker_id: int) -> Iterator[list[JobRecord]]:
    """Yield a worker's jobs a few at a time, since recording one may read its workflow's state."""
    for ids in batched(sorted(db.ids(JOBS, CLAIMED, f"worker_id = {worker_id:d}")), 50):
        yield [job for job in db.get(JOBS, ids) if job.worker_id == worker_id]


def count_interruptions(db: Database, job_id: int) -> int:
    where = f"job_id = %s AND event = '{Event.ATTEMPT_INTERRUPTED}'"
    [(count,)] = db.fetch(f"SELECT COUNT(*) FROM {EVENTS.name} WHERE {where}", [job_id])
    return int(count)


def claim_statuses(db: Database, job_ids: Collection[int]) -> dict[int, ClaimStatus]:
    deadline = db.INSTANT_AS_TEXT.format(NEAREST_DEADLINE)
    rows = db.fetch_many(
        ["job.id", LIVE_TOKEN, "run.status", "run.visit", deadline],
        f"{JOBS.name} job LEFT JOIN {WORKFLOWS.name} run ON run.id = job.workflow_id "
        f"WHERE job.id {db.among(job_ids)}",
    )
    known = {status.value: status for status in WorkflowStatus}
    return {
        job_id: ClaimStatus(token, known.get(status), visit, at and read_instant(at))
        for job_id, token, status, visit, at in rows
    }


def anything_left(db: Database, queues: Queues, now: datetime) -> bool:
    """Return whether anything for these queues is due or claimed, judged in one snapshot."""
    names = [] if queues is None else [*queues, HOOK_QUEUE]
    served = f" AND queue IN {placeholders(names)}" if names else ""
    on_hold = paused(db)
    # If every queue is served, probe the first queue, and the one after each paused queue.
    starts = [(">=", HOOK_QUEUE), *((">", name) for name in on_hold)]
    unpaused = ""
    if names:
        starts = [("=", name) for name in names]
    elif len(on_hold) > MAX_PROBED:
        starts, unpaused = starts[:1], f"AND queue NOT IN ({paused_sql()})"
    heads = [
        f"SELECT queue FROM {JOBS.name} {db.index_hint(READY)} WHERE {is_ready_sql(lane)} "
        f"AND queue {operator} %s {unpaused} ORDER BY {'priority DESC' if names else 'queue'}"
        for lane in Lane
        for operator, _ in starts
    ]
    probes = [
        *heads,
        f"SELECT 1 FROM {JOBS.name} {db.index_hint(CLAIMED)} "
        f"WHERE worker_id IS NOT NULL{served} ORDER BY worker_id",
        *(f"SELECT 1 FROM {table} WHERE {at} <= %s ORDER BY {at}" for table, at in _timers()),
        *_due_waits(),
    ]
    [found] = db.fetch(
        "SELECT " + ", ".join(f"({probe} LIMIT 1)" for probe in probes),
        [*[name for _, name in starts] * len(Lane), *names, *[db.instant(now)] * len(_timers())],
    )
    return any(value is not None and value not in on_hold for value in found)


def read_the_rest(db: Database, job: JobRecord) -> int:
    """Fill in a job's large arguments or large payload, and return their size."""
    if job.is_whole:
        return 0
    sql = f"SELECT arguments, payload FROM {JOBS.name} WHERE id = {job.id:d}"
    [(job.arguments, job.payload)] = db.fetch(sql)
    return len(job.arguments or "") + len(job.payload or "")


def parts_of_arguments(
    db: Database, workflow_id: int, visit: int, start: int, length: int
) -> list[str]:
    """Return the same part of the arguments of each job that a visit has had."""
    source = db.source(JOBS, OF_WORKFLOW, f"workflow_id = {workflow_id:d} AND visit = {visit:d}")
    sql = f"SELECT SUBSTR(arguments, {start + 1:d}, {length:d}) FROM {source}"
    return [part for (part,) in db.fetch(sql) if part]


def save_progress(db: Database, reports: Mapping[int, str]) -> None:
    """Save the jobs' progress. Locked rows are skipped, since another report will follow."""
    for job_id in db.ids(JOBS, PRIMARY, f"id {db.among(reports)}", (), Lock.SKIP):
        db.execute(f"UPDATE {JOBS.name} SET progress = %s WHERE id = %s", [reports[job_id], job_id])


def _timers() -> list[tuple[str, str]]:
    return [(JOBS.name, "wake_at"), (WORKFLOWS.name, "wake_at"), (SLOTS.name, "free_at")]


def _due_waits() -> list[str]:
    tables = (WAITS.name, EVENT_WAITS.name)
    return [f"SELECT 1 FROM {table} WHERE due IS NOT NULL ORDER BY due" for table in tables]
