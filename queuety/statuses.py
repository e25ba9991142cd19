"""The fixed vocabularies that are stored in queuety's tables."""

from datetime import UTC, datetime
from enum import StrEnum, auto


class WorkflowStatus(StrEnum):
    """The status of a workflow. Each member equals its name in lower case, such as "running"."""

    RUNNING = auto()
    """It is running a step, or is waiting for a worker, a retry, a delay or a child."""
    PAUSED = auto()
    """It starts no step until it is resumed."""
    WAITING_FOR_SIGNAL = auto()
    """It is waiting for a signal, an event, a person's answer or a machine event."""
    WAITING_FOR_WORKFLOWS = auto()
    """It is waiting for other workflows to complete."""
    COMPLETED = auto()
    """It has reached its end."""
    FAILED = auto()
    """A step has failed or its deadline has passed. Unless it was compensated, you can retry."""
    CANCELLED = auto()
    """It was cancelled, and cannot be retried."""


WAITING = frozenset({WorkflowStatus.WAITING_FOR_SIGNAL, WorkflowStatus.WAITING_FOR_WORKFLOWS})
ACTIVE = WAITING | {WorkflowStatus.RUNNING}
UNFINISHED = ACTIVE | {WorkflowStatus.PAUSED}
FINAL = frozenset({WorkflowStatus.COMPLETED, WorkflowStatus.CANCELLED})
ENDED = FINAL | {WorkflowStatus.FAILED}


class Risk(StrEnum):
    """How an unfinished workflow stands against its deadline."""

    WATCHED = auto()
    CERTAIN = auto()  # A delay or a retry ends after the deadline, and no check has seen that yet.
    AT_RISK = auto()
    LATE = auto()  # A check has found it waiting or paused after its deadline.


#: A run with one of these marks has been announced as at risk.
WARNED = (Risk.AT_RISK, Risk.LATE)


class SlaStatus(StrEnum):
    """How a measurement of an SLA stands. Each member equals its name in lower case."""

    RUNNING = auto()
    """Its clock counts, and its goal is not used up."""
    PAUSED = auto()
    """Its clock stands still."""
    MET = auto()
    """It has ended in time."""
    MISSED = auto()
    """Its goal was used up. That is final, although the clock counts on until it ends."""
    CANCELLED = auto()
    """It has ended with no result."""


class StepStatus(StrEnum):
    COMPLETED = auto()
    FAILED = auto()
    CANCELLED = auto()
    SKIPPED = auto()
    LATE = auto()  # It succeeded after its workflow had ended, so its output was not merged.
    REWOUND = auto()  # This marks a rewind to an earlier visit, and is not a visit itself.


class JobStatus(StrEnum):
    """The status of a job. Each member equals its name in lower case, such as "pending"."""

    PENDING = auto()
    """It is waiting for its due time, a limit, a worker, or code that can run it."""
    PROCESSING = auto()
    """A worker has claimed it."""
    COMPLETED = auto()
    """Its handler has returned, and the result is stored."""
    BURIED = auto()
    """It has failed for good, or was cancelled."""


class Cancellation(StrEnum):
    """The error message of a job that was buried although it had not failed."""

    BY_REQUEST = "It was cancelled"
    NOT_NEEDED = "It was no longer needed"
    REWOUND = "It was rewound"
    SUPERSEDED = "It was superseded by a later dispatch"
    WORKFLOW_CANCELLED = "Its workflow was cancelled"
    WORKFLOW_ENDED = "Its workflow had ended"
    WORKFLOW_UPGRADED = "Its workflow was upgraded"
    DEADLINE_EXCEEDED = "Deadline exceeded"


CANCELLATIONS = tuple(map(str, Cancellation))


class Role(StrEnum):
    """What a job does for its workflow. A plain `JOB` has none."""

    JOB = auto()
    STEP = auto()
    COMPENSATION = auto()
    ON_DEADLINE = auto()
    ON_OVERDUE = auto()
    ON_AT_RISK = auto()
    ON_SLA_WARNING = auto()
    ON_SLA_MISSED = auto()
    LOOK_AHEAD = auto()  # It replays a stopped run's function, to learn its calls of SLAs.
    ON_FAILURE = auto()
    ON_CANCEL = auto()
    ALWAYS = auto()


HOOKS = (
    Role.ON_DEADLINE,
    Role.ON_OVERDUE,
    Role.ON_AT_RISK,
    Role.ON_SLA_WARNING,
    Role.ON_SLA_MISSED,
    Role.ON_FAILURE,
    Role.ON_CANCEL,
    Role.ALWAYS,
)
#: A job in one of these roles fails no workflow, so its failure is reported until it is dismissed.
DISMISSIBLE = (*HOOKS, Role.COMPENSATION)

#: The `rank_at` of jobs that were stored before that column existed. They keep their order.
UNRANKED = datetime(1970, 1, 1, tzinfo=UTC)

#: Hooks are on no user's queue, so every worker serves them.
HOOK_QUEUE = ""


class Lane(StrEnum):
    """Which of a worker's processes takes a job."""

    SHARED = auto()
    HOOKS = auto()  # Hooks wait neither behind the backlog nor beside a step that holds the GIL.
    ALONE = auto()  # For a job that is suspected of killing its process.


class KeyKind(StrEnum):
    """What a run's key is for, unless it is the idempotency key of a dispatch."""

    UNIQUE = auto()
    SIGNAL = auto()


class Event(StrEnum):
    WORKFLOW_STARTED = auto()
    WORKFLOW_COMPLETED = auto()
    WORKFLOW_FAILED = auto()
    WORKFLOW_PAUSED = auto()
    WORKFLOW_RESUMED = auto()
    WORKFLOW_RETRIED = auto()
    WORKFLOW_CANCELLED = auto()
    WORKFLOW_DEADLINE_EXCEEDED = auto()
    WORKFLOW_DEADLINE_EXTENDED = auto()
    WORKFLOW_DEADLINE_SET = auto()
    WORKFLOW_OVERDUE = auto()
    WORKFLOW_AT_RISK = auto()
    WORKFLOW_REWOUND = auto()
    WORKFLOW_UPGRADED = auto()
    WORKFLOW_FORKED = auto()
    WORKFLOW_REPLAYED = auto()
    WORKFLOW_CONTINUED = auto()
    SLA_WARNING = auto()  # The message of this and of a miss is the SLA's name.
    SLA_MISSED = auto()
    SLA_CHANGED = auto()
    SLA_CALL_DROPPED = auto()
    SIGNAL_RECEIVED = auto()
    SIGNALS_UNREAD = auto()
    EVENT_DROPPED = auto()
    ATTEMPT_FAILED = auto()
    ATTEMPT_INTERRUPTED = auto()
    HOOK_FAILED = auto()
    COMPENSATION_FAILED = auto()
    COMPENSATION_RETRIED = auto()
    JOB_BLOCKED = auto()
    JOB_BURIED = auto()
    JOB_RETRIED = auto()
    JOB_CANCELLED = auto()
    OPERATOR_ACTED = auto()
