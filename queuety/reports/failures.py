"""The latest failures, grouped by what they have in common."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django.db.models import QuerySet, TextField, Value
from django.db.models.functions import Left

from queuety.db import database, jobs
from queuety.jobs.lifecycle import MESSAGE_LENGTH
from queuety.masking import masked
from queuety.models import Job, Workflow
from queuety.reports import listing
from queuety.reports.counting import Count, rows
from queuety.statuses import HOOKS, Role, WorkflowStatus
from queuety.text import digest_of

LATEST = 2000
MAX_BLOCKED_CAUSES = 20
ERROR_LENGTH = 300
PLACEHOLDER = "…"
_NO_STEP = Value(None, TextField())

# Ids, amounts and quoted values differ between failures that have one cause.
_PARTICULARS = re.compile(r"""(\b[0-9a-f-]*\d[0-9a-f-]*\b|(?<!: )(?:'[^']*'|"[^"]*"))""")

#: A failure's id, name, step, error and time.
Failure = tuple[int, str, str | None, str | None, datetime]


@dataclass(slots=True)
class Cause:
    key: str
    #: The name of the workflow, or the handler of the job.
    name: str
    #: The step of the workflow or the compensation, or the role of the hook.
    step: str | None
    #: The error, split so that every second piece is a particular.
    pieces: list[str]
    last_at: datetime
    #: False if there are older failures than were read, some of which may have this cause.
    is_whole: bool
    #: Newest first.
    ids: list[int] = field(default_factory=list)

    @property
    def count(self) -> Count:
        return Count.at_least(len(self.ids), is_exact=self.is_whole)

    @property
    def error(self) -> str:
        """The error, with a placeholder wherever the failures differ."""
        return "".join(self.pieces)


def of_workflows() -> list[Cause]:
    failed = rows(Workflow).filter(status=WorkflowStatus.FAILED, finished_at__isnull=False)
    place = ("definition_digest", "step_index", "memo")
    latest = _read(failed.order_by("-finished_at"), "name", *place)
    steps = {
        where: listing.step_name(Workflow(**dict(zip(place, where, strict=True))))
        for where in {row[2:5] for row in latest}
    }
    return _grouped([[(r[0], r[1], steps[r[2:5]], r[5], r[6]) for r in latest]])


def of_jobs() -> list[Cause]:
    buried = listing.JOB_PLACES["buried"](rows(Job).filter(role=Role.JOB))
    return _grouped([_read(buried, "handler", _NO_STEP)])


def of_hooks() -> list[Cause]:
    """Group the hooks that have failed, and that nobody has retried or dismissed."""
    failed = listing.reported(rows(Job), HOOKS)
    return _grouped(_read_apart(failed, "role", lambda: HOOKS, "handler", "role"))


def of_compensations() -> list[Cause]:
    failed = listing.reported(rows(Job), [Role.COMPENSATION])
    return _grouped([_read(failed, "handler", "step_name")])


def of_blocked() -> list[Cause]:
    blocked = listing.JOB_PLACES["blocked"](rows(Job))
    parts = _read_apart(
        blocked,
        "gate",
        lambda: jobs.blocked_gates(database())[:MAX_BLOCKED_CAUSES],
        "handler",
        _NO_STEP,
        at="run_at",
        length=MESSAGE_LENGTH,  # The advice is at the end.
    )
    return _grouped(parts)


KINDS = {
    "blocked_jobs": of_blocked,
    "failed_compensations": of_compensations,
    "failed_hooks": of_hooks,
    "failed_workflows": of_workflows,
    "buried_jobs": of_jobs,
}


def total(causes: Collection[Cause]) -> Count:
    count = sum(len(cause.ids) for cause in causes)
    return Count.at_least(count, is_exact=all(cause.is_whole for cause in causes))


def blocked_warnings(causes: Collection[Cause]) -> Iterator[str]:
    if count := total(causes):
        yield (
            f"{count} {'job is' if count == 1 else 'jobs are'} blocked. For the reasons, run "
            "manage.py queuety job list --status blocked."
        )


def dismissible_warnings(noun: str, causes: Collection[Cause]) -> Iterator[str]:
    if count := total(causes):
        have, them = (f"{noun} has", "it") if count == 1 else (f"{noun}s have", "them")
        yield (
            f"{count} {have} failed. Retry or dismiss {them} in the admin, or with "
            "manage.py queuety job retry or job dismiss."
        )


def _read(
    found: QuerySet[Any], *columns: Any, at: str = "finished_at", length: int = ERROR_LENGTH
) -> list[Any]:
    """Read one row more than is used, which shows whether any are left out."""
    error = Left("error_message", length)
    return list(found.values_list("pk", *columns, error, at)[: LATEST + 1])


def _read_apart(
    found: QuerySet[Any],
    column: str,
    kinds: Callable[[], Iterable[object]],
    *columns: Any,
    **how: Any,
) -> list[list[Any]]:
    """Read each kind apart if there are many rows, so that a flood of one hides no other."""
    if len(together := _read(found, *columns, **how)) <= LATEST:
        return [together]
    return [_read(found.filter(**{column: kind}), *columns, **how) for kind in kinds()]


def _grouped(parts: Iterable[list[Failure]]) -> list[Cause]:
    """Group failures, with the largest cause first."""
    causes: dict[str, Cause] = {}
    for part in parts:
        alike: dict[tuple[str, str | None, str | None], Cause] = {}
        for row_id, name, step, error, at in part[:LATEST]:
            if (cause := alike.get((name, step, error))) is None:
                pieces = _PARTICULARS.split(masked(error or ""))
                key = digest_of(name, step, pieces[::2])[:12]
                cause = causes.setdefault(key, Cause(key, name, step, pieces, at, True))
                both = zip(cause.pieces, pieces, strict=True)
                cause.pieces = [old if old == new else PLACEHOLDER for old, new in both]
                cause.is_whole &= len(part) <= LATEST
                alike[name, step, error] = cause
            cause.ids.append(row_id)
    return sorted(causes.values(), key=lambda cause: (len(cause.ids), cause.last_at), reverse=True)
