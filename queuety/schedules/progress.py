"""How far a schedule has got, and which tick it owes next. No I/O."""

import json
import shlex
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from queuety import clock
from queuety.schedules.declared import schedules
from queuety.schedules.timetable import Timetable, read_timetable

if TYPE_CHECKING:
    from queuety.models import Schedule

RULES_KEPT = 10
ABANDONED_AFTER = timedelta(minutes=1)
#: The clocks of hosts may differ by this much before a schedule is reported as stopped.
FURTHEST_AHEAD = timedelta(minutes=5)


def timetable_of(row: "Schedule") -> Timetable | None:
    """Return None if the row cannot be read, or if this code does not declare a sound schedule."""
    if not row.is_stored:
        declared = schedules.get(row.key)
        return declared.timetable if declared and not declared.problem else None
    try:
        return read_timetable(row.timetable or "")
    except (ValueError, TypeError, LookupError, OverflowError):
        return None


def damage(row: "Schedule") -> str | None:
    """Return why a schedule's row keeps it from ticking, and what to do about that."""
    if row.is_stored:
        timetable = timetable_of(row)
        if cause := timetable.problem if timetable else "Its timetable is damaged.":
            return stopped(row, f"{cause} Call set_schedule() for it again, or delete it.")
    if cause := damaged_progress(row):
        tenant = f" --tenant {shlex.quote(row.tenant)}" if row.tenant else ""
        command = f"manage.py queuety schedule resume {shlex.quote(row.name)}{tenant}"
        return stopped(row, f"{cause} To start it again from now, run {command}")
    return None


def stopped(row: "Schedule", reason: str) -> str:
    return f"The schedule {row.label} has stopped. {reason}"


def damaged_progress(row: "Schedule") -> str | None:
    if row.is_stored and not (row.next_at or row.paused or row.buffered):
        return "Its next time is missing."
    try:
        times = [row.done_until, *map(datetime.fromisoformat, json.loads(row.rules).values())]
        if max(times) <= clock.now() + FURTHEST_AHEAD:
            return None
        return f"A host whose clock was ahead has taken it to {max(times):%Y-%m-%d %H:%M} UTC."
    except (TypeError, ValueError, AttributeError):
        return "Its row is damaged."


def mend(row: "Schedule") -> None:
    """Start a schedule again from now, if its progress is damaged."""
    if damaged_progress(row):
        row.rules, row.done_until = "{}", clock.now()
        look_at(row, row.done_until)


def look_at(row: "Schedule", moment: datetime | None) -> None:
    """Say when a worker next has to look at a schedule."""
    row.next_at, row.buffered, row.problem = None if row.paused else moment, None, None


def next_tick(timetable: Timetable, row: "Schedule") -> datetime | None:
    first_seen = first_seen_at(timetable, row) or clock.now()
    since = max(row.done_until, first_seen)
    return None if row.paused else timetable.timing.next_after(since, first_seen)


def last_tick(timetable: Timetable, row: "Schedule", first: datetime, now: datetime) -> datetime:
    """Return the latest tick from `first` up to `now`. It bisects, since there may be millions."""
    timing, first_seen = timetable.timing, first_seen_at(timetable, row) or now
    found, until = first, now
    while (tick := timing.next_after(found, first_seen)) and tick <= until:
        middle = tick + (until - tick) / 2
        later = timing.next_after(middle, first_seen)
        found, until = (later, until) if later and later <= until else (tick, middle)
    return found


def first_seen_at(timetable: Timetable, row: "Schedule") -> datetime | None:
    """Return when this timing was first seen. Ticks from before that time are not made up."""
    text = json.loads(row.rules).get(str(timetable.timing))
    return datetime.fromisoformat(text) if text else None


def note_timing(timetable: Timetable, row: "Schedule", now: datetime) -> None:
    """Record a timing that is new, or that has come back after another one replaced it."""
    rules, own = json.loads(row.rules), str(timetable.timing)
    if own in rules:
        tick = None if own == [*rules][-1] else next_tick(timetable, row)
        if not tick or now - tick <= ABANDONED_AFTER:
            return
        del rules[own]
    row.rules = json.dumps(dict([*rules.items(), (own, now.isoformat())][-RULES_KEPT:]))
