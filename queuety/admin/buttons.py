"""The operations that each page offers, and what must not have changed since it was loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from queuety.admin import forms
from queuety.admin.selection import Fact
from queuety.models import Job, Workflow
from queuety.operations import installation, jobs, workflows
from queuety.operations.base import Operation
from queuety.reports import listing, moments
from queuety.reports.workflow import is_past_deadline
from queuety.statuses import WorkflowStatus
from queuety.templatetags.queuety_admin import words


@dataclass(frozen=True)
class Button:
    operation: Operation
    label: str
    form: type[forms.OperationForm] = forms.OperationForm
    #: The facts that may have changed since the operator saw them.
    ignores: Sequence[Fact] = ()
    #: The verb of the permission that it needs, if that is not the operation's name.
    needs: str = ""

    @property
    def name(self) -> str:
        return self.operation.name

    @property
    def permission(self) -> str:
        return self.needs or self.name


def _seconds(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None


def _has_moved(workflow: Workflow, old: object) -> str:
    return f"it has moved on, and is now at {listing.step_name(workflow) or 'its end'}"


STATUS = Fact(
    lambda workflow: workflow.status,
    lambda workflow, old: f"its status was {words(old)}, and is now {words(workflow.status)}",
)
VISIT = Fact(lambda workflow: workflow.visit, _has_moved)
#: A running workflow can move faster than an operator, so most operations ignore `VISIT`.
STOPPED_AT = Fact(
    lambda workflow: None if workflow.status == WorkflowStatus.RUNNING else workflow.visit,
    _has_moved,
)
ENDING = Fact(lambda workflow: _seconds(workflow.finished_at), lambda *_: "it has been run again")
SIGNALS = Fact(lambda workflow: workflow.unread_signals, lambda *_: "it has had another signal")
VERSION = Fact(lambda workflow: workflow.definition_digest[:8], lambda *_: "it has been upgraded")
DEADLINE = Fact(
    lambda workflow: _seconds(workflow.deadline_at),
    lambda workflow, old: f"its deadline is now {moments.local(workflow.deadline_at)}",
)
LATENESS = Fact(is_past_deadline, lambda *_: "its deadline has passed")
#: A refusal names the first of these that has changed.
WORKFLOW_FACTS = (STATUS, VISIT, STOPPED_AT, ENDING, SIGNALS, VERSION, DEADLINE, LATENESS)
_PROGRESS = [fact for fact in WORKFLOW_FACTS if fact is not DEADLINE]

FOR_WORKFLOWS = (
    Button(workflows.retry, "Retry", forms.ResumingForm),
    Button(workflows.approve, "Approve", forms.ApproveForm),
    Button(workflows.reject, "Reject", forms.RejectForm),
    Button(workflows.event, "Send an event", forms.EventForm, needs="signal"),
    Button(workflows.publish, "Publish its event", forms.PublishForm, needs="signal"),
    Button(workflows.pause, "Pause", ignores=WORKFLOW_FACTS),
    Button(workflows.resume, "Resume", forms.ResumingForm),
    Button(workflows.extend, "Extend the deadline", forms.ExtendForm, _PROGRESS),
    Button(workflows.goal, "Change a goal", forms.GoalForm, [VISIT, LATENESS], needs="extend"),
    Button(workflows.signal, "Send a signal", forms.SignalForm, [VISIT]),
    Button(workflows.rewind, "Rewind", forms.RewindForm),
    Button(workflows.upgrade, "Upgrade", forms.UpgradeForm, [VISIT, LATENESS]),
    Button(workflows.fork, "Fork", forms.ForkForm, [LATENESS]),
    Button(workflows.cancel, "Cancel", forms.CancelForm, [VISIT, LATENESS]),
)


def _has_ended(job: Job, old: object) -> str:
    again = "it has run again, and " if old and job.finished_at else ""
    return f"{again}its status is {listing.place_of(job)} now"


JOB_FACTS = (Fact(lambda job: _seconds(job.finished_at), _has_ended),)
FOR_JOBS = (
    Button(jobs.retry, "Retry"),
    Button(jobs.dismiss, "Dismiss"),
    Button(jobs.cancel, "Cancel"),
)
FOR_QUEUES = (
    Button(installation.pause_queue, "Pause"),
    Button(installation.resume_queue, "Resume"),
)
FOR_SCHEDULES = (
    Button(installation.run_schedule, "Run now"),
    Button(installation.pause_schedule, "Pause"),
    Button(installation.resume_schedule, "Resume"),
    Button(installation.delete_schedule, "Delete", forms.DeleteForm),
)
FOR_WORKERS = (Button(installation.restart_worker, "Restart", forms.RestartForm),)
