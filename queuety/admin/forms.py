"""What an operator is told, and asked, before an operation."""

from collections.abc import Callable, Sequence
from typing import Any

from django import forms
from django.template.defaultfilters import pluralize

from queuety import codec, durations
from queuety.control.edits import Change
from queuety.exceptions import QueuetyError
from queuety.models import Workflow
from queuety.reports import listing, moments
from queuety.reports.workflow import WorkflowReport, is_past_deadline
from queuety.statuses import WAITING
from queuety.workflows.steps.waits import APPROVAL, QUESTIONS, REJECTION, WaitForApproval, waits_for

MAX_REASON = 1000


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


def _more_time(*, required: bool) -> Parsed:
    return Parsed(durations.parse, "30m, 2h or 1d", label="More time", required=required)


def _data() -> Parsed:
    def parse(text: str) -> object:
        return codec.parse(text, "It")

    return Parsed(parse, '{"note": "ok"}', label="Data, as JSON", required=False)


class OperationForm(forms.Form):
    #: Shown before an operation that cannot be undone.
    cautions: Sequence[str] = ()
    #: False if there is nothing to choose from, so that the operation is not offered.
    is_possible = True

    def adapt(self, rows: Sequence[Any], report: Any) -> None:
        """Fit the form to the chosen rows. There is a report only if there is one row."""

    def keep_permitted(self, may: Callable[[str], bool]) -> None:
        """Remove the fields that need a permission which the operator lacks."""

    @property
    def asks_first(self) -> bool:
        return bool(self.cautions or self.fields)

    def permissions(self) -> list[str]:
        """Return the verbs of the permissions that the submitted values need."""
        return []

    def arguments(self, row: Any) -> dict[str, Any]:
        """Return what to give the operation for one of the chosen rows."""
        return dict(self.cleaned_data)

    def _choose(self, name: str, values: Sequence[str]) -> None:
        self.fields[name].widget = forms.Select(choices=[(v, v or "Where it is") for v in values])
        self.is_possible = bool(values)


class ResumingForm(OperationForm):
    """For an operation that lets a workflow run on. Past the deadline, it offers more time."""

    more = _more_time(required=False)

    def adapt(self, rows: Sequence[Workflow], report: WorkflowReport | None) -> None:
        more = self.fields.pop("more")
        if late := list(filter(is_past_deadline, rows)):
            passed = f"Its deadline passed {moments.relative(late[0].deadline_at)}"
            if len(rows) > 1:
                passed = f"{len(late):,} of them {pluralize(len(late), 'is,are')} past the deadline"
            outcome = "Without more time, a workflow fails as soon as it runs on."
            self.cautions = [*self.cautions, f"{passed}. {outcome}"]
        if late or self.data.get("more"):
            self.fields["more"] = more

    def keep_permitted(self, may: Callable[[str], bool]) -> None:
        if not may("extend"):
            self.fields.pop("more", None)

    def permissions(self) -> list[str]:
        return ["extend"] if self.cleaned_data.get("more") else []

    def arguments(self, row: Workflow) -> dict[str, Any]:
        """Of several workflows that were chosen, only the late ones get more time."""
        return super().arguments(row) | ({} if is_past_deadline(row) else {"more": None})


class ExtendForm(OperationForm):
    more = _more_time(required=True)


class GoalForm(OperationForm):
    sla = forms.CharField(label="SLA", strip=False)
    # The text is only checked here, since the length of a day depends on each clock's calendar.
    goal = Parsed(lambda text: durations.parse(text) and text, "30m, 2h or 1d", label="New goal")
    reason = forms.CharField(max_length=MAX_REASON)
    cautions = ("The time used so far counts. With a calendar, 1d is one working day.",)

    def adapt(self, rows: Sequence[Workflow], report: WorkflowReport | None) -> None:
        if report:
            found = report.workflow.clocks.filter(is_latest=True, ended_at=None).order_by("name")
            self._choose("sla", list(found.values_list("name", flat=True)))


