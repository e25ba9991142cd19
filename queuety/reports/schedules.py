"""The schedules that this code declares and those set at run time, with how far each has got."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Q, QuerySet

from queuety import clock
from queuety.builders.jobs import JobCall
from queuety.handlers import arguments
from queuety.masking import masked
from queuety.models import Job, Schedule
from queuety.reports import listing
from queuety.reports.counting import MAX_COUNTED, Count, rows
from queuety.schedules import declared, progress, targets
from queuety.subjects import HAS_TENANT
from queuety.text import one_line

#: The most stopped schedules that the overview names.
STOPPED_NAMED = 5
ROWS_AT_ONCE = 2000


@dataclass(frozen=True, slots=True)
class ScheduleLine:
    name: str
    tenant: str | None
    #: False if it was set at run time.
    is_declared: bool
    runs: str
    timing: str
    #: Why it does not tick, if that is not by choice.
    problem: str | None
    is_paused: bool
    next_at: datetime | None
    last_run_at: datetime | None
    last_job_id: int | None
    last_workflow_id: int | None
    #: The status of the last run. It is None if there is none, or if retention has deleted it.
    last_status: str | None


@dataclass(slots=True)
class Group:
    """Schedules with the same target and the same names of arguments. `payload` is the first's."""

    runs: str
    target: str
    payload: str
    count: int = 0


@dataclass(frozen=True, slots=True)
class Search:
    """Which schedules to list. Declared ones come first, and each kind is ordered by name."""

    #: Part of a name, or of what a schedule runs.
    text: str = ""
    tenant: str = ""
    only_stopped: bool = False

    def page(self, start: int, size: int) -> list[Schedule]:
        own = self._declared()
        first, skipped = own[start : start + size], max(0, start - len(own))
        stored = self._stored().defer("payload", "context")
        return [*first, *stored[skipped : skipped + size - len(first)]]

    def _declared(self) -> list[Schedule]:
        text = self.text.casefold()
        names = [
            name
            for name, each in sorted(declared.schedules.items())
            if not self.tenant and (text in name.casefold() or text in each.runs.casefold())
        ]
        known = rows(Schedule).in_bulk(names)
        found = (known.get(name) or new_row(name) for name in names)
        own = [row for row in found if not row.is_stored]
        if not self.only_stopped:
            return own
        return [row for row, line in zip(own, lines(own), strict=True) if line.problem]

    def _stored(self) -> QuerySet[Schedule]:
        found = _stored_rows()
        if self.only_stopped:
            lost = filter(_lacks_code, found.order_by().values_list("target", flat=True).distinct())
            is_blocked = Q(last_job_id__in=rows(Job).filter(gate__lt=0).values("pk"))
            found = _stopped_rows() | found.filter(is_blocked | Q(target__in=list(lost)))
        if text := one_line(self.text, 1000):
            found = found.filter(Q(key__icontains=text) | Q(runs__icontains=text))
        tenant = one_line(self.tenant, 1000)
        return found.filter(HAS_TENANT, tenant=tenant) if tenant else found


def new_row(key: str) -> Schedule:
    """Return a row that is not saved, for a declared schedule that no worker has seen yet."""
    return Schedule(key=key, tenant="", paused=False, rules="{}", done_until=clock.now())


def lines(found: list[Schedule]) -> list[ScheduleLine]:
    jobs = listing.jobs().in_bulk({row.last_job_id or 0 for row in found})
    runs = listing.workflows().in_bulk({row.last_workflow_id or 0 for row in found})
    listed = []
    for row in found:
        job, run = jobs.get(row.last_job_id), runs.get(row.last_workflow_id)
        status = listing.place_of(job) if job else run.status if run else None
        problem, timetable = problem_of(row), progress.timetable_of(row)
        sound = timetable if timetable and not timetable.problem else None
        blocked = masked(job.error_message) if job and status == "blocked" else None
        line = ScheduleLine(
            row.name,
            row.tenant or None,
            not row.is_stored,
            row.runs or "" if row.is_stored else declared.schedules[row.key].runs,
            sound.timing.describe() if sound else "",
            problem or blocked or _lacks_code(row.target),
            row.paused,
            progress.next_tick(sound, row) if sound and not problem else None,
            row.last_run_at,
            row.last_job_id,
            row.last_workflow_id,
            status,
        )
        listed.append(line)
    return listed


def problem_of(row: Schedule) -> str | None:
    own = None if row.is_stored else declared.schedules[row.key].problem
    return own or progress.damage(row) or row.problem


def needs_a_restart(row: Schedule) -> bool:
    """Return whether resuming it would do something, although it may not be paused."""
    return bool(row.problem or progress.damaged_progress(row))


def stopped() -> dict[str, str]:
    """Return why schedules have stopped, by name. Past the first few, they are only counted."""
    problems = {}
    for name, row in rows(Schedule).in_bulk(list(declared.schedules)).items():
        if row.is_stored:
            problems[name] = (
                f"The schedule {name!r} was set at run time, so its declaration in the code has "
                "no effect. Delete the schedule to follow the code."
            )
        elif problem := progress.damage(row) or row.problem:
            problems[name] = problem
    found = list(_stopped_rows()[: STOPPED_NAMED + 1])
    problems |= {str(row): problem for row in found[:STOPPED_NAMED] if (problem := problem_of(row))}
    if found[STOPPED_NAMED:]:
        problems["(others)"] = (
            f"In all, {Count.of(_stopped_rows(), MAX_COUNTED)} schedules that were set at run time "
            "have stopped. To see them, run manage.py queuety schedule list --stopped"
        )
    return problems


def stored_groups() -> list[Group]:
    """Group the schedules that were set at run time, so that each kind is checked only once."""
    groups: dict[tuple[str, object], Group] = {}
    found, after = _stored_rows().values_list("key", "runs", "target", "payload"), Q()
    while page := list(found.filter(after)[:ROWS_AT_ONCE]):
        for _, *texts in page:
            runs, target, payload = (text or "" for text in texts)
            groups.setdefault((target, _shape_of(payload)), Group(runs, target, payload)).count += 1
        after = Q(key__gt=page[-1][0])
    return list(groups.values())


def _shape_of(payload: str) -> object:
    """Return the number and the names of a payload's arguments, or None if it is damaged."""
    try:
        args, kwargs = arguments.read(payload)
        return len(args), *kwargs
    except (ValueError, TypeError, LookupError, AttributeError):
        return None


def kind_of_run(row: Schedule) -> str:
    """Return whether a schedule dispatches a "job" or a "workflow"."""
    if row.is_stored:
        return "job" if targets.is_job(row.target or "") else "workflow"
    return "job" if isinstance(declared.schedules[row.key].target, JobCall) else "workflow"


def _stored_rows() -> QuerySet[Schedule]:
    return rows(Schedule).exclude(target=None).order_by("key")


def _lacks_code(target: str | None) -> str | None:
    with suppress(Exception):  # A damaged target is reported when it ticks.
        if target and (name := targets.missing_code(target)):
            return f"This code has no {name}. Its ticks are blocked until a worker has it."
    return None


def _stopped_rows() -> QuerySet[Schedule]:
    """Include the rows that no worker will look at soon, and so has noted no problem on."""
    is_ahead = Q(done_until__gt=clock.now() + progress.FURTHEST_AHEAD)
    is_lost = Q(next_at=None, paused=False, buffered=None)
    return _stored_rows().filter(Q(problem__isnull=False) | is_ahead | is_lost)
