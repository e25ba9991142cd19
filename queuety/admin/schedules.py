"""The page of schedules."""

from typing import Any
from urllib.parse import urlencode

from django.http import HttpRequest, HttpResponse

from queuety.admin import buttons
from queuety.admin.operating import OperatorAdmin
from queuety.models import Schedule
from queuety.reports import schedules
from queuety.reports.counting import has_tenants
from queuety.validation import as_id

PAGE_SIZE = 50
MAX_PAGE = 10**6


class ScheduleAdmin(OperatorAdmin):
    buttons = buttons.FOR_SCHEDULES

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        self.require_view(request)
        asked = {name: request.GET.get(name, "").strip() for name in ("q", "tenant", "stopped")}
        search = schedules.Search(asked["q"], asked["tenant"], bool(asked["stopped"]))
        number = min(as_id(request.GET.get("p")) or 1, MAX_PAGE)
        found = search.page((number - 1) * PAGE_SIZE, PAGE_SIZE + 1)
        shown = found[:PAGE_SIZE]
        lines = schedules.lines(shown)

        def link(page: int) -> str:
            return "?" + urlencode({k: v for k, v in asked.items() if v} | {"p": page})

        return self.page(
            request,
            "table",
            "Schedules",
            table="schedules",
            schedules=list(zip(lines, (self.offers(request, row) for row in shown), strict=True)),
            has_tenants=has_tenants(Schedule),
            search=search,
            is_narrowed=number > 1 or any(asked.values()),
            page_number=number,
            previous_page=link(number - 1) if number > 1 else None,
            next_page=link(number + 1) if found[PAGE_SIZE:] else None,
        )
