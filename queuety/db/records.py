"""Rows as plain objects, which are cheaper than model instances and need no database.

Each attribute is the column of the same name. `stored` is the row as it was read, so that saving
writes only what has changed.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from queuety.codec import with_changes
from queuety.statuses import (
    HOOK_QUEUE,
    Event,
    JobStatus,
    Lane,
    Role,
    SlaStatus,
    StepStatus,
    WorkflowStatus,
)

Row = tuple[Any, ...]

UNSAVED = 0
#: The `item` of a condition, of a reducer, and of a job that a function awaits as it unwinds.
HELPER_ITEM = -1
#: The handler of the jobs that run a durable function up to its next step.
FUNCTION_HANDLER = "queuety.function"


@dataclass(slots=True)
class WorkflowRecord:
    """A workflow's row. A large state is empty here until `WorkflowContext.state` has read it."""

    id: int
    definition_digest: str
    created_at: datetime
    encoded_state: str
    state_size: int
    deadline_at: datetime | None = None
    expires_while_waiting: bool = False
    overdue_at: datetime | None = None
    context: str | None = None
    tenant: str = ""
    subject_type: str | None = None
    subject_id: str | None = None
    status: WorkflowStatus = WorkflowStatus.RUNNING
    step_index: int = 0
    visit: int = 0
    step_started_at: datetime | None = None
    wake_at: datetime | None = None
    deadline_exceeded: bool = False
    unread_signals: int = 0
    awaited: bool = False
    finished_at: datetime | None = None
    error_message: str | None = None
    memo: str | None = None
    parents_deadline_at: datetime | None = None
    risk: str | None = None
    state_changes: str | None = None
    has_slas: bool | None = None
    sla_due_at: datetime | None = None
    sla_check_at: datetime | None = None
    stored: Row = ()

    @property
    def whole_state(self) -> str:
        return with_changes(self.encoded_state, self.state_changes)

    @property
    def nearest_deadline_at(self) -> datetime | None:
        """The earlier of its own deadline and that of the workflows which it is part of."""
        own, parents = self.deadline_at, self.parents_deadline_at
        return min(own, parents) if own and parents else own or parents


@dataclass(slots=True)
class JobRecord:
    """A job's row. Large `arguments` and a large `payload` are empty until it is claimed."""

    id: int
    workflow_id: int | None
    visit: int
    step_name: str
    role: Role
    lane: Lane
    handler: str
    options: str
    queue: str
    priority: int
    created_at: datetime
    run_at: datetime
    rank_at: datetime
    item: int | None = None
    arguments: str | None = None
    context: str | None = None
    tenant: str = ""
    subject_type: str | None = None
    subject_id: str | None = None
    limits: str | None = None
    unique_digest: str | None = None
    attempt_log: str | None = None
    result: str | None = None
    payload: str | None = None
    status: JobStatus = JobStatus.PENDING
    attempts: int = 0
    crashes: int = 0
    ready: bool | None = True
    wake_at: datetime | None = None
    gate: int | None = None
    worker_id: int | None = None
    token: int | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    error_message: str | None = None
    expires_at: datetime | None = None
    urgent_at: datetime | None = None
    stored: Row = ()

    @property
    def urgent_line(self) -> str | None:
        """The queue or gate at which it waits, if it is urgent. Every write stores this."""
        if self.rank_at >= self.run_at:
            return None
        return f"{self.lane} {self.queue}" if self.ready else str(self.gate or "") or None

    @property
    def is_item(self) -> bool:
        """Whether it is one item of a `for_each`, and so takes its state from the join."""
        return self.arguments is not None and self.item not in (None, HELPER_ITEM)

    @property
    def is_whole(self) -> bool:
        return self.arguments != "" and self.payload != ""

    @property
    def is_hook(self) -> bool:
        return self.queue == HOOK_QUEUE

    @property
    def is_internal(self) -> bool:
        """Whether queuety made it for work of its own, such as sending a webhook."""
        return self.handler.startswith("queuety.")

    @property
    def is_function(self) -> bool:
        return self.handler == FUNCTION_HANDLER

    @property
    def keeps_result(self) -> bool:
        return self.role is Role.STEP or self.role is Role.JOB or self.item == HELPER_ITEM

    @property
    def label(self) -> str:
        """The name that the logs give the job."""
        if self.role is Role.JOB:
            return f"Job #{self.id} ({self.handler})"
        what = self.step_name if self.role is Role.STEP else self.role
        return f"Workflow #{self.workflow_id}: {what}"


