"""The tenant's column and filter in the lists, which a project without tenants never sees."""

from collections.abc import Iterable
from typing import Any

from django.contrib import admin
from django.contrib.admin.views.main import PAGE_VAR
from django.db.models import Model, QuerySet
from django.http import HttpRequest
from django.utils.html import format_html
from django.utils.http import urlencode

from queuety.admin.lists import Filter
from queuety.reports import search
from queuety.reports.counting import has_tenants


class TenantFilter(Filter):
    """Takes a typed name, because there may be too many tenants to list."""

    title = parameter_name = "tenant"
    template = "admin/queuety/parts/tenant_filter.html"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        self._is_shown = _is_shown(request, model_admin.model)
        #: What its form must send again, so that the other filters and the search stay.
        self.other_parameters = [
            (name, value)
            for name, value in request.GET.items()
            if name not in (self.parameter_name, PAGE_VAR)
        ]
        return []

    def has_output(self) -> bool:
        return self._is_shown

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return search.of_tenant(queryset, self.value() or "")


def with_tenant(request: HttpRequest, model: type[Model], columns: Iterable[Any]) -> list[Any]:
    """Return a list's columns, with the tenant's in second place if tenants are in use."""
    first, *others = columns
    return [first, tenant, *others] if _is_shown(request, model) else [first, *others]


@admin.display(description="Tenant")
def tenant(row: Any) -> str | None:
    query = urlencode({TenantFilter.parameter_name: row.tenant or ""})
    return format_html('<a href="?{}">{}</a>', query, row.tenant) if row.tenant else None


def _is_shown(request: HttpRequest, model: type[Model]) -> bool:
    return TenantFilter.parameter_name in request.GET or has_tenants(model)
