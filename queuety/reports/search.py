"""Searching for what the lists of workflows and jobs show."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from django.db.models import Q, QuerySet

from queuety.db import database
from queuety.db.tables import WORKFLOWS
from queuety.engine.dispatch import digests_of
from queuety.jobs.tenants import NO_TENANT
from queuety.masking import masked
from queuety.models import Definition, IdempotencyKey, Workflow
from queuety.reports import listing
from queuety.reports.counting import rows
from queuety.reports.listing import Jobs, Workflows
from queuety.statuses import WorkflowStatus
from queuety.subjects import HAS_TENANT
from queuety.text import printable
from queuety.validation import as_id

MAX_FOUND = 1000
#: No index has errors or steps, so a search reads this many of the newest workflows for them.
NEWEST_WORKFLOWS = 20_000

Rows = TypeVar("Rows", bound=QuerySet[Any])

#: A name and a number, as in `fulfil_order #67` or `order 1500`.
_LABEL = re.compile(r"(?P<name>.*?) *(?:#| )(?P<number>[^ #]+)")


@dataclass(frozen=True, slots=True)
class Matches(Generic[Rows]):
    rows: Rows
    #: Sentences on what the search has left out.
    notes: list[str]


def of_tenant(found: Rows, name: str) -> Rows:
    """Keep a tenant's rows, by the tenants' index. A typed name may have stray spaces."""
    return found.filter(HAS_TENANT, tenant__in={name, name.strip() or name}) if name else found


def workflows(found: Workflows, text: str, tenant: str = NO_TENANT) -> Matches[Workflows]:
    """Search by id, label, key or subject. Failing those, by status, name, step, tenant or error.

    `tenant` is the one to which `found` is limited, if any.
    """
    if not text.strip():
        return Matches(found, [])
    first = database().newest_id(WORKFLOWS) - NEWEST_WORKFLOWS
    term, names = _tidy(text), listing.workflow_names()
    ids = _workflows_labelled(text, term, names, tenant := printable(tenant.strip(), 1000))
    if not tenant:
        ids += _with_any_tenants_key(term, first)
    if ids and not term.isdecimal():  # A number alone may also be part of an error.
        return _limited(found, ids, [])
    if (status := term.lower().replace(" ", "_")) in list(WorkflowStatus):
        return Matches(found.filter(status=status), [])
    if term in names:
        return Matches(listing.named(found, term), [])
    for name in (name for name in names if term.lower() in name.lower()):
        ids += _newest(listing.named(found, name))
    recent = found.filter(pk__gt=first)
    ids += _with_error(recent, term)
    ids += _newest(recent.filter(_steps_named(term))) + _newest(of_tenant(found, term))
    # A durable function's step is in its memo, as JSON within JSON.
    awaiting = recent.filter(memo__contains=json.dumps(json.dumps(term))[1:-1]).order_by("-pk")
    ids += [each.pk for each in awaiting[: MAX_FOUND + 1] if listing.step_name(each) == term]
    note = f"Only the newest {NEWEST_WORKFLOWS:,} workflows were searched for steps and errors."
    return _limited(found, ids, [note] if first > 0 else [])


def _workflows_labelled(text: str, term: str, names: list[str], tenant: str) -> list[int]:
    every = rows(Workflow).filter(tenant=tenant) if tenant else rows(Workflow)
    digests = [d for name in names for key in {text, term} for d in digests_of(tenant, name, key)]
    ids = [*rows(IdempotencyKey).filter(digest__in=digests).values_list("workflow_id", flat=True)]
    ids += _newest(every.filter(subject_id=term))
    name, number = label.groups() if (label := _LABEL.fullmatch(term)) else ("", term)
    by_id = every.filter(pk=as_id(number) or 0).values_list("pk", "name")
    ids += [pk for pk, own in by_id if name.lower() in ("", "workflow", own.lower())]
    if model := name.lower():
        of_type = Q(subject_type=model) | Q(subject_type__endswith=f".{model.replace(' ', '')}")
        ids += _newest(every.filter(of_type, subject_id=number))
    return ids


def _with_any_tenants_key(term: str, after_id: int) -> list[int]:
    """Find recent workflows by their key's text, since a digest cannot be made without a tenant."""
    keys = rows(IdempotencyKey).filter(workflow__gt=after_id, text=term).order_by("-workflow_id")
    found = keys.values_list("workflow_id", "text")[: MAX_FOUND + 1]
    return [workflow_id for workflow_id, text in found if text == term]  # MariaDB ignores case.


