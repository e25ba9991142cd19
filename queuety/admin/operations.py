"""What an operator can do. Each goes through a public function, and has its own permission."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from django import forms

import queuety
from queuety import codec, durations
from queuety.db import database, workers
from queuety.exceptions import QueuetyError
from queuety.models import Job, Workflow
from queuety.reports.workflow import current_step, is_retryable
from queuety.statuses import ACTIVE, FINAL, WAITING, JobStatus, Role, WorkflowStatus
from queuety.workflows.steps.waits import ANSWERS, APPROVAL, REJECTION, WaitForSignals


@dataclass(frozen=True)
class Operation:
    name: str
    label: str
    #: Follows the row's name in the message: "order #7 was paused."
    done: str
    #: Is given the row's key, and the fields of the form by name.
    perform: Callable[..., object]
    allows: Callable[[Any], bool] = lambda row: True
    form: type[forms.Form] = forms.Form
    #: The verbs of the permissions that it needs, if they are not just its name.
    needs: tuple[str, ...] = ()
    #: Said before something that cannot be undone.
    caution: str = ""

    @property
    def asks_first(self) -> bool:
        return bool(self.caution or self.form.base_fields)

    def permissions(self, given: Mapping[str, Any]) -> tuple[str, ...]:
        """An approval is a signal, so the right to send signals must not be enough for one."""
        answer = {APPROVAL: ("approve",), REJECTION: ("reject",)}.get(given.get("name", ""), ())
        return (self.needs or (self.name,)) + answer


class Parsed(forms.CharField):
    def __init__(self, parse: Callable[[str], object], example: str, **options: Any) -> None:
        super().__init__(**options)
        self._parse = parse
        self.widget.attrs["placeholder"] = example

    def clean(self, value: Any) -> Any:
        try:
            return self._parse(text) if (text := super().clean(value)) else None
        except QueuetyError as error:
            raise forms.ValidationError(str(error)) from None


class MoreTimeForm(forms.Form):
    more = Parsed(durations.parse, "30m, 2h or 1d", label="More time")


class AnswerForm(forms.Form):
    given = Parsed(
        lambda text: codec.parse(text, "It"),
        '{"note": "ok"}',
        label="Data, as JSON",
        required=False,
    )


class SignalForm(AnswerForm):
    name = forms.CharField(label="Signal")
    field_order = ["name"]  # noqa: RUF012


def _awaits_an_answer(workflow: Workflow) -> bool:
    step = current_step(workflow) if workflow.status in WAITING else None
    return isinstance(step, WaitForSignals) and any(name in step.signals for name in ANSWERS)


def _is_open(workflow: Workflow) -> bool:
    return workflow.status not in FINAL


FOR_WORKFLOWS = (
    Operation("retry", "Retry", "retried", queuety.retry_workflow, is_retryable),
    Operation(
        "retry_with_more_time",
        "Retry with more time",
        "retried with more time",
        lambda id, more: queuety.retry_workflow(id, more),
        lambda workflow: is_retryable(workflow) and workflow.deadline_at is not None,
        MoreTimeForm,
        needs=("retry", "extend"),
    ),
    Operation(
        "approve",
        "Approve",
        "approved",
        lambda id, given: queuety.approve(id, given),
        _awaits_an_answer,
        AnswerForm,
    ),
    Operation(
        "reject",
        "Reject",
        "rejected",
        lambda id, given: queuety.reject(id, given),
        _awaits_an_answer,
        AnswerForm,
    ),
    Operation("pause", "Pause", "paused", queuety.pause_workflow, lambda w: w.status in ACTIVE),
    Operation(
        "resume",
        "Resume",
        "resumed",
        queuety.resume_workflow,
        lambda workflow: workflow.status == WorkflowStatus.PAUSED,
    ),
    Operation(
        "extend",
        "Extend the deadline",
        "given more time",
        lambda id, more: queuety.extend_deadline(id, more),
        _is_open,
        MoreTimeForm,
    ),
    Operation(
        "signal",
        "Send a signal",
        "signalled",
        lambda id, name, given: queuety.signal(id, name, given),
        _is_open,
        SignalForm,
    ),
    Operation(
        "cancel",
        "Cancel",
        "cancelled",
        queuety.cancel_workflow,
        _is_open,
        caution="A cancelled workflow cannot be retried, and its compensations run.",
    ),
)


def _is_revivable(job: Job) -> bool:
    return bool(job.status == JobStatus.BURIED and job.role != Role.STEP)


FOR_JOBS = (
    Operation("retry", "Retry", "retried", queuety.retry_job, _is_revivable),
    Operation(
        "cancel",
        "Cancel",
        "cancelled",
        queuety.cancel_job,
        lambda job: job.role == Role.JOB and not job.finished_at,
    ),
)
FOR_QUEUES = (
    Operation("pause", "Pause", "paused", queuety.pause_queue, lambda line: not line.is_paused),
    Operation("resume", "Resume", "resumed", queuety.resume_queue, lambda line: line.is_paused),
)
FOR_SCHEDULES = (
    Operation("run", "Run now", "dispatched", queuety.run_schedule),
    Operation("pause", "Pause", "paused", queuety.pause_schedule, lambda line: not line.is_paused),
    Operation("resume", "Resume", "resumed", queuety.resume_schedule, lambda line: line.is_paused),
)
FOR_WORKERS = (
    Operation(
        "restart",
        "Restart",
        "asked to restart",
        lambda id: workers.ask_to_restart(database(), id),
        lambda line: line.is_alive and line.can_restart,
    ),
)
