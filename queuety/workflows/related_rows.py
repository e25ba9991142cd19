"""Reading the related rows that transitions need, with this transaction's unwritten changes."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime

from queuety import codec
from queuety.db import Database, events, jobs, joins, workflows
from queuety.db.backends.base import Lock
from queuety.db.records import (
    UNSAVED,
    BranchResult,
    ClockRecord,
    EventWaitRecord,
    JobRecord,
    JoinRecord,
    StepRecord,
    WaitRecord,
    WorkflowOutcome,
    WorkflowRecord,
)
from queuety.db.tables import JOBS, STATELESS_WORKFLOWS, WHOLE_JOBS, WORKFLOWS
from queuety.statuses import JobStatus
from queuety.workflows.clocks import Clock
from queuety.workflows.context import ChildRequest, Started, WorkflowContext
from queuety.workflows.engine_state import first_visit_in
from queuety.workflows.start_times import time_in
from queuety.workflows.workload import Workload


class RelatedRows(ABC):
    """What a transition may ask for beyond its own row. The engine's `UnitOfWork` completes it.

    Each job and join is read once, so that every transition sees the changes of the others, and
    those changes are saved.
    """

    workload: Workload
    ignores_deadlines: bool

    def __init__(self, db: Database) -> None:
        self.db = db
        self.contexts: dict[int, WorkflowContext] = {}
        self.jobs: dict[int, JobRecord] = {}
        self.joins: dict[int, JoinRecord | None] = {}
        #: The stored waits for events that this transaction has read, and is not deleting.
        self.event_waits: dict[int | None, list[EventWaitRecord]] = {UNSAVED: []}
        self._events: dict[str, events.Published | None] = {}
        self.clocks: dict[int, list[ClockRecord]] = {}
        self._unfinished: dict[tuple[int, int], list[JobRecord]] = {}
        self._pages: dict[int, tuple[int, list[str]]] = {}

    # Reading ahead, for many workflows at once

    def lock_jobs(self, job_ids: Collection[int], lock: Lock) -> None:
        """Lock jobs and add them to `jobs`. Their workflows must be locked already."""
        for job in self.db.get(JOBS, job_ids, lock):
            self.jobs.setdefault(job.id, job)

    def lock_unfinished_jobs(self, workflows: Collection[WorkflowRecord], lock: Lock) -> set[int]:
        """Lock the current jobs of workflows. Return the workflows of which a job was skipped."""
        by_visit, skipped = defaultdict(list), set[int]()
        for run in workflows:
            by_visit[run.visit].append(run.id)
            self._unfinished[run.id, run.visit] = []
        for visit, ids in by_visit.items():
            for job in jobs.unfinished_steps(self.db, ids, visit, lock):
                self._unfinished[job.workflow_id or 0, visit].append(
                    self.jobs.setdefault(job.id, job)
                )
            if lock is Lock.SKIP and self.db.locking(lock):
                every = jobs.unfinished_step_ids(self.db, ids, visit)
                skipped.update(owner for job_id, owner in every.items() if job_id not in self.jobs)
        return skipped

    def read_joins(self, workflow_ids: Collection[int]) -> None:
        if workflow_ids:
            self.joins.update(dict.fromkeys(workflow_ids))
            self.joins.update((join.workflow_id, join) for join in joins.of(self.db, workflow_ids))

    def read_event_waits(self, workflow_ids: Collection[int]) -> list[EventWaitRecord]:
        found = events.waits_of(self.db, workflow_ids) if workflow_ids else []
        self.event_waits.update((i, []) for i in workflow_ids)
        for wait in found:
            self.event_waits[wait.workflow_id].append(wait)
        return found

    def read_events(self, digests: Collection[str]) -> None:
        self._events |= dict.fromkeys(digests) | events.find(self.db, digests)

    # Events

    def event(self, digest: str) -> events.Published | None:
        if digest not in self._events:
            self.read_events([digest])
        return self._events[digest]

    def drop_event_waits(self, ctx: WorkflowContext) -> None:
        if ctx.run.id not in self.event_waits:
            self.read_event_waits([ctx.run.id])
        ctx.removed += self.event_waits[ctx.run.id]
        self.event_waits[ctx.run.id] = []

    # The workflow itself

    def read_state(self, run: WorkflowRecord) -> None:
        self.note_state(run, workflows.states_of(self.db, [run.id], Lock.LATEST)[run.id])

    def note_state(self, run: WorkflowRecord, state: str) -> None:
        """Fill in a large state that was left unread, given the whole state as it is stored."""
        run.encoded_state = codec.without_changes(state, run.state_changes)
        WORKFLOWS.note_stored(run, "encoded_state")

    def read_clocks(self, run: WorkflowRecord) -> dict[str, Clock]:
        """Return a run's latest clocks. One statement reads those of all the locked runs."""
        if run.id not in self.clocks:
            ids = {i for i, ctx in self.contexts.items() if ctx.run.has_slas} - self.clocks.keys()
            self.clocks |= {i: [] for i in ids}
            for row in workflows.latest_clocks(self.db, ids, Lock.LATEST):
                self.clocks[row.workflow_id].append(row)
        return {row.name: Clock(row) for row in self.clocks[run.id]}

    def unfinished_jobs(self, run: WorkflowRecord) -> list[JobRecord]:
        if run.id == UNSAVED:
            return []
        if (run.id, run.visit) not in self._unfinished:
            self.lock_unfinished_jobs([run], Lock.WAIT)
        found = self._unfinished[run.id, run.visit]
        return [job for job in found if job.status is not JobStatus.COMPLETED]

    def job(self, job_id: int) -> JobRecord | None:
        self.lock_jobs([job_id], Lock.WAIT)
        return self.jobs.get(job_id)

    def arguments_of(self, job: JobRecord) -> str:
        """Return a job's arguments, which its record leaves out if they are large."""
        return job.arguments or self.db.get(WHOLE_JOBS, [job.id], Lock.LATEST)[0].arguments or ""

    def has_step_in_flight(self, run: WorkflowRecord) -> bool:
        claimed = jobs.claimed_steps(self.db, run.id)
        return any(i not in self.jobs or self.jobs[i].worker_id is not None for i in claimed)

    def visits(self, run: WorkflowRecord) -> list[StepRecord]:
        """Return a run's visits, from where it last continued as new."""
        return workflows.visits(self.db, run.id, first_visit_in(run.memo))

    def first_state(self, run: WorkflowRecord) -> str:
        return workflows.first_state(self.db, run.id)

    # Its join

    def join(self, run: WorkflowRecord) -> JoinRecord | None:
        if run.id not in self.joins and run.id != UNSAVED:
            self.read_joins([run.id])
        return self.joins.get(run.id)

    def drop_join(self, run: WorkflowRecord) -> None:
        if join := self.join(run):
            self.contexts[run.id].removed.append(join)
            self.joins[run.id] = None
            if join.encoded_state:
                joins.delete_pages(self.db, run.id)

    def item(self, run: WorkflowRecord, index: int) -> str:
        first, items = self._pages.get(run.id, (0, []))
        if not first <= index < first + len(items):
            page = joins.page_with(self.db, run.id, index)
            first, items = self._pages[run.id] = page.first_item, page.items.split("\n")
        return items[index - first]

    def results(self, run: WorkflowRecord, visit: int | None = None) -> dict[int, BranchResult]:
        """Return how the items or branches of a visit stand. By default it is the current visit."""
        visit = run.visit if visit is None else visit
        return joins.results(self.db, run.id, visit) | {
            job.item: BranchResult(job.status, job.result, job.error_message)
            for job in self.jobs.values()
            if job.workflow_id == run.id and job.visit == visit and job.item is not None
        }

    def next_held_job(self, run: WorkflowRecord, first_item: int) -> JobRecord | None:
        found = joins.next_held(self.db, run.id, run.visit, first_item)
        return self.jobs.setdefault(found[0].id, found[0]) if found else None

    # Other workflows

    @abstractmethod
    def lock_others(self, workflow_ids: Collection[int]) -> dict[int, WorkflowContext]: ...
    @abstractmethod
    def keep_definitions(self, contents: Mapping[str, str]) -> None: ...
    @abstractmethod
    def start_now(self, parent: WorkflowContext, request: ChildRequest) -> Started: ...

    def free_waits(self, run: WorkflowRecord) -> list[WaitRecord]:
        return workflows.free_waits(self.db, run.id, run.visit) if run.id != UNSAVED else []

    def outcomes_of(self, workflow_ids: Collection[int]) -> dict[int, WorkflowOutcome]:
        held = (self.contexts[i].run for i in workflow_ids if i in self.contexts)
        found = {
            run.id: WorkflowOutcome(run.status, run.error_message, run.finished_at) for run in held
        }
        # A caller's old snapshot may lack a workflow that exists.
        for lock in (Lock.NONE, Lock.LATEST):
            found |= workflows.outcomes_of(self.db, set(workflow_ids) - found.keys(), lock)
        return found

    def last_end_of(self, outcomes: Mapping[int, WorkflowOutcome]) -> datetime | None:
        """Return when the last of these children ended, by its own time if it has noted that."""
        ends = {i: each.finished_at for i, each in outcomes.items() if each.finished_at}
        memos = {i: self.contexts[i].memo.written() for i in ends if i in self.contexts}
        for lock in (Lock.NONE, Lock.LATEST):
            unread = self.db.get(STATELESS_WORKFLOWS, ends.keys() - memos.keys(), lock)
            memos |= {run.id: run.memo for run in unread}
        return max((time_in(memos.get(i), "ended_at") or ends[i] for i in ends), default=None)

    def public_states_of(self, workflow_ids: Collection[int]) -> dict[int, str]:
        """Return completed workflows' public states, or raise if no state could hold them."""
        states, size = {}, 0
        for workflow_id, state in self._states_of(workflow_ids):
            states[workflow_id] = codec.without_private_keys(state)
            size += len(states[workflow_id])
            codec.check_size(size, "the states of the awaited workflows")
        return states

    def _states_of(self, workflow_ids: Collection[int]) -> Iterator[tuple[int, str]]:
        yield from ((i, self.contexts[i].state) for i in workflow_ids if i in self.contexts)
        unread = [i for i in workflow_ids if i not in self.contexts]
        for batch in workflows.batches(
            {**dict.fromkeys(unread, 0), **workflows.sizes_of(self.db, unread)}
        ):
            found = workflows.states_of(self.db, batch)
            if missing := set(batch) - found.keys():
                found |= workflows.states_of(self.db, missing, Lock.LATEST)
            yield from found.items()