def _steps_named(term: str) -> Q:
    """Return the condition that a workflow is at a step which has this name."""
    candidates = (
        rows(Definition).filter(content__contains=term) if term.isascii() else rows(Definition)
    )
    condition = Q(pk__in=[])
    for digest in set(candidates.order_by("-pk").values_list("digest", flat=True)[:200]):
        definition = listing.definition(Workflow(definition_digest=digest))
        if definition and term in definition.positions:
            condition |= Q(definition_digest=digest, step_index=definition.positions[term])
    return condition


def jobs(found: Jobs, text: str) -> Matches[Jobs]:
    """Search by id, label or workflow, or else by status, handler, queue, tenant or error."""
    if not (term := _tidy(text)):
        return Matches(found, [])
    name, number = label.groups() if (label := _LABEL.fullmatch(term)) else ("", term)
    if (row_id := as_id(number)) and not term.isdecimal():
        if name.lower() == "workflow":
            return Matches(found.filter(workflow=row_id), [])
        by_id = found.filter(pk=row_id)
        if name.lower() in ("", "job") or (by_id := by_id.filter(handler__iendswith=name)).exists():
            return Matches(by_id, [])
    if place := listing.JOB_PLACES.get(term.lower().replace(" ", "_")):
        return Matches(listing.among_the_newest(place(found)), newest_jobs_note())
    recent = listing.among_the_newest(found)
    named = Q(queue=term) | Q(tenant=term)
    by_error = _with_error(recent, term)
    notes = newest_jobs_note() + ([_cut_note()] if len(by_error) > MAX_FOUND else [])
    if term.isdecimal():  # It may be the id of a job of any age.
        ids = [row_id or 0, *by_error[:MAX_FOUND], *_newest(recent.filter(named))]
        return Matches(found.filter(pk__in=ids), notes)
    named |= Q(handler__icontains=term) | Q(pk__in=by_error[:MAX_FOUND])
    return Matches(recent.filter(named), notes)


def newest_jobs_note() -> list[str]:
    is_partial = listing.newest_job_id() > listing.NEWEST_JOBS
    return [f"Only the newest {listing.NEWEST_JOBS:,} jobs were searched."] if is_partial else []


def _tidy(text: str) -> str:
    return printable(" ".join(text.split()), 1000)


def _newest(found: QuerySet[Any]) -> list[int]:
    return list(found.order_by("-pk").values_list("pk", flat=True)[: MAX_FOUND + 1])


def _with_error(found: QuerySet[Any], term: str) -> list[int]:
    """Find errors by the text that is shown, so that a search cannot guess at a masked part."""
    matches = found.filter(error_message__icontains=term).order_by("-pk")
    errors = matches.values_list("pk", "error_message")[: MAX_FOUND + 1]
    shown = re.compile(rf"\b{term}\b" if term.isdecimal() else re.escape(term), re.IGNORECASE)
    return [pk for pk, error in errors if shown.search(masked(error))]


def _limited(found: Workflows, ids: Iterable[int], notes: list[str]) -> Matches[Workflows]:
    newest = sorted(set(ids), reverse=True)
    cut = [_cut_note()] if newest[MAX_FOUND:] else []
    return Matches(found.filter(pk__in=newest[:MAX_FOUND]), notes + cut)


def _cut_note() -> str:
    return f"Only the newest {MAX_FOUND:,} matches are listed."
