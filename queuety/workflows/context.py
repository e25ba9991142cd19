"""One workflow's share of a transaction: its row, changed in place, and the rows to add."""

from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from queuety import codec
from queuety.db import workflows
from queuety.db.records import (
    UNSAVED,
    EventRecord,
    JobRecord,
    JoinRecord,
    SignalRecord,
    StepRecord,
    WaitRecord,
    WorkflowRecord,
)
from queuety.db.tables import STEPS
from queuety.exceptions import Mismatch
from queuety.jobs import lifecycle
from queuety.statuses import ENDED, FINAL, Event, JobStatus, Lane, Role, StepStatus, WorkflowStatus
from queuety.workflows import hooks
from queuety.workflows.definition import Definition, JobSpec
from queuety.workflows.engine_state import EngineState
from queuety.workflows.history import with_signature

if TYPE_CHECKING:
    from queuety.workflows.clocks import Clock
    from queuety.workflows.related_rows import RelatedRows
    from queuety.workflows.steps.base import Step


T = TypeVar("T")


class Position(NamedTuple):
    """Where new runs begin."""

    step_index: int = 0
    visit: int = 0
    memo: str | None = None
    parents_deadline_at: datetime | None = None


@dataclass(slots=True)
class ChildRequest:
    """The children that a step asks for."""

    digest: str
    count: int
    #: Makes the encoded states one at a time, since together they may be large.
    states: Callable[[], Iterable[str]]
    position: Position
    #: Whether they are the parent's own work, so that it waits for them.
    are_owned: bool


class Started(NamedTuple):
    """The children that a step has been given."""

    ids: list[int]
    #: Has the ids of the children that ended as they started.
    ended: Container[int]


