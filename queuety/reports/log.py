"""The log of one workflow or job, as its page shows it."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from django.db.models import QuerySet

from queuety.masking import masked
from queuety.models import LogEvent, Workflow
from queuety.reports import moments
from queuety.reports.counting import Excerpt, rows
from queuety.statuses import Event
from queuety.workflows.engine_state import first_visit_in

MAX_EVENTS = 100

_WITH_TIMES = (
    Event.WORKFLOW_DEADLINE_EXCEEDED,
    Event.WORKFLOW_DEADLINE_EXTENDED,
    Event.WORKFLOW_AT_RISK,
)


@dataclass(frozen=True, slots=True)
class LogLine:
    at: datetime
    event: str
    step_name: str
    message: str = ""
    traceback: str = ""
    #: The other workflow of a fork.
    workflow_id: int | None = None
    is_discarded: bool = False

    @classmethod
    def of(cls, event: LogEvent, is_discarded: bool = False) -> Self:
        text = moments.localized(event.message) if event.event in _WITH_TIMES else event.message
        other = event.event == Event.WORKFLOW_FORKED and re.search(r"#(\d+)", text)
        said = (masked(text), masked(event.traceback), int(other[1]) if other else None)
        return cls(event.created_at, event.event, event.step_name, *said, is_discarded)


def of_workflow(workflow: Workflow) -> QuerySet[LogEvent]:
    """Return a workflow's log from where it last continued as new, since the rest has no bound."""
    events = rows(LogEvent).filter(workflow=workflow)
    if not first_visit_in(workflow.memo):
        return events
    starts = events.filter(encoded_state__isnull=False).order_by("-id").values_list("pk", flat=True)
    return events.filter(pk__gte=starts.first() or 0)


def latest(events: QuerySet[LogEvent]) -> Excerpt[LogEvent]:
    """Return the latest events, oldest first."""
    found = Excerpt[LogEvent].of_rows(events.defer("encoded_state").order_by("-id"), MAX_EVENTS)
    return Excerpt(found.shown[::-1], found.more)


def traceback_in(events: QuerySet[LogEvent]) -> str:
    """Return the latest traceback among these events, however long ago it was logged."""
    tracebacks = events.exclude(traceback="").order_by("-id").values_list("traceback", flat=True)
    return masked(tracebacks.first() or "")
