"""The list of workflows, and the page of one."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.apps import apps
from django.contrib import admin
from django.contrib.admin.exceptions import NotRegistered
from django.contrib.admin.utils import quote
from django.core.exceptions import PermissionDenied
from django.http import FileResponse, Http404, HttpRequest, HttpResponse
from django.urls import NoReverseMatch, URLPattern, path, reverse
from django.utils.html import format_html

from queuety import clock
from queuety.admin import buttons, charts
from queuety.admin.lists import CauseFilter, Filter, IdFilter, ListAdmin, error_line, notes_for
from queuety.admin.tenants import TenantFilter, with_tenant
from queuety.exceptions import QueuetyError
from queuety.jobs import artifacts
from queuety.models import Job, Workflow
from queuety.reports import deadlines, health, listing, search
from queuety.reports.clocks import clocks_of
from queuety.reports.listing import Workflows
from queuety.reports.workflow import WorkflowReport
from queuety.statuses import ENDED, WorkflowStatus
from queuety.templatetags.queuety_admin import ago, badge, whole_words
from queuety.text import spell_span


class StatusFilter(Filter):
    title = parameter_name = "status"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(status, status.replace("_", " ").capitalize()) for status in WorkflowStatus]

    def queryset(self, request: HttpRequest, queryset: Workflows) -> Workflows:
        return queryset.filter(status=self.value()) if self.value() else queryset


class NameFilter(Filter):
    title = parameter_name = "name"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(name, name) for name in listing.workflow_names()]

    def queryset(self, request: HttpRequest, queryset: Workflows) -> Workflows:
        return listing.named(queryset, name) if (name := self.value()) else queryset


class DeadlineFilter(Filter):
    title = parameter_name = "deadline"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [
            ("missed", "Failed at its deadline"),
            ("past", "Unfinished and late"),
            ("hour", "Due within the hour"),
            ("risk", "At risk"),
        ]

    def queryset(self, request: HttpRequest, queryset: Workflows) -> Workflows:
        if self.value() == "risk":
            return deadlines.at_risk(queryset).order_by("name", "deadline_at", "id")
        if self.value() == "hour":
            return listing.due_between(queryset, now := clock.now(), now + timedelta(hours=1))
        if self.value() == "past":
            return listing.past_deadline(queryset)
        return listing.missed_deadline(queryset) if self.value() == "missed" else queryset


class ParentFilter(IdFilter):
    title = parameter_name = "parent"


class WorkflowAdmin(ListAdmin):
    facts = buttons.WORKFLOW_FACTS
    buttons = buttons.FOR_WORKFLOWS
    report_on = WorkflowReport
    list_display = ("workflow", "state", "subject", "step", "time_left", "dispatched")
    list_filter = (
        CauseFilter,
        ParentFilter,
        TenantFilter,
        StatusFilter,
        DeadlineFilter,
        NameFilter,
    )
    search_help_text = (
        "A name, an id, a subject such as order 7, an idempotency key, a step or an error."
    )

    def get_queryset(self, request: HttpRequest) -> Workflows:
        return listing.workflows()

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        return with_tenant(request, Workflow, self.list_display)

    def summary(self, row: Workflow) -> str:
        step = listing.step_name(row)
        return format_html("{}{}", badge(row.status), f" at {step}" if step else "")

    def latest_action(self, row: Workflow) -> str | None:
        return WorkflowReport(row).latest_action

    def get_search_results(
        self, request: HttpRequest, queryset: Workflows, search_term: str
    ) -> tuple[Workflows, bool]:
        matches = search.workflows(queryset, search_term, request.GET.get("tenant", ""))
        notes_for(request).extend(matches.notes)
        return matches.rows, False

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        may_see = request.method == "GET" and self.has_view_permission(request)
        warnings = [health.UNCHECKED] if may_see and health.deadlines_go_unchecked() else []
        return super().changelist_view(request, {"warnings": warnings, **(extra_context or {})})

    @admin.display(description="Workflow")
    def workflow(self, workflow: Workflow) -> str:
        return str(workflow)

    @admin.display(description="Status")
    def state(self, workflow: Workflow) -> str:
        late = badge("past its deadline") if listing.is_late(workflow) else ""
        return format_html("{} {}", badge(workflow.status), late)

    @admin.display(description="Subject")
    def subject(self, workflow: Workflow) -> str | None:
        model = (workflow.subject_type or "").rpartition(".")[2]
        return whole_words(f"{model} {workflow.subject_id}") if model else None

    @admin.display(description="Step")
    def step(self, workflow: Workflow) -> str | None:
        if not (definition := listing.definition(workflow)):
            return error_line(workflow.error_message) or None
        index, total = workflow.step_index, definition.total_steps
        name = listing.step_name(workflow)
        if total is None:
            text = f"{workflow.visit + 1}: {name}" if name else f"{workflow.visit} taken"
            return format_html("{}{}", text, error_line(workflow.error_message))
        text = f"{index + 1} of {total}: {name}" if name else f"{total} of {total}"
        bar = '<progress value="{}" max="{}" aria-hidden="true"></progress> {}{}'
        return format_html(bar, index, total, text, error_line(workflow.error_message))

    @admin.display(description="Time left")
    def time_left(self, workflow: Workflow) -> str | None:
        if workflow.deadline_exceeded:
            return "missed"
        if not workflow.deadline_at or workflow.status in ENDED:
            return None
        left = workflow.deadline_at - clock.now()
        return spell_span(left) + (" late" if left < timedelta(0) else "")

    @admin.display(description="Dispatched")
    def dispatched(self, workflow: Workflow) -> str:
        return ago(workflow.created_at)

    def details(
        self, request: HttpRequest, row: Workflow, report: WorkflowReport
    ) -> dict[str, Any]:
        jobs = self.admin_site.get_model_admin(Job)
        assert isinstance(jobs, ListAdmin)
        return {
            "workflow": row,
            "is_late": listing.is_late(row),
            "chart": charts.TimeChart(report),
            "clocks": clocks_of(row).map(charts.ClockChart),
            "clock_legend": charts.CLOCK_LEGEND,
            "subject_url": self._subject_url(request, row),
            "failed_jobs": [
                (failed, jobs.offers(request, failed.job)) for failed in report.ending.failed_jobs
            ],
        }

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.artifact_view)
        return [*super().get_urls(), path("<id>/artifact/", view, name="queuety_workflow_artifact")]

    def artifact_view(self, request: HttpRequest, id: str) -> FileResponse:
        """Serve an artifact as a download, so that the browser runs nothing that is in it."""
        self.require_view(request)
        key = request.GET.get("key", "")
        if key.startswith("_") or not request.user.has_perm("queuety.view_artifact"):
            raise PermissionDenied
        try:
            file = artifacts.open_file(artifacts.find(id, key))
        except QueuetyError as error:
            raise Http404(str(error)) from None
        return FileResponse(
            file, as_attachment=True, filename=key, content_type="application/octet-stream"
        )

    def _subject_url(self, request: HttpRequest, workflow: Workflow) -> str | None:
        with suppress(LookupError, ValueError, NotRegistered, NoReverseMatch):
            model = apps.get_model(workflow.subject_type or "")
            if self.admin_site.get_model_admin(model).has_view_or_change_permission(request):
                name = f"admin:{model._meta.app_label}_{model._meta.model_name}_change"
                key = quote(workflow.subject_id)
                return reverse(name, args=[key], current_app=self.admin_site.name)
        return None