@dataclass(slots=True, eq=False, repr=False)
class WorkflowContext:
    run: WorkflowRecord
    definition: Definition
    rows: "RelatedRows"
    now: datetime
    #: When the step that is ending really ended, which a worker may be seeing much later.
    moment: datetime = field(init=False)
    #: Whether a wait that follows counts from `moment`. After a pause or a retry it does not.
    catches_up: bool = True
    added: list[Any] = field(default_factory=list)
    removed: list[Any] = field(default_factory=list)
    read_memo: EngineState | None = None
    read_clocks: "dict[str, Clock] | None" = None
    #: Whether its pending jobs need new ranks, even if it has no deadline left.
    must_rank: bool = False
    #: The children for the engine to start before it writes this transaction.
    child_request: ChildRequest | None = None
    #: Whether the run fails for a cause that an earlier transaction logged as an error.
    failure_is_logged: bool = False

    def __post_init__(self) -> None:
        self.moment = self.now

    @property
    def step(self) -> "Step":
        """The step that the run is really at, which may stand in for that of its definition."""
        step = self.definition.steps[self.run.step_index]
        if step.when is None and not self.definition.function:
            return step
        try:
            if step.undecided and self.memo.condition_held_at_visit != self.run.visit:
                return step.undecided
            return step.current(self.read_memo or self.memo)
        except Mismatch:  # A workflow whose memo is damaged can still be ended.
            return step.undecided or step

    def check_readable(self) -> None:
        """Refuse to move a workflow on if this version does not understand all of it."""
        if problem := self.definition.problem:
            raise Mismatch(problem)
        if type(status := self.run.status) is not WorkflowStatus:
            raise Mismatch(f"This version of queuety does not know the status {status!r}.")

    @property
    def undoes_its_failure(self) -> bool:
        """Whether to compensate. A jump to a missing step is left for an upgrade to mend."""
        return self.definition.compensate_on_failure and not self.memo.needs_upgrade

    @property
    def step_name(self) -> str:
        """The current step's name, which is empty once the workflow is past its last step."""
        return self.step.name if self.run.step_index < len(self.definition.steps) else ""

    @property
    def own_time(self) -> datetime:
        """The time of its latest event, at which a child starts or it ends."""
        return self.moment.astimezone(UTC) if self.catches_up else self.now

    @property
    def is_running(self) -> bool:
        return self.run.status is WorkflowStatus.RUNNING

    @property
    def is_late(self) -> bool:
        """Whether the run is past its deadline, and so must not move on."""
        deadline_at = self.run.deadline_at
        return bool(deadline_at and deadline_at <= self.now and not self.rows.ignores_deadlines)

    @property
    def has_late_output(self) -> bool:
        return bool(self.run.memo or self.read_memo) and self.memo.has_late_output

    @property
    def state(self) -> str:
        """The encoded state. A large one is read from the database on first use."""
        return codec.with_changes(self.stored_state, self.run.state_changes)

    @property
    def stored_state(self) -> str:
        """The encoded state without its `state_changes`."""
        if not self.run.encoded_state:
            self.rows.read_state(self.run)
        return self.run.encoded_state

    def set_state(self, state: str, changes: str | None = None) -> None:
        run = self.run
        run.encoded_state, run.state_changes = state, changes
        run.state_size = len(state) + (len(changes) - 1 if changes else 0)

    @property
    def memo(self) -> EngineState:
        if self.read_memo is None:
            self.read_memo = EngineState.read(self.run.memo)
        return self.read_memo

    @property
    def clocks(self) -> "dict[str, Clock]":
        """The latest measurement of each of its SLAs, by name."""
        if self.read_clocks is None:
            self.read_clocks = self.rows.read_clocks(self.run) if self.run.has_slas else {}
        return self.read_clocks

    def discard_damaged_memo(self) -> None:
        """Let an unfinished workflow be ended although its memo cannot be read."""
        if self.run.memo and not self.read_memo and self.run.status not in ENDED:
            try:
                self.read_memo = EngineState.read(self.run.memo)
            except Mismatch:
                self.read_memo = EngineState()

    # History

    def log(self, event: Event, message: str = "", job: JobRecord | None = None) -> EventRecord:
        step_name, job_id = (job.step_name, job.id) if job else (self.step_name, None)
        record = EventRecord(UNSAVED, self.run.id, event, step_name, job_id, self.now, message)
        record.visit = self.run.visit
        self.added.append(record)
        return record

    def record_visit(
        self, status: StepStatus, output: str, undo_state: str | None = None
    ) -> StepRecord:
        run, now = self.run, self.now
        if self.definition.function and self.memo.signature:
            output = with_signature(output, self.memo.signature)
        record = StepRecord(
            UNSAVED,
            run.id,
            run.visit,
            run.step_index,
            self.step.name,
            status,
            run.step_started_at or now,
            now,
            output,
            undo_state,
        )
        self.added.append(record)
        return record

    def visit_record(self, visit: int) -> StepRecord | None:
        """Return the record of a visit, as it will be once this transaction is written."""
        if fresh := [record for record in self._added(StepRecord) if record.visit == visit]:
            return fresh[0]
        stored = workflows.visit_record(self.rows.db, self.run.id, visit)
        return None if stored in self.removed else stored

    def reopen_visit(self) -> StepRecord | None:
        """Take back the record of the current visit, which is going to end another way."""
        if record := self.visit_record(self.run.visit):
            self._remove(record)
        return record

    def amend_visit(self, record: StepRecord, **changes: Any) -> None:
        for name, value in changes.items():
            setattr(record, name, value)
        if record.id != UNSAVED:
            self.rows.db.save(STEPS, [record])

    def _remove(self, record: StepRecord | SignalRecord) -> None:
        if record.id == UNSAVED:
            self.added.remove(record)
        else:
            self.removed.append(record)

    def last_undoable(self, before: int) -> StepRecord | None:
        fresh = [r for r in self._added(StepRecord) if r.undo_state and r.visit < before]
        stored = workflows.last_undoable(self.rows.db, self.run.id, before)
        return max(filter(None, [*fresh, stored]), key=lambda record: record.visit, default=None)

    # Jobs

    def add_job(
        self, task: JobSpec, item: int | None = None, arguments: str | None = None
    ) -> JobRecord:
        run, now = self.run, self.now
        job = JobRecord(
            UNSAVED,
            run.id,
            run.visit,
            self.step_name,
            Role.STEP,
            Lane.SHARED,
            task.handler,
            task.options,
            task.queue,
            task.priority,
            now,
            now,
            now,
            item,
            codec.pick(self.state, task.call) if task.call else arguments,
            run.context,
            run.tenant,
            run.subject_type,
            run.subject_id,
            task.limits,
        )
        if task.run_at:
            lifecycle.set_due(job, datetime.fromisoformat(task.run_at))
        elif task.delay:
            lifecycle.set_due(job, now + timedelta(seconds=task.delay))
        if job.limits or job.run_at > now:
            lifecycle.enqueue(job, now)
        self.added.append(job)
        return job

    def enqueue_hook(self, role: Role) -> bool:
        """Queue the definition's hook for this role, if it has one, on the state as it is now."""
        if hook := self.definition.hook(role):
            self.add_hook(role, hook)
        return hook is not None

    def add_hook(self, role: Role, hook: JobSpec) -> JobRecord:
        job = self.add_job(hook)
        job.role = role
        if not hook.call:
            hooks.put_in_lane(job)
            job.payload = self.state
        elif role is Role.ON_DEADLINE:  # Other calls keep their own queue and limits.
            hooks.make_call_a_hook(job)
            lifecycle.enqueue(job, self.now)
        return job

    def rank_again(self) -> Iterable["WorkflowContext"]:
        """Have its pending jobs ranked again. Return its own children, which need the same."""
        self.must_rank = True
        self.unfinished_jobs()  # Only the jobs that a transaction has read are ranked.
        return self.own_children()

    def own_children(self) -> Iterable["WorkflowContext"]:
        """Lock the children that its current step waits for, leaving out any that are locked."""
        children = self.step.own_children(self) if self.run.status not in FINAL else []
        return self.rows.lock_others(children).values()

    def input_of(self, job: JobRecord) -> str:
        """Return the state that a job of this workflow is to be given."""
        join = self.join if job.is_item else None
        return job.payload or (join and join.encoded_state) or self.state

    def unfinished_jobs(self) -> list[JobRecord]:
        """Return the unfinished jobs of the current step."""
        return [job for job in self._jobs_of_visit() if not job.is_function]

    def function_jobs(self) -> list[JobRecord]:
        """Return the pending and running jobs of this visit that run the durable function."""
        return [job for job in self._jobs_of_visit() if job.is_function and not job.finished_at]

    def _jobs_of_visit(self) -> list[JobRecord]:
        fresh = [
            j for j in self._added(JobRecord) if j.visit == self.run.visit and j.role is Role.STEP
        ]
        return self.rows.unfinished_jobs(self.run) + fresh

    def bury_pending_jobs(self, reason: str) -> None:
        for job in self.unfinished_jobs():
            if job.status is JobStatus.PENDING:
                lifecycle.bury(job, reason, self.now)

    @property
    def join(self) -> JoinRecord | None:
        return self.rows.join(self.run) or next(iter(self._added(JoinRecord)), None)

    # Waiting

    def keep_signal(self, name: str, data: str) -> None:
        self.added.append(SignalRecord(UNSAVED, self.run.id, name, data, self.now))
        self.run.unread_signals += 1

    def unread_signals(self, names: Sequence[str], *, oldest_only: bool) -> list[SignalRecord]:
        """Return signals, oldest first. `oldest_only` may leave out later ones of each name."""
        if not self.run.unread_signals:
            return []
        consumed = {record.id for record in self.removed if isinstance(record, SignalRecord)}
        db, most = self.rows.db, len(consumed) + 1 if oldest_only else None
        found = (s for name in names for s in workflows.unread_signals(db, self.run.id, name, most))
        stored = sorted((s for s in found if s.id not in consumed), key=lambda s: s.id)
        return stored + [signal for signal in self._added(SignalRecord) if signal.name in names]

    def consume(self, signal: SignalRecord) -> None:
        self._remove(signal)
        self.run.unread_signals -= 1

    def wait_for(self, workflow_ids: Collection[int], *, owns: bool = False) -> None:
        """Have this workflow woken when any of these workflows ends."""
        visit = self.run.visit
        known = {wait.target_id for wait in self._added(WaitRecord) if wait.visit == visit}
        if self.run.id != UNSAVED:
            known |= workflows.awaited_ids(self.rows.db, self.run.id, visit)
        self.added += [
            WaitRecord(UNSAVED, self.run.id, target_id, visit, owns)
            for target_id in workflow_ids
            if target_id not in known
        ]

    def _added(self, kind: type[T]) -> list[T]:
        return [record for record in self.added if type(record) is kind]
