"""The list of jobs, and the page of one."""

from typing import Any

from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest
from django.utils.html import format_html

from queuety.admin import buttons
from queuety.admin.lists import CauseFilter, Filter, IdFilter, ListAdmin, error_line, notes_for
from queuety.admin.tenants import TenantFilter, with_tenant
from queuety.db import database
from queuety.db.tables import JOBS
from queuety.models import Job
from queuety.reports import listing, queues, search
from queuety.reports.job import JobReport
from queuety.reports.listing import Jobs
from queuety.reports.reasons import limit_holding
from queuety.statuses import Role
from queuety.templatetags.queuety_admin import ago, badge, link_html
from queuety.workflows.steps.gather import CHILD_HANDLER

_INDEXED_PLACES = listing.JOB_PLACES.keys() - {"ready", "scheduled", "limited", "completed"}
_KINDS = {
    "job": ("Not part of a workflow", Q(role=Role.JOB)),
    "item": ("Items and branches", Q(role=Role.STEP, item__gte=0) & ~Q(handler=CHILD_HANDLER)),
}


class PlaceFilter(Filter):
    title = parameter_name = "status"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(place, place.replace("_", " ").capitalize()) for place in listing.JOB_PLACES]

    def queryset(self, request: HttpRequest, queryset: Jobs) -> Jobs:
        place = listing.JOB_PLACES.get(self.value() or "")
        return place(queryset) if place else queryset


class QueueFilter(Filter):
    title = parameter_name = "queue"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(name, name) for name in sorted({*queues.names(), self.value() or ""} - {""})]

    def queryset(self, request: HttpRequest, queryset: Jobs) -> Jobs:
        if not self.value():
            return queryset
        if request.GET.get("status") == "ready":
            return listing.ready_on(queryset, self.value() or "")
        return queryset.filter(queue=self.value())


class WorkflowFilter(IdFilter):
    title = parameter_name = "workflow"

    def queryset(self, request: HttpRequest, queryset: Jobs) -> Jobs:
        return super().queryset(request, queryset).order_by("-visit", "-item")


class WorkerFilter(IdFilter):
    title = parameter_name = "worker"


class KindFilter(Filter):
    """A filter that other pages link to, so that a count opens exactly its rows."""

    title = parameter_name = "kind"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(kind, _KINDS[kind][0]) for kind in [self.value()] if kind in _KINDS]

    def queryset(self, request: HttpRequest, queryset: Jobs) -> Jobs:
        return queryset.filter(_KINDS[kind][1]) if (kind := self.value()) in _KINDS else queryset


class JobAdmin(ListAdmin):
    facts = buttons.JOB_FACTS
    buttons = buttons.FOR_JOBS
    report_on = JobReport
    offers_more_alone = True
    columns = ("job", "state", "queue", "attempts", "part_of", "due")
    list_filter = (
        CauseFilter,
        WorkflowFilter,
        WorkerFilter,
        KindFilter,
        TenantFilter,
        PlaceFilter,
        QueueFilter,
    )
    search_help_text = "A handler, an id, a queue, an error, or workflow 7."

    def get_queryset(self, request: HttpRequest) -> Jobs:
        return listing.jobs()

    def summary(self, row: Job) -> str:
        return self.state(row)

    def get_search_results(
        self, request: HttpRequest, queryset: Jobs, search_term: str
    ) -> tuple[Jobs, bool]:
        matches = search.jobs(queryset, search_term)
        if not search_term.strip() and _needs_a_scan(request):
            matches = search.Matches(listing.among_the_newest(queryset), search.newest_jobs_note())
        notes_for(request).extend(matches.notes)
        return matches.rows, False

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        @admin.display(description="Workflow")
        def part_of(job: Job) -> str | None:
            site, pk = self.admin_site.name, job.workflow_id
            return link_html(request, site, f"#{pk}", "workflow", id=pk) if pk else None

        columns = (part_of if name == "part_of" else name for name in self.columns)
        return with_tenant(request, Job, columns)

    @admin.display(description="Job")
    def job(self, job: Job) -> str:
        return str(job)

    @admin.display(description="Status")
    def state(self, job: Job) -> str:
        limit = limit_holding(database(), JOBS.record_of(job)) if job.gate else None
        detail = f"By {limit}" if limit else job.error_message
        return format_html("{}{}", badge(listing.place_of(job)), error_line(detail))

    @admin.display(description="Due")
    def due(self, job: Job) -> str:
        return ago(job.run_at)

    def details(self, request: HttpRequest, row: Job, report: JobReport) -> dict[str, Any]:
        return {"job": row, "place": listing.place_of(row)}


def _needs_a_scan(request: HttpRequest) -> bool:
    """Return whether no index or range bounds these filters. Finished jobs have few indexes."""
    given, status = request.GET, request.GET.get("status")
    if any(map(given.get, ("workflow", "worker", "cause", "tenant"))) or status in _INDEXED_PLACES:
        return False
    return bool(status == "completed" or (given.get("queue") and status != "ready"))
