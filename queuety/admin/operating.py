"""Offering operations and performing them. Each happens once, and only on what the operator saw."""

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
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html
from django.utils.http import url_has_allowed_host_and_scheme
from django.utils.text import slugify

from queuety.admin.base import ReadOnlyAdmin
from queuety.admin.buttons import Button
from queuety.admin.forms import OperationForm
from queuety.admin.selection import Fact, Remarks, Selection, remark
from queuety.db import database
from queuety.engine import actions
from queuety.exceptions import QueuetyError
from queuety.models import Action, Schedule
from queuety.operations.audit import labels_of
from queuety.operations.base import Operation, Refused, Result, as_clause
from queuety.reports.counting import Excerpt, rows
from queuety.templatetags.queuety_admin import link_html
from queuety.text import digest_of, printable

#: A request works on a selection for this many seconds. The browser then asks for the rest.
SECONDS_AT_ONCE = 5.0
ROWS_SHOWN = 20


@dataclass(frozen=True, slots=True)
class Offer:
    """An operation that this user may perform on these rows."""

    button: Button
    url: str
    selection: str
    form: OperationForm


class OperatorAdmin(ReadOnlyAdmin):
    buttons: ClassVar[Sequence[Button]] = ()
    facts: ClassVar[Sequence[Fact]] = ()
    #: Makes the report from which a form for one row takes its choices.
    report_on: ClassVar[type[Any] | None] = None
    #: Whether a row's own page also offers what a bulk action would skip.
    offers_more_alone: ClassVar[bool] = False

    def get_urls(self) -> list[URLPattern]:
        # Each row commits by itself, so that a bulk action holds no lock for long.
        own_transactions = transaction.non_atomic_requests(router.db_for_write(self.model))
        urls = super().get_urls()
        for each in self.buttons:
            view = self.admin_site.admin_view(partial(self.operation_view, button=each))
            name = f"queuety_{self.opts.model_name}_{each.name}"
            urls.append(path(f"do/{each.name}/", own_transactions(view), name=name))
        return urls

    # For each model to fill in

    def summary(self, row: Any) -> str:
        """Return a few words on how a row stands, for the page that asks before an operation."""
        return ""

    def latest_action(self, row: Any) -> str | None:
        """Return the last thing that an operator did to a row, which may explain a change."""
        return None

    # Offering

    def selection_of(self, chosen: Iterable[Any]) -> Selection:
        return Selection({str(row.pk): [fact.read(row) for fact in self.facts] for row in chosen})

    def offers(
        self, request: HttpRequest, row: Any, report: object = None, *, only: str | None = None
    ) -> list[Offer]:
        signed, back = self.selection_of([row]).signed(), request.get_full_path()
        offers, in_bulk = [], not self.offers_more_alone
        for each in self.buttons:
            is_wanted = only in (None, each.name) and self.may(request, each.permission)
            if is_wanted and not each.operation.refusal(row, in_bulk=in_bulk):
                ids = f"{each.name}_{slugify(row.pk)}_%s"  # A page may have a form for each row.
                form = self._form(request, each, [row], report, auto_id=ids)
                offers.append(Offer(each, self.operation_url(each, back), signed, form))
        return [offer for offer in offers if offer.form.is_possible]

    def operation_url(self, button: Button, back: str) -> str:
        """The way back is in the address, so that it survives a detour to the login page."""
        return f"{self.url(button.name)}?{urlencode({'back': back})}"

    def _form(
        self,
        request: HttpRequest,
        button: Button,
        chosen: Sequence[Any],
        report: object = None,
        **options: Any,
    ) -> OperationForm:
        form = button.form(**options)
        form.adapt(chosen, report)
        form.keep_permitted(lambda verb: self.may(request, verb))
        return form

    def ask(
        self,
        request: HttpRequest,
        button: Button,
        selection: Selection,
        chosen: Sequence[Any],
        back: str,
        data: Any = None,
    ) -> HttpResponse:
        report = self.report_on(chosen[0]) if self.report_on and len(chosen) == 1 else None
        form = self._form(request, button, chosen, report, data=data)
        first = Excerpt.of(chosen, ROWS_SHOWN)
        return self.page(
            request,
            "ask",
            button.label,
            offer=Offer(button, self.operation_url(button, back), selection.signed(), form),
            chosen=Excerpt([(row, self.summary(row)) for row in first], first.more),
            skipped=[f"Skips {which}, because {why}." for which, why in _spelt(selection.skipped)],
            back=back,
        )

    # Performing

    def operation_view(self, request: HttpRequest, button: Button) -> HttpResponse:
        form, back = button.form(request.POST), self._way_back(request)
        is_valid = form.is_valid()
        if not self.may(request, button.permission, *form.permissions()):
            raise PermissionDenied
        if request.method != "POST":  # The login page has sent the browser here, without the form.
            return self.decline(request, back, "you had to sign in first. Please try again")
        if not (selection := Selection.read(request.POST.get("selection", ""))):
            return self.decline(request, back, "that page is out of date. Please try again")
        if not is_valid:
            chosen = list(rows(self.model).in_bulk(list(selection.seen)).values())
            return self.ask(request, button, selection, chosen, back, request.POST)
        last = self._work_through(request, button, selection, form)
        if selection.seen:
            fields = {name: request.POST.get(name, "") for name in form.fields}
            fields["selection"] = selection.signed()
            context = {"url": request.get_full_path(), "fields": fields, "selection": selection}
            return self.page(
                request, "continue", button.label, operation=button.operation, back=back, **context
            )
        self._report(request, button.operation, selection, last)
        return HttpResponseRedirect(back)

    def _way_back(self, request: HttpRequest) -> str:
        back = request.GET.get("back", "")
        home = reverse("admin:index", current_app=self.admin_site.name)
        is_ours = back.startswith(home) and url_has_allowed_host_and_scheme(back, None)
        return back if is_ours and back.isprintable() else self.url("changelist")

    def decline(self, request: HttpRequest, back: str, reason: str) -> HttpResponse:
        self.message_user(request, f"Nothing was done, because {reason}.", messages.WARNING)
        return HttpResponseRedirect(back)

    def _work_through(
        self, request: HttpRequest, button: Button, selection: Selection, form: OperationForm
    ) -> Result | None:
        """Take rows out of the selection and act on them. Return the last result."""
        db, stop_at, last = database(), time.monotonic() + SECONDS_AT_ONCE, None
        actions.forget_old(db)
        # Other values make another request, as when the operator goes back and edits the form.
        typed = [request.POST.get(name, "") for name in form.fields]
        user, operation = request.user, button.operation

        def given(key: str, digest: str, row: Any) -> dict[str, Any]:
            if change := self.change_since(selection.seen[key], row, button):
                raise Refused(change)
            # A refusal rolls these writes back.
            if any((labels := labels_of(row)).values()):
                rows(Action).filter(pk=digest).update(**labels)
            # The name of such a schedule is users' data, and erasures leave Django's history alone.
            if not (isinstance(row, Schedule) and row.is_stored):
                done = f"{operation.done.capitalize()}."
                LogEntry.objects.log_actions(user.pk or 0, [row], CHANGE, done)
            return form.arguments(row)

        def act(key: str, digest: str) -> dict[str, Any]:
            by, arguments = f"by {user.get_username()}", partial(given, key, digest)
            return vars(operation.perform(key, by, arguments, in_bulk=selection.is_bulk))

        for key in list(selection.seen):
            digest = digest_of(selection.nonce, button.name, key, typed)
            try:
                last = Result(**actions.do_once(db, digest, partial(act, key, digest)))
            except Refused as refusal:
                remark(selection.skipped, refusal.name, refusal.reason)
            except QueuetyError as missing:
                remark(selection.skipped, f"#{printable(key, 200)}", as_clause(missing))
            else:
                selection.done += 1
                if last.caveat:
                    remark(selection.caveats, last.name, last.caveat)
            del selection.seen[key]
            if time.monotonic() >= stop_at:
                break
        return last

    def change_since(self, seen: Collection[object], row: Any, button: Button) -> str | None:
        """Return a clause on how a row has changed, if that matters to an operation."""
        for fact, old in zip(self.facts, seen, strict=False):
            if fact not in button.ignores and fact.read(row) != old:
                change = f"it has changed since that page was loaded: {fact.explain(row, old)}"
                action = self.latest_action(row)
                return f"{change}. Its latest action: {action}" if action else change
        return None

    # Saying what happened

    def _report(
        self, request: HttpRequest, operation: Operation, selection: Selection, last: Result | None
    ) -> None:
        # The admin capitalises a message, so none begins with a name.
        noun, done = str(self.opts.verbose_name), operation.done
        if selection.done == 1 and last:
            text = format_html("{} was {}", operation.subject(last.name), done)
            if last.made:
                model, pk = last.made
                anchor = link_html(request, self.admin_site.name, f"#{pk}", model, id=pk)
                text = format_html("{} as {}", text, anchor)
            if last.caveat:
                messages.warning(request, format_html("{}, but {}.", text, last.caveat))
            else:
                messages.success(request, format_html("{}.", text))
        elif selection.done:
            were = f"{noun} was" if selection.done == 1 else f"{noun}s were"
            level = messages.WARNING if selection.caveats else messages.SUCCESS
            self.message_user(request, f"{selection.done:,} {were} {done}.", level)
            for which, caveat in _spelt(selection.caveats):
                messages.warning(request, f"But for {which}, {caveat}.")
        for which, reason in _spelt(selection.skipped):
            if selection.is_bulk:
                messages.warning(request, f"Skipped {which}, because {reason}.")
            else:
                subject = operation.subject(which)
                messages.error(request, f"{subject} was not {done}, because {reason}.")


def _spelt(remarks: Remarks) -> Iterator[tuple[str, str]]:
    for count, name, reason in remarks.values():
        yield name + (f" and {count - 1:,} more like it" if count > 1 else ""), reason
