"""The page of schedules, and what an operator can do to one."""

from collections.abc import Callable
from typing import Any
from urllib.parse import urlencode

from django.http import HttpRequest, HttpResponse

import queuety
from queuety.admin.forms import OperationForm
from queuety.admin.operating import OperatorAdmin
from queuety.admin.operations import Operation, pausing
from queuety.db.schedules import tenant_in
from queuety.models import Schedule
from queuety.reports import schedules
from queuety.validation import as_id

PAGE_SIZE = 50
MAX_PAGE = 10**6


class DeleteForm(OperationForm):
    cautions = ("The schedule is gone for good, unless your code sets it again.",)


def _for_its_tenant(function: Callable[[str], object]) -> Callable[[Schedule], int | None]:
    """Call a public function for the row's own tenant, whichever tenant this request has."""

    def perform(row: Schedule) -> int | None:
        with queuety.tenant(row.tenant):
            result = function(row.name)
        return as_id(result)

    return perform


class ScheduleAdmin(OperatorAdmin):
    operations = (
        Operation(
            "run",
            "Run now",
            "dispatched",
            _for_its_tenant(queuety.run_schedule),
            makes=schedules.kind_of_run,
        ),
        *pausing(_for_its_tenant(queuety.pause_schedule), _for_its_tenant(queuety.resume_schedule)),
        Operation(
            "delete",
            "Delete",
            "deleted",
            _for_its_tenant(queuety.delete_schedule),
            lambda row: (
                None if row.is_stored else "it is declared in the code, or no longer exists"
            ),
            DeleteForm,
        ),
    )

    def find(self, key: str, *, lock: bool) -> Any:
        """A declared schedule has no row until it is first used."""
        row = super().find(key, lock=lock)
        return row or (None if tenant_in(key) else schedules.new_row(key))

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
            has_tenants=any(line.tenant for line in lines),
            search=search,
            is_narrowed=number > 1 or any(asked.values()),
            page_number=number,
            previous_page=link(number - 1) if number > 1 else None,
            next_page=link(number + 1) if found[PAGE_SIZE:] else None,
        )
