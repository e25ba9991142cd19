from datetime import timedelta
from typing import TYPE_CHECKING, Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.defaultfilters import pluralize, truncatechars
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.html import format_html
from django.views.decorators.http import require_POST

from queuety.control.workflows import retry_compensation, retry_workflow
from queuety.db import database
from queuety.exceptions import QueuetyError
from queuety.ids import as_id
from queuety.models import Workflow
from queuety.reports.health import health_warnings
from queuety.reports.workflow import WorkflowReport, readable_definition
from queuety.statuses import WorkflowStatus

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Workflow]
else:
    ModelAdmin = admin.ModelAdmin


class RetryForm(forms.Form):
    minutes = forms.IntegerField(
        label="More time, in minutes", required=False, min_value=1, max_value=10_000_000
    )


class WorkflowAdmin(ModelAdmin):
    list_display = ("workflow", "state", "step", "error", "created_at", "deadline_at")
    list_filter = ("status", "deadline_exceeded")
    ordering = ("-id",)
    sortable_by = ()
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER
    actions = ("retry",)

    class Media:
        css = {"all": ["queuety/admin.css"]}  # noqa: RUF012

    def get_queryset(self, request: HttpRequest) -> QuerySet[Workflow]:
        return super().get_queryset(request).using(database().alias).defer("encoded_state")

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        # Any other filter in a URL could be used to guess at private state.
        return lookup in ("status__exact", "deadline_exceeded__exact")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Workflow | None = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Workflow | None = None) -> bool:
        return False

    def has_retry_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request) and request.user.has_perm("queuety.retry_workflow")

    @admin.display(description="Workflow")
    def workflow(self, workflow: Workflow) -> str:
        return str(workflow)

    @admin.display(description="Status")
    def state(self, workflow: Workflow) -> str:
        badge = '<span class="queuety-status" data-status="{}">{}</span>'
        return format_html(badge, workflow.status, workflow.status.replace("_", " "))

    @admin.display(description="Step")
    def step(self, workflow: Workflow) -> str | None:
        if not (definition := readable_definition(workflow)):
            return None
        index, total = workflow.step_index, len(definition.steps)
        if index >= total:
            return f"{total} of {total}"
        return f"{index + 1} of {total}: {definition.steps[index].name}"

    @admin.display(description="Error")
    def error(self, workflow: Workflow) -> str | None:
        return workflow.error_message and truncatechars(workflow.error_message, 80)

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(require_POST(self.retry_view))
        return [
            path("<int:object_id>/retry/", view, name="queuety_workflow_retry"),
            *super().get_urls(),
        ]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if request.method == "GET" and self.has_view_permission(request):
            for warning in health_warnings():
                self.message_user(request, warning, messages.WARNING)
        return super().changelist_view(request, extra_context)

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        if not self.has_view_permission(request) or request.method == "POST":
            raise PermissionDenied
        workflow = self._get(request, object_id)
        context = {
            **self.admin_site.each_context(request),
            "title": str(workflow),
            "opts": self.opts,
            "media": self.media,
            "workflow": workflow,
            "badge": self.state(workflow),
            "report": WorkflowReport(workflow),
            "retry_form": RetryForm() if self.has_retry_permission(request) else None,
        }
        request.current_app = self.admin_site.name
        return TemplateResponse(request, "admin/queuety/workflow/detail.html", context)

    def retry_view(self, request: HttpRequest, object_id: int) -> HttpResponse:
        if not self.has_retry_permission(request):
            raise PermissionDenied
        workflow, form = self._get(request, object_id), RetryForm(request.POST)
        if "compensation" in request.POST:
            self._retry_compensation(request, workflow)
        elif form.is_valid():
            minutes = form.cleaned_data["minutes"]
            self._retry(request, [workflow], minutes and timedelta(minutes=minutes))
        else:
            self.message_user(request, f"More time: {form.errors['minutes'][0]}", messages.ERROR)
        return redirect(f"{self.admin_site.name}:queuety_workflow_change", workflow.pk)

    @admin.action(description="Retry selected workflows", permissions=["retry"])
    def retry(self, request: HttpRequest, queryset: QuerySet[Workflow]) -> None:
        failed = list(queryset.filter(status=WorkflowStatus.FAILED))
        if others := queryset.count() - len(failed):
            text = f"Skipped {others} that had not failed."
            self.message_user(request, text, messages.WARNING)
        self._retry(request, failed, None)

    def _retry_compensation(self, request: HttpRequest, workflow: Workflow) -> None:
        try:
            retry_compensation(workflow.pk)
        except QueuetyError as refusal:
            self.message_user(request, str(refusal), messages.ERROR)
        else:
            self.log_change(request, workflow, "Retried its compensation.")
            self.message_user(request, "The compensation will run again.")

    def _retry(self, request: HttpRequest, chosen: list[Workflow], more: timedelta | None) -> None:
        retried = doomed = 0
        for workflow in chosen:
            try:
                retry_workflow(workflow.pk, more)
            except QueuetyError as refusal:
                self.message_user(request, str(refusal), messages.ERROR)
            else:
                self.log_change(request, workflow, "Retried.")
                retried += 1
                doomed += not more and WorkflowReport(workflow).is_past_deadline
        if retried:
            self.message_user(request, f"Retried {retried} workflow{pluralize(retried)}.")
        if doomed:
            text = (
                f"{doomed} {pluralize(doomed, 'is,are')} past the deadline, and will fail again "
                "at the next check unless finished by then."
            )
            self.message_user(request, text, messages.WARNING)

    def _get(self, request: HttpRequest, object_id: object) -> Workflow:
        found = self.get_queryset(request).defer(None).filter(pk=as_id(object_id) or 0)
        if workflow := found.first():
            return workflow
        raise Http404("There is no such workflow.")
