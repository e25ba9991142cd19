"""The unit of work: reads rows for transitions, and writes their changes in a few statements."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from queuety import clock
from queuety.db import Database, catalogue, jobs, runs
from queuety.db.base import Lock
from queuety.db.records import UNSAVED, EventRecord, JobRecord, Run, SignalRecord, StepRecord
from queuety.db.tables import EVENTS, JOBS, RUNS, SIGNALS, STEPS, WAITS, Table
from queuety.exceptions import QueuetyError
from queuety.statuses import ENDED, JobStatus
from queuety.workflows.change import Change
from queuety.workflows.definition import Definition

_CHILD_TABLES: tuple[Table[Any], ...] = (STEPS, JOBS, EVENTS, SIGNALS, WAITS)
_MOST_CACHED = 1024

_definitions: dict[str, Definition] = {}


def definition_of(db: Database, digest: str) -> Definition:
    if definition := _definitions.get(digest):
        return definition
    if (content := catalogue.definition_content(db, digest)) is None:
        raise QueuetyError(f"The stored definition {digest} has been deleted.")
    if len(_definitions) >= _MOST_CACHED:
        _definitions.clear()
    definition = _definitions[digest] = Definition.read(content)
    return definition


class Store:
    """Lives for one transaction, in which each row is read once and written once."""

    def __init__(self, db: Database) -> None:
        self.db = db
        self.now = clock.now()
        self.changes: dict[int, Change] = {}
        self.jobs: dict[int, JobRecord] = {}
        self.events: list[EventRecord] = []
        self._started: list[Change] = []
        self._unfinished: dict[int, list[JobRecord]] = {}

    def lock(self, workflow_ids: Iterable[int], lock: Lock) -> dict[int, Change]:
        """Leaves out workflows that do not exist and, with SKIP, those that another holds."""
        found = self.db.get(RUNS, workflow_ids, lock)
        if lock is Lock.WAIT:
            self.now = clock.now()
        db, now = self.db, self.now
        locked = {
            run.id: Change(run, definition_of(db, run.definition_digest), self, now)
            for run in found
        }
        self.changes.update(locked)
        return locked

    def lock_jobs(self, job_ids: Iterable[int], lock: Lock) -> None:
        """Adds them to `jobs`. Their workflows must be locked already."""
        self.jobs.update({job.id: job for job in self.db.get(JOBS, job_ids, lock)})

    def lock_unfinished_jobs(self, workflow_ids: Collection[int], lock: Lock) -> set[int]:
        """Read ahead for `unfinished_jobs`. Returns the workflows of which a job was skipped."""
        if not workflow_ids:
            return set()
        self._unfinished.update((workflow_id, []) for workflow_id in workflow_ids)
        for job in jobs.unfinished_steps(self.db, workflow_ids, lock):
            self._unfinished[job.workflow_id].append(self.jobs.setdefault(job.id, job))
        if lock is Lock.WAIT:
            return set()
        every = jobs.unfinished_step_ids(self.db, workflow_ids)
        return {workflow_id for job_id, workflow_id in every.items() if job_id not in self.jobs}

    def start(self, run: Run, definition: Definition) -> Change:
        change = Change(run, definition, self, self.now)
        self._started.append(change)
        return change

    def write(self, **of_started: object) -> None:
        """`of_started` fills the columns of new workflows that transitions do not use."""
        db = self.db
        db.insert(RUNS, [change.run for change in self._started], **of_started)
        for change in self._started:
            for record in change.added:
                record.workflow_id = change.run.id
        added, removed = defaultdict(list), defaultdict(list)
        ended, timers = [], False
        for change in (*self._started, *self.changes.values()):
            for record in change.added:
                added[type(record)].append(record)
            for record in change.removed:
                removed[type(record)].append(record)
            run = change.run
            timers = timers or run.wake_at is not None
            if run.awaited and run.status in ENDED:
                run.awaited = False
                ended.append(run.id)
        db.save(RUNS, [change.run for change in self.changes.values()])
        db.save(JOBS, self.jobs.values())
        for table in _CHILD_TABLES:
            db.delete(table, removed[table.record])
            db.insert(table, added[table.record])
        runs.tell_waiters(db, ended)
        self.events = added[EventRecord]
        offered = any(job.ready or job.wake_at for job in (*added[JobRecord], *self.jobs.values()))
        if offered or timers or ended or added[WAITS.record]:
            db.notify()

    # Facts

    def unfinished_jobs(self, run: Run) -> list[JobRecord]:
        if run.id not in self._unfinished and run.id != UNSAVED:
            self.lock_unfinished_jobs([run.id], Lock.WAIT)
        return [
            job
            for job in self._unfinished.get(run.id, ())
            if job.visit == run.visit and job.status is not JobStatus.COMPLETED
        ]

    def visit_record(self, run: Run) -> StepRecord | None:
        return runs.visit_record(self.db, run.id, run.visit)

    def unread_signals(self, run: Run, name: str) -> list[SignalRecord]:
        return runs.unread_signals(self.db, run.id, name)

    def other_run(self, workflow_id: int) -> Run | None:
        if change := self.changes.get(workflow_id):
            return change.run
        # A caller's old snapshot may lack a workflow that exists.
        found = self.db.get(RUNS, [workflow_id]) or self.db.get(RUNS, [workflow_id], Lock.LATEST)
        return found[0] if found else None

    def check_storable(self, text: str) -> None:
        self.db.check_storable(text)
