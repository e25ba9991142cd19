"""The unit of work: lock rows, apply rules to them in memory, write, commit, and then log.

Every transition of a workflow or a job is written through `transact`, or through a `UnitOfWork`
that is part of a larger transaction, such as a dispatch or an atomic step.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

from django.db import Error

from queuety import clock
from queuety.batched import batched_by_size
from queuety.db import Database, catalogue, database, metrics, new_workflows, workflows
from queuety.db.backends.base import Lock
from queuety.db.backends.postgresql import PostgreSQL
from queuety.db.new_workflows import NEW_WORKFLOWS
from queuety.db.records import EventRecord, EventWaitRecord, JobRecord, WaitRecord, WorkflowRecord
from queuety.db.tables import CHILD_TABLES, CLOCKS, JOBS, JOINS, SLIM_WORKFLOWS, WORKFLOWS
from queuety.engine import launch, limits, notifications
from queuety.engine.definitions import definition_of, read_definition, with_current_step
from queuety.engine.isolating import isolate_failures
from queuety.engine.launch import Launched, NewRun, Parent
from queuety.engine.log_events import log_events, log_failed_starts
from queuety.engine.notifications import Notification
from queuety.jobs.lifecycle import describe, ignoring_deadlines
from queuety.statuses import ENDED, JobStatus, WorkflowStatus
from queuety.validation import as_id, no_workflow
from queuety.workflows import large_states, looking_ahead, slas, urgency, workload
from queuety.workflows.context import ChildRequest, Started, WorkflowContext
from queuety.workflows.definition import Definition
from queuety.workflows.related_rows import RelatedRows
from queuety.workflows.workload import Workload

#: How many damaged rows a process remembers, so as not to log them again.
MAX_REPORTED = 10_000

_STATUS = WORKFLOWS.changing.index("status")
_STATE = WORKFLOWS.changing.index("encoded_state")
_FAILED = WorkflowStatus.FAILED

T = TypeVar("T")
Item = TypeVar("Item")

logger = logging.getLogger("queuety.workflows")

_reported: set[tuple[object, str]] = set()


class UnitOfWork(RelatedRows):
    """Lives for one transaction, in which each row is read once and written once."""

    def __init__(self, db: Database, shared: Workload | None = None) -> None:
        super().__init__(db)
        self.workload = shared or Workload()
        #: The workflows that failed as this unit's steps started them.
        self.failed_starts: list[WorkflowContext] = []
        self.now = clock.now()
        self.ignores_deadlines = ignoring_deadlines.get()
        #: How many runs it has expired outside a deadline check, which counts its own.
        self.expired = 0
        #: The log events of standalone jobs. `write` adds the workflows' events.
        self.events: list[EventRecord] = []
        #: The jobs whose final failures have been logged already, by the threads that ran them.
        self.logged_failures: list[JobRecord] = []
        self._notifications: list[Notification] = []
        self._inserted: list[WorkflowContext] = []
        #: A new run that is all that this unit writes, its definitions' digests, and a job to lock.
        self._lone_run: tuple[WorkflowRecord, list[str], int | None] | None = None
        self._lock_mode = Lock.SKIP
        self._kept_definitions: set[str] = set()
        #: Whether the write has made work or set a timer, so that workers should poll.
        self.has_made_work = False
        self.is_written = False

    def lock(self, workflow_ids: Iterable[int], lock: Lock) -> dict[int, WorkflowContext]:
        """Lock workflows, leaving out unknown ids and, with SKIP, those that are locked already."""
        found = self.db.get(SLIM_WORKFLOWS, workflow_ids, lock)
        if lock is Lock.WAIT:
            self.now, self._lock_mode = clock.now(), lock
        db, now = self.db, self.now
        digests = {run.definition_digest for run in found}
        definitions = {digest: read_definition(db, digest) for digest in digests}
        locked = {}
        for run in found:
            if run.step_index >= len((definition := definitions[run.definition_digest]).steps):
                definition = with_current_step(definition, run)
            locked[run.id] = WorkflowContext(run, definition, self, now)
        self.contexts.update(locked)
        return locked

    def lock_others(self, workflow_ids: Collection[int]) -> dict[int, WorkflowContext]:
        """Lock other workflows and their jobs. Wait only if an earlier `lock` used Lock.WAIT."""
        if missing := [i for i in workflow_ids if i not in self.contexts]:
            self.lock(missing, self._lock_mode)
        found = {i: self.contexts[i] for i in workflow_ids if i in self.contexts}
        skipped = self.lock_unfinished_jobs([ctx.run for ctx in found.values()], self._lock_mode)
        return {i: ctx for i, ctx in found.items() if i not in skipped}

    def keep_definitions(self, contents: Mapping[str, str]) -> None:
        for digest in contents.keys() - self._kept_definitions:
            catalogue.keep_definition(self.db, digest, contents[digest])
        self._kept_definitions.update(contents)

    def start_now(self, parent: WorkflowContext, request: ChildRequest) -> Started:
        return self._launch_children([(parent, request)])[0]

    def start_children(self) -> None:
        """Start the children that steps have asked for. Their parents may go on to ask for more."""
        while parents := [ctx for ctx in self.contexts.values() if ctx.child_request]:
            launch.start_children(parents, self.workload, self._launch_children)

    def _launch_children(self, parents: list[Parent]) -> list[Started]:
        definition = definition_of(self.db, parents[0][1].digest)
        runs = (run for parent in parents for run in launch.runs_of(*parent))
        job_limit = self.workload.jobs + workload.MAX_CHILD_JOBS
        with self.db.transaction():
            launched = start_runs(self.db, definition, runs, self.workload, job_limit)
        self.failed_starts += launched.failed
        self.has_made_work = True
        ids = iter(launched.ids)
        return [Started([*islice(ids, request.count)], launched.ended) for _, request in parents]

    def insert_runs(self, contexts: list[WorkflowContext]) -> None:
        """Insert the rows of new runs, which gives them ids. `write` adds their other rows."""
        _prepare_to_write(contexts, ())
        self.db.insert(NEW_WORKFLOWS, [ctx.run for ctx in contexts])
        for ctx in contexts:
            run = ctx.run
            for record in ctx.added:
                record.workflow_id = run.id
            if ctx.child_request:  # Its row will change again.
                run.stored, self.contexts[run.id] = WORKFLOWS.row_of(run), ctx
            else:
                self._inserted.append(ctx)

    def add_lone_run(self, ctx: WorkflowContext, digests: list[str], held: int | None) -> None:
        """Have `write` insert a run with its other rows in one statement, or raise `DoesNotFit`."""
        _prepare_to_write([ctx], ())
        self._inserted, self._lone_run = [ctx], (ctx.run, digests, held)

    def write(self, *, job_ids: bool = False) -> None:
        """Write every change. With `job_ids`, new jobs get their ids, which costs a round trip."""
        self.start_children()
        db, contexts = self.db, self.contexts.values()
        for ctx in [each for each in contexts if each.run.has_slas]:
            looking_ahead.begin(ctx)
            slas.check(ctx)
        added, removed = defaultdict[type, list[Any]](list), defaultdict(list)
        added[EventRecord] = self.events
        ended, revived, timers = [], [], False
        _prepare_to_write(contexts, self.jobs.values())
        for ctx in (*self._inserted, *contexts):
            for record in ctx.added:
                added[type(record)].append(record)
            for record in ctx.removed:
                removed[type(record)].append(record)
            run = ctx.run
            timers = timers or run.wake_at is not None
            if run.awaited and run.status in ENDED and _must_wake_waiters(run):
                run.awaited = False
                ended.append(run.id)
            elif run.stored and run.stored[_STATUS] is _FAILED and run.status is not _FAILED:
                revived.append(run.id)  # An "any" or quorum wait may still be waiting for it.
        if notifications.are_wanted():
            added[JobRecord] += self._jobs_for_notifications()
        if self._lone_run:
            records = [record for records in added.values() for record in records]
            new_workflows.insert_in_one_statement(db, *self._lone_run, records)
        else:
            # One statement for both groups would also write the large states that have not changed.
            db.save(WORKFLOWS, [ctx.run for ctx in contexts if not _keeps_large_state(ctx.run)])
            db.save(WORKFLOWS, [ctx.run for ctx in contexts if _keeps_large_state(ctx.run)])
            db.save(JOBS, self.jobs.values())
            db.save(JOINS, filter(None, self.joins.values()))
            db.save(CLOCKS, (row for rows in self.clocks.values() for row in rows))
            for table in CHILD_TABLES:
                db.delete(table, removed[table.record])
                db.insert(table, added[table.record], ids=table is JOBS and job_ids)
        workflows.tell_waiters(db, ended + revived)
        jobs = [*added[JobRecord], *self.jobs.values()]
        offered = limits.update_slots(db, jobs, self.now)
        offered = offered or any(job.ready or job.wake_at for job in jobs)
        waits = added[WaitRecord] or added[EventWaitRecord]
        self.has_made_work |= bool(offered or timers or ended or revived or waits)
        if self.has_made_work:
            db.notify()
        self.is_written = True

    def publish(self) -> None:
        """Send the signals and log the events of this unit. Call this after the commit."""
        self.send_notifications()
        log_events(self.events, self.contexts, self.jobs, self.logged_failures)
        log_failed_starts(self.failed_starts)
        if self.expired:
            with suppress(Error):  # The expiries have committed, and only a total would be short.
                metrics.count_expiries(self.db, self.expired, self.now)

    def _jobs_for_notifications(self) -> list[JobRecord]:
        contexts = self.contexts | {ctx.run.id: ctx for ctx in self._inserted}
        found = list(notifications.collect(self.events, contexts, self.jobs))
        jobs = list(notifications.webhook_jobs(found, contexts, self.now))
        received = [each for each in found if notifications.has_receivers(each.event)]
        if self.db.dedicated or self.db.commits_by_hand:
            jobs += notifications.signal_jobs(received, self.now)
        else:
            self._notifications = received
        return jobs

    def send_notifications(self) -> None:
        """Send the signals now if this has been committed, or else after the caller's commit."""
        if listed := self._notifications:
            self.db.after_commit(lambda: notifications.send_here(listed))


