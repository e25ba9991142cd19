"""queuety's tables. Read them freely; change them only through queuety's functions."""

from queuety.models.actions import Action, AuditRecord
from queuety.models.history import LogEvent, Step
from queuety.models.job import Dismissal, Job, Queue, UniqueKey, Worker
from queuety.models.joins import ItemPage, Join
from queuety.models.limits import Limit, Slot
from queuety.models.output import Artifact, Chunk
from queuety.models.schedule import Schedule
from queuety.models.slas import SlaClock, SlaResult
from queuety.models.statistics import DeadlineResult, Forecast, Tally
from queuety.models.waiting import EventWait, PublishedEvent, Signal, Wait
from queuety.models.workflow import Deadlines, Definition, IdempotencyKey, Overview, Workflow

__all__ = [
    "Action",
    "Artifact",
    "AuditRecord",
    "Chunk",
    "DeadlineResult",
    "Deadlines",
    "Definition",
    "Dismissal",
    "EventWait",
    "Forecast",
    "IdempotencyKey",
    "ItemPage",
    "Job",
    "Join",
    "Limit",
    "LogEvent",
    "Overview",
    "PublishedEvent",
    "Queue",
    "Schedule",
    "Signal",
    "SlaClock",
    "SlaResult",
    "Slot",
    "Step",
    "Tally",
    "UniqueKey",
    "Wait",
    "Worker",
    "Workflow",
]
