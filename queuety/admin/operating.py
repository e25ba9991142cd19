"""Offering operations and performing them. Each happens once, and only on what the operator saw."""

import re
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar
from urllib.parse import urlencode

from django.contrib import messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.core.exceptions import PermissionDenied
from django.db import router, transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html
from django.utils.http import url_has_allowed_host_and_scheme
from django.utils.text import slugify

from queuety.admin.base import ReadOnlyAdmin
from queuety.admin.forms import OperationForm
from queuety.admin.operations import Operation
from queuety.admin.selection import Fact, Selection
from queuety.db import database
from queuety.engine import actions
from queuety.exceptions import InvalidTransition, QueuetyError
from queuety.masking import masked
from queuety.reports.counting import Excerpt, rows
from queuety.templatetags.queuety_admin import link_html
from queuety.text import digest_of, one_line

#: A request works on a selection for this many seconds. The browser then asks for the rest.
SECONDS_AT_ONCE = 5.0
ROWS_SHOWN = 20


@dataclass(frozen=True, slots=True)
class Offer:
    """An operation that this user may perform on these rows."""

    operation: Operation
    url: str
    selection: str
    form: OperationForm


class OperatorAdmin(ReadOnlyAdmin):
    operations: ClassVar[Sequence[Operation]] = ()
    facts: ClassVar[Sequence[Fact]] = ()

    def get_urls(self) -> list[URLPattern]:
        # Each row commits by itself, so that a bulk action holds no lock for long.
        own_transactions = transaction.non_atomic_requests(router.db_for_write(self.model))
        return super().get_urls() + [
            path(
                f"do/{each.name}/",
                own_transactions(
                    self.admin_site.admin_view(partial(self.operation_view, operation=each))
                ),
                name=f"queuety_{self.opts.model_name}_{each.name}",
            )
            for each in self.operations
        ]

    # For each model to fill in

    def rows(self) -> QuerySet[Any]:
        return rows(self.model)

    def find(self, key: str, *, lock: bool) -> Any:
        """Return the row as it is now, or None. `lock` asks that it stays so until the commit."""
        return self.rows().filter(pk=key).first()

    def summary(self, row: Any) -> str:
        """Return a few words on how a row stands, for the page that asks before an operation."""
        return ""

    def note(self, row: Any, what: str) -> None:
        """Record an operator's action in the row's log, if the row has one."""

    def changes_in(self, row: Any, change: str) -> str:
        """Return a clause on why a row is not as the operator saw it."""
        return f"it has changed since that page was loaded: {change}"

    # Offering

    def selection_of(self, chosen: Iterable[Any]) -> Selection:
        return Selection({str(row.pk): [fact.read(row) for fact in self.facts] for row in chosen})

    def offers(
        self, request: HttpRequest, row: Any, report: object = None, *, only: str | None = None
    ) -> list[Offer]:
        wanted = [each for each in self.operations if only in (None, each.name)]
        allowed = [each for each in wanted if self.may(request, each.permission)]
        signed, back = self.selection_of([row]).signed(), request.get_full_path()
        row_id = slugify(row.pk)  # A page may have the same form for several rows.
        offers = (
            Offer(
                each,
                self.operation_url(each, back),
                signed,
                self._form(request, each, [row], report, auto_id=f"{each.name}_{row_id}_%s"),
            )
            for each in allowed
            if not each.refusal(row)
        )
        return [offer for offer in offers if offer.form.is_possible]

    def operation_url(self, operation: Operation, back: str) -> str:
        """The way back is in the address, so that it survives a detour to the login page."""
        return f"{self.url(operation.name)}?{urlencode({'back': back})}"

    def _form(
        self,
        request: HttpRequest,
        operation: Operation,
        chosen: Sequence[Any],
        report: object = None,
        **options: Any,
    ) -> OperationForm:
        form = operation.form(**options)
        form.adapt(chosen, report)
        form.keep_permitted(lambda verb: self.may(request, verb))
        return form

    def ask(
        self,
        request: HttpRequest,
        operation: Operation,
        selection: Selection,
        chosen: Sequence[Any],
        back: str,
        data: Any = None,
    ) -> HttpResponse:
        form = self._form(request, operation, chosen, data=data)
        first = Excerpt.of(chosen, ROWS_SHOWN)
        return self.page(
            request,
            "ask",
            operation.label,
            offer=Offer(operation, self.operation_url(operation, back), selection.signed(), form),
            chosen=Excerpt([(row, self.summary(row)) for row in first], first.more),
            skipped=list(self._skips(selection, "Skips")),
            back=back,
        )

    # Performing

    def operation_view(self, request: HttpRequest, operation: Operation) -> HttpResponse:
        form, back = operation.form(request.POST), self._way_back(request)
        is_valid = form.is_valid()
        if not self.may(request, operation.permission, *form.permissions()):
            raise PermissionDenied
        if request.method != "POST":  # The login page has sent the browser here, without the form.
            return self.decline(request, back, "you had to sign in first. Please try again")
        if not (selection := Selection.read(request.POST.get("selection", ""))):
            return self.decline(request, back, "that page is out of date. Please try again")
        if not is_valid:
            chosen = list(self.rows().in_bulk(list(selection.seen)).values())
            return self.ask(request, operation, selection, chosen, back, request.POST)
        made = self._work_through(request, operation, selection, form)
        if selection.seen:
            fields = {name: request.POST.get(name, "") for name in form.fields}
            fields["selection"] = selection.signed()
            context = {"url": request.get_full_path(), "fields": fields, "selection": selection}
            return self.page(
                request, "continue", operation.label, operation=operation, back=back, **context
            )
        self._report(request, operation, selection, made)
        return HttpResponseRedirect(back)

    def _way_back(self, request: HttpRequest) -> str:
        back, home = (
            request.GET.get("back", ""),
            reverse("admin:index", current_app=self.admin_site.name),
        )
        is_ours = back.startswith(home) and url_has_allowed_host_and_scheme(back, None)
        return back if is_ours and back.isprintable() else self.url("changelist")

    def decline(self, request: HttpRequest, back: str, reason: str) -> HttpResponse:
        self.message_user(request, f"Nothing was done, because {reason}.", messages.WARNING)
        return HttpResponseRedirect(back)

    def _work_through(
        self, request: HttpRequest, operation: Operation, selection: Selection, form: OperationForm
    ) -> tuple[Any, int | None] | None:
        """Take rows out of the selection and act on them. Return the last one, with any new id."""
        db, stop_at, last = database(), time.monotonic() + SECONDS_AT_ONCE, None
        actions.forget_old(db)
        # Other values make another request, as when the operator goes back and edits the form.
        typed = [request.POST.get(name, "") for name in form.fields]
        for key in list(selection.seen):
            act = partial(self._act, request, operation, selection, key, form.cleaned_data)
            name = str(row) if (row := self.find(key, lock=False)) else f"#{key}"
            try:
                made = actions.do_once(
                    db, digest_of(selection.nonce, operation.name, key, typed), act
                )[0]
            except QueuetyError as refusal:
                selection.skip(name, _as_clause(refusal))
            else:
                selection.done, last = selection.done + 1, (row or name, made)
            del selection.seen[key]
            if time.monotonic() >= stop_at:
                break
        return last

    def _act(
        self,
        request: HttpRequest,
        operation: Operation,
        selection: Selection,
        key: str,
        given: dict[str, Any],
    ) -> int | None:
        """Check, perform and log an operation on one row, in the caller's transaction."""
        row = self.find(key, lock=operation.locks_first)
        if reason := self.obstacle(operation, row, selection.seen[key], in_bulk=selection.is_bulk):
            raise InvalidTransition(reason)
        made = operation.perform(row, **given)
        done = operation.done.capitalize()
        note = f"{done} by {request.user.get_username()}"
        self.note(row, f"{note}: {reason}" if (reason := given.get("reason")) else note)
        LogEntry.objects.log_actions(request.user.pk or 0, [row], CHANGE, f"{done}.")
        return made

    def obstacle(
        self, operation: Operation, row: Any, seen: Collection[object], *, in_bulk: bool
    ) -> str | None:
        """Return why an operation must not be performed on a row, or None."""
        if row is None:
            return "it no longer exists"
        for fact, old in zip(self.facts, seen, strict=False):
            if fact not in operation.ignores and fact.read(row) != old:
                return self.changes_in(row, fact.explain(row, old))
        return operation.refusal(row) or (operation.refusal_in_bulk(row) if in_bulk else None)

    # Saying what happened

    def _report(
        self,
        request: HttpRequest,
        operation: Operation,
        selection: Selection,
        last: tuple[Any, int | None] | None,
    ) -> None:
        # The admin capitalises a message, so none begins with a name.
        noun = str(self.opts.verbose_name)
        if selection.done == 1 and last:
            row, made = last
            new = ""
            if made and operation.makes:
                anchor = link_html(
                    request, self.admin_site.name, f"#{made}", operation.makes(row), id=made
                )
                new = format_html(" as {}", anchor)
            messages.success(
                request, format_html("{} {} was {}{}.", noun.capitalize(), row, operation.done, new)
            )
        elif selection.done:
            were = f"{noun} was" if selection.done == 1 else f"{noun}s were"
            messages.success(request, f"{selection.done:,} {were} {operation.done}.")
        if selection.is_bulk:
            for text in self._skips(selection, "Skipped"):
                messages.warning(request, text)
        else:
            for _, name, reason in selection.skipped.values():
                messages.error(
                    request,
                    f"{noun.capitalize()} {name} was not {operation.done}, because {reason}.",
                )

    def _skips(self, selection: Selection, verb: str) -> Iterator[str]:
        for count, name, reason in selection.skipped.values():
            others = f" and {count - 1:,} more like it" if count > 1 else ""
            yield f"{verb} {name}{others}, because {reason}."


def _as_clause(refusal: QueuetyError) -> str:
    """Turn an error into words that can follow "because"."""
    text = masked(one_line(refusal, 2000))
    text = re.sub(r"^Cannot [^:]{1,80}: ", "", text).removesuffix(".")
    return (
        text[0].lower() + text[1:]
        if re.match(r"(The|There|Workflow|Machine|No|An?) ", text)
        else text
    )
