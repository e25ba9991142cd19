"""The pages about the whole installation: overview, deadlines, queues and workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from django.db.models import Model
from django.http import HttpRequest, HttpResponse

from queuety.admin import buttons, charts
from queuety.admin.base import ReadOnlyAdmin
from queuety.admin.operating import OperatorAdmin
from queuety.exceptions import InvalidValue
from queuety.models import Queue, Worker, Workflow
from queuety.reports import failures, health, listing, queues
from queuety.reports.counting import Count, Excerpt, rows
from queuety.reports.deadlines import RANGES, DeadlineReport
from queuety.reports.overview import LINES, MAX_WAIT, Overview

WORKERS_SHOWN = 12
QUEUES_SHOWN = 20
RECORDS_SHOWN = 20


@dataclass(frozen=True)
class Section:
    """One of the overview's lists of failures. Its name is a key of `failures.KINDS`."""

    name: str
    causes: Sequence[failures.Cause]
    limit: int | None
    model: str
    #: The filter that lists all such rows.
    status: str
    advice: str = ""
    preposition: str = "at"
    kind: str = ""

    @property
    def first(self) -> Excerpt[failures.Cause]:
        return Excerpt.of(self.causes, self.limit)

    @property
    def total(self) -> Count:
        return failures.total(self.causes)

    @property
    def in_the_rest(self) -> Count:
        return failures.total(self.causes[len(self.first) :])


_UNTIL_DISMISSED = "Each stays here until someone retries or dismisses it."
#: The fields of each section, from its model on.
_SECTIONS = {
    "blocked_jobs": ("job", "blocked", "Each goes on by itself when a worker can run it."),
    "failed_compensations": ("job", "failed_compensation", _UNTIL_DISMISSED, "for"),
    "failed_hooks": ("job", "failed_hook", _UNTIL_DISMISSED, "as"),
    "failed_workflows": ("workflow", "failed"),
    "buried_jobs": ("job", "buried", "", "at", "job"),
}


class ReportAdmin(ReadOnlyAdmin):
    def has_view_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return request.user.has_perm("queuety.view_workflow")


class DeadlinesAdmin(ReportAdmin):
    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        self.require_view(request)
        chosen, warnings = request.GET.get("range", ""), []
        try:
            report = DeadlineReport(chosen, request.GET.get("tenant", "").strip())
        except InvalidValue as error:
            report, warnings = DeadlineReport(chosen), [f"{error} This page is for all tenants."]
        workflows = cast("OperatorAdmin", self.admin_site.get_model_admin(Workflow))
        most = None if "all" in request.GET else RECORDS_SHOWN
        shown = [*report.slas[:most], *report.records[:most]]
        return self.page(
            request,
            "deadlines",
            "Deadlines",
            report=report,
            ranges=list(RANGES),
            warnings=warnings,
            records=list(map(charts.RecordCharts, shown)),
            left_out=len(report.slas) + len(report.records) - len(shown),
            late=[
                (each, listing.step_name(each), workflows.offers(request, each, only="extend"))
                for each in report.past_deadline
            ],
            at_risk=[
                (each, listing.step_name(each), at, workflows.offers(request, each, only="extend"))
                for each, at in report.at_risk
            ],
            checks=health.deadline_checks(),
        )


class OverviewAdmin(ReportAdmin):
    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        self.require_view(request)
        overview, whole = Overview(), request.GET.get("all")
        sections = [
            Section(name, causes, None if whole == name else LINES, *_SECTIONS[name])
            for name, causes in overview.causes.items()
            if request.user.has_perm(f"queuety.view_{_SECTIONS[name][0]}")
        ]
        busiest = sorted(overview.queues, key=lambda line: -line.ready)
        return self.page(
            request,
            "overview",
            "Overview",
            overview=overview,
            warnings=overview.warnings + overview.advice,
            sections=sections,
            latest=failures.LATEST,
            queues=Excerpt.of([(line, ()) for line in busiest], QUEUES_SHOWN),
            workers=Excerpt.of([(line, (), ()) for line in overview.workers], WORKERS_SHOWN),
            late=[(each, listing.step_name(each)) for each in overview.past_deadline],
            near=[(each, listing.step_name(each)) for each in overview.near_deadline],
            chart=charts.ThroughputChart(request.GET.get("range", "")),
        )


class QueueAdmin(OperatorAdmin):
    buttons = buttons.FOR_QUEUES

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        self.require_view(request)
        found = queues.queues(health.workers())
        lines = [(q, self.offers(request, Queue(name=q.name, paused=q.is_paused))) for q in found]
        warnings = list(queues.warnings(found, MAX_WAIT))
        return self.page(
            request, "table", "Queues", table="queues", queues=lines, warnings=warnings
        )


class WorkerAdmin(OperatorAdmin):
    buttons = buttons.FOR_WORKERS

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        self.require_view(request)
        known = rows(Worker).in_bulk()
        held = health.jobs_by_worker() if request.user.has_perm("queuety.view_job") else {}
        lines = [
            (
                line,
                Excerpt.of(held.get(line.id, []), None, Count(line.jobs)) if held else (),
                self.offers(request, known[line.id]) if line.is_alive and line.id in known else (),
            )
            for line in health.workers()
            if "queue" not in request.GET or line.serves(request.GET["queue"])
        ]
        return self.page(request, "table", "Workers", table="workers", workers=lines)