@dataclass(slots=True)
class CallRecord:
    """The columns of a job that only a later dispatch of a debounced job changes."""

    id: int
    arguments: str | None
    context: str | None
    subject_type: str | None
    subject_id: str | None
    stored: Row = ()


@dataclass(slots=True)
class SlotRecord:
    id: int
    gate: int
    capacity: int
    job_id: int | None
    free_at: datetime | None = None
    worker_id: int | None = None
    stored: Row = ()


@dataclass(slots=True)
class LimitRecord:
    id: int
    used: int
    last_served: str | None = None
    stored: Row = ()


@dataclass(slots=True)
class StepRecord:
    id: int
    workflow_id: int
    visit: int
    step_index: int
    name: str
    status: StepStatus
    started_at: datetime
    finished_at: datetime
    encoded_output: str
    undo_state: str | None = None
    stored: Row = ()


@dataclass(slots=True)
class EventRecord:
    id: int
    workflow_id: int | None
    event: Event
    step_name: str
    job_id: int | None
    created_at: datetime
    message: str = ""
    traceback: str = ""
    error_type: str | None = None
    visit: int | None = None
    started_at: datetime | None = None
    encoded_state: str | None = None
    stored: Row = ()


@dataclass(slots=True)
class SignalRecord:
    id: int
    workflow_id: int
    name: str
    encoded_data: str
    #: It is None for a signal that 0.2.0 or earlier kept.
    sent_at: datetime | None = None
    stored: Row = ()


@dataclass(slots=True)
class ChunkRecord:
    id: int
    workflow_id: int
    position: int
    job_id: int
    encoded_value: str
    stored: Row = ()


@dataclass(slots=True)
class WaitRecord:
    id: int
    workflow_id: int
    target_id: int
    visit: int
    owns: bool
    due: bool | None = True
    stored: Row = ()


@dataclass(slots=True)
class EventWaitRecord:
    id: int
    workflow_id: int | None
    digest: str
    is_told: bool = False
    due: bool | None = True
    stored: Row = ()


@dataclass(slots=True)
class JoinRecord:
    id: int
    workflow_id: int
    total: int
    state_size: int = 0
    encoded_state: str | None = None
    queued: int = 0
    succeeded: int = 0
    failed: int = 0
    held: int = 0
    held_from: int = 0
    result_size: int = 0
    decided: bool = False
    stored: Row = ()


@dataclass(slots=True)
class PageRecord:
    id: int
    workflow_id: int
    first_item: int
    items: str
    stored: Row = ()


@dataclass(slots=True)
class DeadlineResultRecord:
    id: int
    workflow_id: int
    name: str
    created_at: datetime
    deadline_at: datetime
    ended_at: datetime
    visit: int
    completed: bool
    tenant: str = ""
    stored: Row = ()

    @property
    def is_missed(self) -> bool:
        return not self.completed or self.ended_at > self.deadline_at


@dataclass(slots=True)
class ClockRecord:
    id: int
    workflow_id: int
    name: str
    tenant: str
    spec: str
    started_at: datetime
    counting_since: datetime | None
    used_microseconds: int = 0
    status: SlaStatus = SlaStatus.RUNNING
    is_latest: bool = True
    due_at: datetime | None = None
    warn_at: datetime | None = None
    is_warned: bool = False
    ended_at: datetime | None = None
    pauses: str = ""
    visit: int | None = None
    paused_on_visit: int | None = None
    started_by: str | None = None
    stored: Row = ()

    @property
    def open_status(self) -> str | None:
        return None if self.ended_at else str(self.status)


@dataclass(slots=True)
class SlaResultRecord:
    id: int
    workflow_id: int
    name: str
    tenant: str
    happened_at: datetime
    is_missed: bool
    used_microseconds: int | None
    stored: Row = ()

    @classmethod
    def of(cls, clock: ClockRecord, at: datetime, used: int | None) -> "SlaResultRecord":
        is_missed = clock.status is SlaStatus.MISSED
        return cls(UNSAVED, clock.workflow_id, clock.name, clock.tenant, at, is_missed, used)


@dataclass(slots=True)
class BranchResult:
    """The status and result of one job of a visit, without the rest of its row."""

    status: JobStatus
    result: str | None
    error_message: str | None


@dataclass(slots=True)
class WorkflowOutcome:
    """How another workflow stands."""

    status: WorkflowStatus
    error_message: str | None
    finished_at: datetime | None
