"""Lists of workflows and jobs, which stay quick however many rows there are."""

from collections.abc import Callable
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, ClassVar

from django.contrib import admin
from django.contrib.admin import helpers
from django.contrib.admin.views.main import ChangeList
from django.core.paginator import Paginator
from django.db.models import Model, QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.defaultfilters import truncatechars
from django.urls import URLPattern, path
from django.utils.html import format_html

from queuety import undocumented
from queuety.admin.buttons import Button
from queuety.admin.operating import OperatorAdmin
from queuety.admin.selection import MAX_ROWS, Selection, remark
from queuety.masking import masked
from queuety.models import Workflow
from queuety.reports.counting import Count, rows
from queuety.reports.failures import KINDS, LATEST
from queuety.text import printable
from queuety.validation import as_id

if TYPE_CHECKING:
    AnyPaginator = Paginator[Any]
else:
    AnyPaginator = Paginator

MAX_LISTED = 10_000


def notes_for(request: HttpRequest) -> list[str]:
    """Return the sentences on what a list leaves out. Its filters and its search add to them."""
    notes: list[str] = vars(request).setdefault("queuety_notes", [])
    return notes


def error_line(error: str | None) -> str:
    html = '<span class="queuety-quiet">{}</span>'
    return format_html(html, truncatechars(masked(error), 90)) if error else ""


class ShortPaginator(AnyPaginator):
    @cached_property
    def ids(self) -> list[int]:
        found: Any = self.object_list
        return list(found.values_list("pk", flat=True)[: MAX_LISTED + 1])

    @cached_property
    def count(self) -> int:
        return Count.within(len(self.ids), MAX_LISTED)


class IndexedChangeList(ChangeList):
    def get_ordering(self, request: HttpRequest, queryset: QuerySet[Any]) -> list[Any]:
        """Keep the order that the filter's index has, because any other would need a sort."""
        return undocumented.ordering_of(queryset) or ["-pk"]

    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        self.is_cut_short = not getattr(self.result_count, "is_exact", True)
        # The rows are read by id, because a filter that no index serves should run only once.
        ids = self.paginator.ids
        if self.multi_page and not (self.show_all and self.can_show_all):
            ids = ids[(self.page_num - 1) * self.list_per_page :][: self.list_per_page]
        self.result_list = self.root_queryset.filter(pk__in=ids).order_by(
            *undocumented.ordering_of(self.queryset)
        )
        self.selection = self.model_admin.selection_of(self.result_list).signed()  # type: ignore[attr-defined]


class Filter(admin.SimpleListFilter):
    def value(self) -> str | None:
        return (given := super().value()) and printable(given, 1000)


class IdFilter(Filter):
    """A filter that another row's page links to. It is shown only while it is in use."""

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(given, f"#{given}") for given in [self.value()] if given]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(**{f"{self.parameter_name}_id": as_id(self.value()) or 0})


class CauseFilter(Filter):
    """A filter that the overview links to. It is shown only while it is in use."""

    title = parameter_name = "cause"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        is_for_workflows = model_admin.model is Workflow
        kinds = [k for k in KINDS if self.value() and (k == "failed_workflows") == is_for_workflows]
        chosen = [cause for kind in kinds for cause in KINDS[kind]() if cause.key == self.value()]
        self._ids = [i for cause in chosen for i in cause.ids]
        if not all(cause.is_whole for cause in chosen):
            note = f"Only the latest {LATEST:,} failures were read for this cause."
            notes_for(request).append(note)
        return [(key, "The chosen one") for key in [self.value()] if key]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(pk__in=self._ids) if self.value() else queryset


