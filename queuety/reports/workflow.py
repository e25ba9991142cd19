"""All that there is to say about one workflow. No handler is imported for it."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from queuety import clock
from queuety.db import database
from queuety.models import Job, Join, LogEvent, Step, Workflow
from queuety.reports.values import show_state
from queuety.statuses import ENDED, Event, Role, StepStatus, WorkflowStatus
from queuety.workflows.definition import Definition
from queuety.workflows.memo import Memo
from queuety.workflows.store import definition_of

MOST_EVENTS = 200
MOST_VISITS = 200


@dataclass(frozen=True, slots=True)
class StepLine:
    name: str
    status: str
    started_at: datetime | None = None
    seconds: float | None = None
    attempts: int | None = None
    output: str = ""


def readable_definition(workflow: Workflow) -> Definition | None:
    try:
        return definition_of(database(), workflow.definition_digest)
    except Exception:
        return None


class WorkflowReport:
    def __init__(self, workflow: Workflow) -> None:
        self.workflow = workflow
        self._alias = database().alias
        self._events = LogEvent.objects.using(self._alias).filter(workflow_id=workflow.pk)

    @cached_property
    def state(self) -> str:
        return show_state(self.workflow.encoded_state)

    @cached_property
    def events(self) -> list[LogEvent]:
        """The latest ones, oldest first."""
        return list(self._events.order_by("-id")[:MOST_EVENTS])[::-1]

    @cached_property
    def earlier_events(self) -> int:
        return self._events.count() - MOST_EVENTS if len(self.events) == MOST_EVENTS else 0

    @cached_property
    def traceback(self) -> str:
        """That of the attempt which failed the workflow, if an exception did."""
        error = self.workflow.error_message or ""
        causes = (e for e in reversed(self.events) if e.message and error.startswith(e.message))
        return next((e.traceback for e in causes if e.event == Event.ATTEMPT_FAILED), "")

    @cached_property
    def failed_hooks(self) -> list[LogEvent]:
        return [event for event in self.events if event.event == Event.HOOK_FAILED]

    @cached_property
    def buried_compensation(self) -> LogEvent | None:
        job_id = self._memo.undo_is_stuck_at_job
        failures = self._events.filter(event=Event.COMPENSATION_FAILED, job_id=job_id or 0)
        return failures.last() if job_id else None

    @property
    def is_retryable(self) -> bool:
        failed = self.workflow.status == WorkflowStatus.FAILED
        return failed and self._memo.undone_from_visit is None

    @cached_property
    def _memo(self) -> Memo:
        try:
            return Memo.read(self.workflow.memo)
        except (TypeError, ValueError):
            return Memo()

    @cached_property
    def version(self) -> str | None:
        definition = readable_definition(self.workflow)
        return definition.version if definition else None

    @cached_property
    def join(self) -> Join | None:
        joins = Join.objects.using(self._alias).filter(workflow_id=self.workflow.pk)
        return joins.defer("encoded_state").first()

    @cached_property
    def current_step(self) -> str | None:
        definition, index = readable_definition(self.workflow), self.workflow.step_index
        return definition.steps[index].name if definition and definition.steps[index:] else None

    @property
    def is_past_deadline(self) -> bool:
        return self.workflow.deadline_at is not None and self.workflow.deadline_at <= clock.now()

    @cached_property
    def steps(self) -> list[StepLine]:
        """The latest visits that have ended, the one under way, and the steps still ahead."""
        workflow = self.workflow
        latest = {"workflow_id": workflow.pk, "visit__gte": workflow.visit - MOST_VISITS}
        jobs = Job.objects.using(self._alias).filter(role=Role.STEP, item=None, **latest)
        attempts = dict(jobs.values_list("visit", "attempts"))
        visits = Step.objects.using(self._alias).filter(**latest).defer("undo_state")
        lines = [
            StepLine(
                visit.name,
                "finished late" if visit.status == StepStatus.LATE else visit.status,
                visit.started_at,
                (visit.finished_at - visit.started_at).total_seconds(),
                attempts.get(visit.visit),
                show_state(visit.encoded_output),
            )
            for visit in visits
        ]
        definition = readable_definition(workflow)
        ahead = (
            [step.name for step in definition.steps[workflow.step_index :]] if definition else []
        )
        if ahead and (started_at := workflow.step_started_at):
            name = ahead.pop(0)
            if workflow.status not in ENDED:
                seconds = (clock.now() - started_at).total_seconds()
                status = WorkflowStatus(workflow.status).replace("_", " ")
                lines.append(
                    StepLine(name, status, started_at, seconds, attempts.get(workflow.visit))
                )
        return lines + [StepLine(name, "not started") for name in ahead]