def _keeps_large_state(run: WorkflowRecord) -> bool:
    return run.state_size >= large_states.MIN_SIZE and run.encoded_state is run.stored[_STATE]


def _must_wake_waiters(run: WorkflowRecord) -> bool:
    """Return whether waiters must be woken. False if this transaction only set `awaited`."""
    before = WorkflowRecord(*run.stored)
    return before.awaited or (before.status, before.memo) != (run.status, run.memo)


def _prepare_to_write(
    contexts: Iterable[WorkflowContext], stored_jobs: Iterable[JobRecord]
) -> None:
    pending = defaultdict[int | None, list[JobRecord]](list)
    for job in stored_jobs:
        if job.status is JobStatus.PENDING:
            pending[job.workflow_id].append(job)
    for ctx in contexts:
        run = ctx.run
        has_deadline = run.deadline_at or run.overdue_at or run.parents_deadline_at
        if has_deadline or run.sla_due_at or ctx.must_rank:
            urgency.apply_deadlines(ctx, pending.get(run.id, ()))
        if ctx.read_memo:
            run.memo = ctx.read_memo.written()


def start_runs(
    db: Database,
    definition: Definition,
    runs: Iterable[NewRun],
    shared: Workload | None = None,
    job_limit: float = math.inf,
) -> Launched:
    """Start runs in the open transaction. The definition must be stored already.

    Each batch gets a unit of work of its own, so that memory does not grow with the number of runs.
    Raise OverBudget if the transaction's count of jobs passes `job_limit`.
    """
    launched, most = Launched(), (launch.LAUNCH_ROWS, workflows.BATCH_BYTES)
    for batch in batched_by_size(runs, lambda run: len(run[1]), *most):
        unit, contexts = UnitOfWork(db, shared), []
        for origin, state in batch:
            contexts.append(launch.start_in_memory(unit, unit.now, definition, origin, state))
            if job_limit < math.inf:
                launch.count_jobs(unit.workload, launch.new_jobs(contexts[-1:]), job_limit)
        unit.insert_runs(contexts)
        if parents := unit.contexts.values():
            counted = launch.new_jobs(parents)
            unit.start_children()
            launch.count_jobs(unit.workload, launch.new_jobs(parents) - counted, job_limit)
        unit.write()
        unit.send_notifications()
        launched.add(contexts, unit.failed_starts)
    return launched