class ActionForm(helpers.ActionForm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # django-unfold shows the button that starts an action only if the menu is bound like this.
        self.fields["action"].widget.attrs["x-model"] = "action"


class ListAdmin(OperatorAdmin):
    report_on: ClassVar[type[Any]]
    action_form = ActionForm
    change_list_template = "admin/queuety/list.html"
    paginator = ShortPaginator
    list_per_page = 50
    search_fields = ("pk",)
    sortable_by = ()
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER

    def __init__(self, model: type[Model], admin_site: admin.AdminSite) -> None:
        super().__init__(model, admin_site)
        self.actions = [self._as_action(button) for button in self.buttons]

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return IndexedChangeList

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        # Any other lookup, typed into the URL, could be used to guess at private state.
        return any(lookup == getattr(each, "parameter_name", None) for each in self.list_filter)

    def get_urls(self) -> list[URLPattern]:
        the_list, *others = super().get_urls()

        def list_view(request: HttpRequest) -> HttpResponse:
            if request.method == "POST" and not self.admin_site.has_permission(request):
                # After the login, an operation's own address says that nothing was done.
                name = request.POST.get("action")
                chosen = next((op for op in self.buttons if op.name == name), self.buttons[0])
                return HttpResponseRedirect(self.operation_url(chosen, request.get_full_path()))
            response: HttpResponse = the_list.callback(request)
            return response

        view, name = self.admin_site.admin_view(self.detail_view), self.opts.model_name
        return [
            path("", wraps(the_list.callback)(list_view), name=the_list.name),
            *others,
            path("<id>/change/", view, name=f"queuety_{name}_change"),
        ]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        title = str(self.opts.verbose_name_plural).capitalize()
        shared = {"title": title, "notes": notes_for(request)}
        return super().changelist_view(request, {**shared, **(extra_context or {})})

    def detail_view(self, request: HttpRequest, id: str) -> HttpResponse:
        self.require_view(request)
        if not (row := rows(self.model).filter(pk=as_id(id) or 0).first()):
            raise Http404(f"There is no such {self.opts.verbose_name}.")
        context = {"report": (report := self.report_on(row)), **self.details(request, row, report)}
        context["offers"] = self.offers(request, row, report)
        return self.page(request, str(self.opts.model_name), str(row), is_detail=True, **context)

    def details(self, request: HttpRequest, row: Any, report: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _as_action(self, button: Button) -> Callable[..., HttpResponse]:
        def act(_: Any, request: HttpRequest, selected: QuerySet[Any]) -> HttpResponse:
            return self._ask_about(request, button, selected)

        def is_permitted(request: HttpRequest) -> bool:
            return self.may(request, button.permission)

        act.__name__ = button.name
        setattr(self, f"has_{button.name}_permission", is_permitted)
        return admin.action(act, description=button.label, permissions=[button.name])

    def _ask_about(
        self, request: HttpRequest, button: Button, selected: QuerySet[Any]
    ) -> HttpResponse:
        """Ask before a bulk action. Its form then names each row, so that a repeat is harmless."""
        back, found = request.get_full_path(), list(selected[: MAX_ROWS + 1])
        if found[MAX_ROWS:]:
            reason = f"one action takes at most {MAX_ROWS:,} rows. Filter or search to choose fewer"
            return self.decline(request, back, reason)
        if not (listed := Selection.read(request.POST.get("selection", ""))):
            return self.decline(request, back, "that page is out of date. Please try again")
        selection, chosen = Selection({}, is_bulk=True), []
        for row in found:
            seen = listed.seen.get(str(row.pk), ())
            change = self.change_since(seen, row, button)
            if refusal := change or button.operation.refusal(row, in_bulk=True):
                remark(selection.skipped, str(row), refusal)
            else:
                chosen.append(row)
        if request.POST.get("select_across") != "1":
            ticked = set(request.POST.getlist(helpers.ACTION_CHECKBOX_NAME))
            for key in ticked - {str(row.pk) for row in found}:
                remark(selection.skipped, f"#{printable(key, 100)}", "it is no longer in this list")
        selection.seen = self.selection_of(chosen).seen
        return self.ask(request, button, selection, chosen, back)
