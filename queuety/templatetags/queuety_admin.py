"""Filters and tags for queuety's own admin templates."""

import re
from datetime import datetime, timedelta
from urllib.parse import urlencode

from django import template
from django.http import HttpRequest
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from queuety import masking
from queuety.reports import moments
from queuety.reports.counting import Count
from queuety.text import spell_span

register = template.Library()

#: Each status has a mark, so that none is told by its colour alone.
_MARKS = {"good": "✓", "bad": "✕", "busy": "▸", "held": "‖", "warn": "!", "asks": "◷", "quiet": "○"}
_MISSES = ("missed", "past its deadline")
_TONES = {
    "good": ("completed", "done", "met"),
    "bad": ("failed", "buried", "blocked", "silent", "unserved", "rejected", *_MISSES),
    "busy": ("running", "processing", "ready", "alive"),
    "held": ("paused", "held", "limited", "scheduled", "restarting", "finished late", "pending"),
    "warn": ("at risk", "due"),
    "asks": ("waiting for signal", "waiting for workflows"),
}


@register.filter
def words(name: str) -> str:
    return name.replace("_", " ")


@register.filter
def whole_words(text: str) -> str:
    """Let a narrow column wrap a name or a path between its words, and keep each word whole."""
    found = re.findall(r"(\S+?(?:[._/](?=[^\W\d])|(?!\S)))(\s*)", text)
    return format_html_join("", '<span class="queuety-word">{}</span>{}', found)


@register.filter
def tone(status: str) -> str:
    return next((name for name, statuses in _TONES.items() if words(status) in statuses), "quiet")


@register.filter
def badge(status: str) -> str:
    symbol = format_html('<span aria-hidden="true">{}</span>&nbsp;', _MARKS[tone(status)])
    html = '<span class="queuety-status" data-tone="{}">{}{}</span>'
    return format_html(html, tone(status), symbol, words(status))


@register.filter
def moment(at: datetime | None) -> str:
    return moments.local(at) if at else ""


@register.filter
def minute(at: datetime) -> str:
    """Give the weekday too, since it explains closed hours."""
    return f"{timezone.localtime(at):%a %Y-%m-%d %H:%M}"


@register.filter
def ago(at: datetime | None) -> str:
    html = '<time datetime="{}" title="{}">{}</time>'
    return format_html(html, at.isoformat(), moments.local(at), moments.relative(at)) if at else ""


@register.filter
def against(at: datetime, deadline_at: datetime) -> str:
    """Give the gap to a deadline, which two rounded times would hide."""
    return (
        f"{spell_span(at - deadline_at)} {'after' if at > deadline_at else 'before'} the deadline"
    )


@register.filter
def span(length: timedelta | None) -> str:
    return "" if length is None else spell_span(length)


@register.filter
def hours(length: timedelta) -> str:
    return spell_span(length, in_days=False)


@register.filter
def number(count: int) -> str:
    return str(count) if isinstance(count, Count) else f"{count:,}"


@register.filter
def masked(text: str | None) -> str:
    return masking.masked(text or "")


def link_html(
    request: HttpRequest, site: str | None, text: str, model: str, **query: object
) -> SafeString:
    """Return a link to one row, by `id`, or to a list. A user who may not open it gets text."""
    if not request.user.has_perm(f"queuety.view_{model}"):
        return format_html("{}", text)
    if row_id := query.pop("id", None):
        url = reverse(f"admin:queuety_{model}_change", args=[row_id], current_app=site)
    else:
        url = reverse(f"admin:queuety_{model}_changelist", current_app=site)
    query = {name: value for name, value in query.items() if value is not None}
    return format_html('<a href="{}">{}</a>', f"{url}?{urlencode(query)}" if query else url, text)


@register.simple_block_tag(takes_context=True)
def link(context: template.RequestContext, content: str, model: str, **query: object) -> str:
    return link_html(context.request, context.request.current_app, content, model, **query)