def start_in_one_statement(
    db: Database, definitions: Sequence[Definition], run: NewRun, held: int | None
) -> int:
    """Start a run with no transaction, if it begins with a single job or a wait, as most do.

    Return its id, or 0 if nothing was written and the run needs `start_runs`. With `held`, the run
    is written only if the job that has this id exists, and the statement locks that job.
    """
    # Beginning one of these steps is costly, and would have to be done again.
    if not isinstance(db, PostgreSQL) or any(
        step.fans_out or step.starts_workflows or step.names_workflows
        for step in definitions[0].steps[:1]
    ):
        return 0
    unit = UnitOfWork(db)
    ctx = launch.start_in_memory(unit, unit.now, definitions[0], *run)
    if not ctx.child_request:
        unit.add_lone_run(ctx, [each.digest for each in definitions], held)
        with suppress(new_workflows.DoesNotFit):
            unit.write()
    return ctx.run.id


def transact(
    db: Database, work: Callable[[UnitOfWork], T], *, batched: bool = False, retried: bool = True
) -> T:
    """Run `work` in a transaction, write its changes, and publish them after the commit.

    With `batched`, only the engine runs statements, so they may be sent together. With `retried`,
    a deadlock runs `work` again, unless the transaction is the caller's.
    """

    def attempt() -> tuple[UnitOfWork, T]:
        unit = UnitOfWork(db)
        result = work(unit)
        if not unit.is_written:
            unit.write()
        return unit, result

    unit, result = db.transact(attempt, batched=batched, retried=retried)
    unit.publish()
    # They refer back to the unit, and freeing that cycle would be the garbage collector's work.
    unit.contexts.clear()
    return result