class SendingForm(ResumingForm):
    """For an operation that sends a signal. An answer is for the question that the page showed."""

    def signal_name(self) -> str:
        return str(self.cleaned_data.get("name") or self.cleaned_data.get("event") or APPROVAL)

    def arguments(self, row: Workflow) -> dict[str, Any]:
        names = QUESTIONS.get(self.signal_name(), ())
        is_answer = row.step_started_at and waits_for(listing.current_step(row), names)
        arguments = super().arguments(row)
        data = arguments.pop("given", None)
        return arguments | {"data": data, "visit": row.visit if is_answer else None}


class ApproveForm(SendingForm):
    reason = forms.CharField(required=False, max_length=MAX_REASON)
    given = _data()


class RejectForm(SendingForm):
    reason = forms.CharField(required=False, max_length=MAX_REASON)

    def adapt(self, rows: Sequence[Workflow], report: WorkflowReport | None) -> None:
        # Only a workflow that goes on after a rejection can need more time.
        steps = ((row, listing.current_step(row)) for row in rows)
        super().adapt([row for row, step in steps if not isinstance(step, WaitForApproval)], report)


class SignalForm(SendingForm):
    name = forms.CharField(label="Signal")
    given = _data()

    def permissions(self) -> list[str]:
        answers = {APPROVAL: ["approve"], REJECTION: ["reject"]}
        return super().permissions() + answers.get(self.cleaned_data.get("name", ""), [])


class EventForm(SendingForm):
    event = forms.CharField()
    given = _data()

    def adapt(self, rows: Sequence[Workflow], report: WorkflowReport | None) -> None:
        super().adapt(rows, report)
        if report:
            is_waiting = report.workflow.status in WAITING
            self._choose("event", report.step.events if report.step and is_waiting else [])


class PublishForm(ResumingForm):
    cautions = ("Every run that waits for this key gets the data, and it cannot be changed later.",)
    key = forms.CharField(strip=False)
    given = _data()

    def adapt(self, rows: Sequence[Workflow], report: WorkflowReport | None) -> None:
        super().adapt(rows, report)
        if report:
            self._choose("key", report.awaited_events)


class RewindForm(ResumingForm):
    cautions = ("The steps after this one run again, and nothing that they did is undone.",)
    step = forms.CharField(label="To just after")

    def adapt(self, rows: Sequence[Workflow], report: WorkflowReport | None) -> None:
        super().adapt(rows, report)
        if report:
            self._choose("step", report.rewind_points)


class ForkForm(OperationForm):
    step = forms.CharField(label="From just after", required=False, empty_value=None)
    place = Parsed(str, "payees[0].name", label="A value to change", required=False)
    value = forms.CharField(label="Its new value", required=False)
    remove = forms.BooleanField(label="Remove it instead", required=False)

    def adapt(self, rows: Sequence[Workflow], report: WorkflowReport | None) -> None:
        definitions = list(filter(None, map(listing.definition, rows)))
        cautions = []
        if any(each.function for each in definitions):
            cautions.append(
                "A durable function keeps the results of the steps before that point. A change has "
                "no effect on those steps, since they do not run again."
            )
        if any(each.has_compensations for each in definitions):
            cautions.append(
                "A fork keeps no compensations. If it fails or is cancelled, the steps before that "
                "point are not undone."
            )
        self.cautions = cautions
        if report:
            self._choose("step", report.fork_points)

    def clean(self) -> None:
        place, value, remove = map(self.cleaned_data.get, ("place", "value", "remove"))
        if (value or remove) and not place:
            self.add_error("place", "Say which value to change.")
        elif place and bool(value) == remove:
            self.add_error("value", "Either give its new value, or choose to remove it.")

    def arguments(self, row: Workflow) -> dict[str, Any]:
        step, place, value = map(self.cleaned_data.get, ("step", "place", "value"))
        return {"step": step, "changes": [Change(place, value or None)] if place else []}


class UpgradeForm(OperationForm):
    cautions = (
        "It goes on with the deployed version, from the step that has the same name.",
        "A durable function keeps its recorded results, even if it now gives those steps other "
        "arguments. No step runs again.",
    )


class CancelForm(OperationForm):
    cautions = ("A cancelled workflow cannot be retried, and its compensations run.",)


class DeleteForm(OperationForm):
    cautions = ("The schedule is gone for good, unless your code sets it again.",)


class RestartForm(OperationForm):
    cautions = (
        "The new process has the same code as this one. To load deployed code, restart "
        "manage.py queuety_work itself. This process exits once its running jobs have finished.",
    )
