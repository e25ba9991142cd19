"""What has followed a workflow's failure or cancellation: its hooks and its compensations."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from django.db.models import Count as CountRows
from django.db.models import Max, QuerySet

from queuety.db import database
from queuety.db.tables import JOBS
from queuety.exceptions import Mismatch
from queuety.models import Job, LogEvent, Step, Workflow
from queuety.reports import listing, log, moments
from queuety.reports.counting import rows
from queuety.reports.job import traceback_of
from queuety.reports.log import MAX_EVENTS, LogLine
from queuety.reports.reasons import why_it_waits
from queuety.statuses import Event, JobStatus, Role, StepStatus, WorkflowStatus
from queuety.text import spell_span
from queuety.workflows.definition import Definition
from queuety.workflows.engine_state import EngineState, first_visit_in

PENDING, DONE, FAILED = "pending", "done", "failed"


def memo_of(workflow: Workflow) -> EngineState | None:
    try:
        return EngineState.read(workflow.memo)
    except Mismatch:
        return None


def visits_of(workflow: Workflow) -> QuerySet[Step]:
    """Return a workflow's visits from where it last continued as new."""
    return rows(Step).filter(workflow=workflow, visit__gte=first_visit_in(workflow.memo))


def was_compensated(workflow: Workflow) -> bool:
    """Return whether compensation has begun. A damaged row counts, since it cannot go on either."""
    memo = memo_of(workflow)
    return not memo or memo.undone_from_visit is not None


def is_being_undone(workflow: Workflow) -> bool:
    """Return whether compensation has begun, or will once the step in flight has ended."""
    memo = memo_of(workflow)
    return bool(memo and (memo.must_undo or memo.undone_from_visit is not None))


@dataclass(frozen=True, slots=True)
class FailedJob:
    job: Job
    traceback: str
    is_dismissed: bool


class EndingReport:
    def __init__(self, workflow: Workflow, definition: Definition | None) -> None:
        self._workflow, self._definition = workflow, definition
        self._jobs = listing.jobs().filter(workflow=workflow)
        self._visits = visits_of(workflow)
        # What follows an ending is queued on the visit at which the workflow ended.
        self._last_jobs = self._jobs.filter(visit=workflow.visit, item=None)

    @cached_property
    def failed_jobs(self) -> list[FailedJob]:
        """The hooks and compensations that are buried, from any visit."""
        failures = log.of_workflow(self._workflow).filter(
            event__in=(Event.HOOK_FAILED, Event.COMPENSATION_FAILED)
        )
        ids = set(failures.order_by("-id").values_list("job", flat=True)[:MAX_EVENTS])
        buried = listing.jobs().filter(pk__in=ids, status=JobStatus.BURIED).order_by("pk")
        return [FailedJob(job, traceback_of(job), listing.is_dismissed(job)) for job in buried]

    @cached_property
    def compensations(self) -> dict[str, str]:
        """For each step that is to be undone, whether that is pending, done or failed."""
        if not is_being_undone(self._workflow):
            return {}
        jobs = self._last_jobs.filter(role=Role.COMPENSATION).values_list("step_name", "status")
        counts = {(name, status): n for name, status, n in jobs.annotate(n=CountRows("*"))}
        undoable = self._visits.filter(undo_state__isnull=False).values_list("name")
        statuses = {}
        for name, n, _ in undoable.annotate(n=CountRows("*"), last=Max("visit")).order_by("-last"):
            is_busy = (name, JobStatus.PENDING) in counts or (name, JobStatus.PROCESSING) in counts
            is_done = counts.get((name, JobStatus.COMPLETED), 0) >= n and not is_busy
            is_failed = (name, JobStatus.BURIED) in counts
            statuses[name] = FAILED if is_failed else DONE if is_done else PENDING
        return statuses

    @property
    def compensation_summary(self) -> str | None:
        if not (counts := Counter(self.compensations.values())):
            return None
        if counts.keys() == {DONE}:
            return "Its steps have been compensated."
        parts = [f"{counts[each]:,} {each}" for each in (DONE, FAILED, PENDING) if counts[each]]
        return f"Its compensations are not finished: {', '.join(parts)}."

    @cached_property
    def log(self) -> list[LogLine]:
        """Lines for the compensations that have not failed, which the engine does not log."""
        if not self.compensations:
            return []
        jobs = list(self._last_jobs.filter(role=Role.COMPENSATION).order_by("-pk")[:MAX_EVENTS])
        lines = [_line_of(job) for job in reversed(jobs) if job.status != JobStatus.BURIED]
        if jobs:
            last_at, queued = jobs[0].finished_at or jobs[0].run_at, {job.step_name for job in jobs}
        else:
            last_at, queued = self._workflow.finished_at, set()
        return lines + [
            LogLine(last_at, f"compensation {PENDING}", name, "It has not been queued yet.")
            for name, status in self.compensations.items()
            if status == PENDING and name not in queued
        ]

    @cached_property
    def lateness(self) -> str | None:
        """Sentences on how late the workflow was, if it has missed its deadline."""
        workflow = self._workflow
        if not (workflow.deadline_exceeded and workflow.deadline_at):
            return None
        events = rows(LogEvent).filter(workflow=workflow, event=Event.WORKFLOW_DEADLINE_EXCEEDED)
        times, due, since = events.values_list("created_at", flat=True), workflow.deadline_at, ""
        if (expired_at := times.last()) and expired_at < due:
            since = f" It has been given more time since, until {moments.local(due)}."
            if not ((memo := memo_of(workflow)) and memo.missed):
                return since.lstrip()
            due = datetime.fromisoformat(memo.missed)
            expired_at = times.filter(created_at__gte=due).first()
        if not expired_at:
            return since.lstrip() or None
        delay = expired_at - due
        when = f"{spell_span(delay)} later" if delay.total_seconds() >= 1 else "within a second"
        text = f"It was due at {moments.local(due)}, and was failed {when}."
        if late := self._visits.filter(visit=workflow.visit, status=StepStatus.LATE).first():
            text += f" Its step finished {spell_span(late.finished_at - due)} after the deadline."
        return text + since

    @cached_property
    def deadline_handler(self) -> str | None:
        """A sentence on whether the deadline handler has been told of a missed deadline."""
        if not self._workflow.deadline_exceeded:
            return None
        if not (job := self._last_jobs.filter(role=Role.ON_DEADLINE).order_by("-pk").first()):
            is_declared = not self._definition or self._definition.hook(Role.ON_DEADLINE)
            if not is_declared:
                return "It has no deadline handler."
            return "No run of its deadline handler is on record."
        handler = f"Its deadline handler, {job.handler.rpartition('.')[2]},"
        if not job.finished_at:
            return f"{handler} has not finished. {why_it_waits(database(), JOBS.record_of(job))}"
        verb = "ran" if job.status == JobStatus.COMPLETED else "failed"
        return f"{handler} {verb} at {moments.local(job.finished_at)}."

    @property
    def is_final(self) -> bool:
        """Whether the workflow has failed, and compensation keeps it from being retried."""
        return self._workflow.status == WorkflowStatus.FAILED and was_compensated(self._workflow)


def _line_of(job: Job) -> LogLine:
    event = f"compensation {DONE if job.finished_at else PENDING}"
    why = why_it_waits(database(), JOBS.record_of(job)) or ""
    return LogLine(job.finished_at or job.run_at, event, job.step_name, why)