def apply(workflow_id: object, transition: Callable[[WorkflowContext], T]) -> T:
    """Lock one workflow and apply a transition to it, in the caller's transaction if any."""

    def work(unit: UnitOfWork) -> T:
        for ctx in unit.lock([as_id(workflow_id) or 0], Lock.WAIT).values():
            if not (ctx.run.status in ENDED and ctx.memo.is_half_pruned):
                return transition(ctx)
        raise no_workflow(workflow_id)

    return transact(database(), work)


def log_once(message: str, row_id: object, error: Exception) -> None:
    """Log an error about a row, unless this process remembers having done so."""
    if (key := (row_id, describe(error))) not in _reported:
        if len(_reported) >= MAX_REPORTED:
            _reported.pop()
        _reported.add(key)
        logger.error(message, row_id, exc_info=error)


def log_and_skip(row_id: Any, error: Exception) -> list[Any]:
    if isinstance(error, Error):
        log_once("The database refused a change to the row with id %s.", row_id, error)
    else:
        log_once("The row with id %s is damaged, and was skipped.", row_id, error)
    return []


def run_isolating_failures(
    db: Database,
    items: list[Item],
    work: Callable[[UnitOfWork, list[Item]], T],
    on_damage: Callable[[Item, Exception], list[T]] = log_and_skip,
) -> list[T]:
    """Run `work` on all items in one transaction. If that fails, halve them to find the cause.

    Return the result of each transaction that committed. Normally there is only one.
    """

    def attempt(some: list[Item]) -> T:
        return transact(db, lambda unit: work(unit, some), batched=True)

    return list(isolate_failures(items, attempt, on_damage, db.is_transient))
