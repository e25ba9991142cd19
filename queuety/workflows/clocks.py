"""The rules of one SLA's clock: how it counts, and when it is met or missed. No I/O."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import lru_cache

from queuety.db.records import UNSAVED, ClockRecord
from queuety.statuses import Event, SlaStatus
from queuety.workflows import calendars
from queuety.workflows.calendars import BusinessHours
from queuety.workflows.definition import SlaSpec, read_node, write_node

#: A clock's `used` counts every pause, but only the latest are kept to be drawn.
PAUSES_KEPT = 200

_TICK = timedelta.resolution
_IN_TIME = (SlaStatus.RUNNING, SlaStatus.PAUSED)


@lru_cache(maxsize=1024)
def read_spec(text: str) -> SlaSpec:
    spec: SlaSpec = read_node(text)
    return spec


@dataclass(slots=True)
class Clock:
    """One measurement. Each method takes the recorded time of what has happened."""

    row: ClockRecord

    @classmethod
    def start(cls, spec: SlaSpec, at: datetime, workflow_id: int, tenant: str) -> "Clock":
        clock = cls(ClockRecord(UNSAVED, workflow_id, spec.name, tenant, spec.written, at, at))
        clock._plan(at)
        return clock

    @property
    def spec(self) -> SlaSpec:
        return read_spec(self.row.spec)

    @property
    def calendar(self) -> BusinessHours | None:
        return calendars.read_calendar(self.spec.calendar)

    @property
    def goal(self) -> timedelta:
        return timedelta(seconds=self.spec.seconds)

    @property
    def pauses(self) -> list[datetime]:
        """When each pause began and ended, in turn."""
        return list(map(datetime.fromisoformat, self.row.pauses.split()))

    @property
    def alarm_at(self) -> datetime | None:
        """When its next warning or miss is due, or None if it is not running."""
        row = self.row
        return (row.warn_at or row.due_at) if row.status is SlaStatus.RUNNING else None

    def used(self, at: datetime) -> timedelta:
        since, before = self.row.counting_since, self.row.used_microseconds * _TICK
        return before + calendars.elapsed(self.calendar, since, at) if since else before

    def settle(self, by: datetime) -> list[Event]:
        """Return the warning and the miss that have fallen due by this time, each only once."""
        row, events = self.row, []
        if row.warn_at and row.warn_at <= by:
            row.warn_at, row.is_warned = None, True
            events.append(Event.SLA_WARNING)
        if row.status in _IN_TIME and not row.ended_at and row.due_at and row.due_at <= by:
            row.status = SlaStatus.MISSED
            events.append(Event.SLA_MISSED)
        return events

    def pause(self, at: datetime) -> bool:
        """Stop counting. Return False if the clock is paused already, or was resumed later."""
        row = self.row
        if not (row.counting_since and self._note_pause(at)):
            return False
        self._stop(at)
        if row.status is SlaStatus.RUNNING:
            row.status, row.due_at = SlaStatus.PAUSED, None
        return True

    def resume(self, at: datetime) -> None:
        if not self.row.counting_since and self._note_pause(at):
            self._go_on(at)

    def change(self, seconds: float, calendar: str | None, at: datetime) -> bool:
        """Set a goal, towards which the time used so far counts. Return whether it differs."""
        row, spec = self.row, replace(self.spec, seconds=seconds, calendar=calendar)
        if spec == self.spec:
            return False
        if calendar != self.spec.calendar and (since := row.counting_since):
            self._stop(at)
            row.counting_since = max(since, at)
        row.spec = write_node(spec)
        self._plan(at)
        return True

    def end(self, status: SlaStatus, at: datetime) -> None:
        """Meet or cancel the clock. A miss is final, so it keeps that status."""
        row = self.row
        self._stop(at)
        row.ended_at = max(at, row.started_at)
        row.status = status if row.status in _IN_TIME else row.status

    def reopen(self) -> None:
        """If the clock was cancelled, take that back, as though it had gone on counting."""
        row = self.row
        if (at := row.ended_at) and row.status is SlaStatus.CANCELLED:
            row.status, row.ended_at = SlaStatus.PAUSED, None
            if len(self.pauses) % 2 == 0:
                self._go_on(at)

    def _note_pause(self, at: datetime) -> bool:
        """Record the start or the end of a pause. Return False if a later one is recorded."""
        times = self.row.pauses.split()
        if times and at < datetime.fromisoformat(times[-1]):
            return False
        self.row.pauses = " ".join([*times[2 * (len(times) >= 2 * PAUSES_KEPT) :], at.isoformat()])
        return True

    def _stop(self, at: datetime) -> None:
        row = self.row
        row.used_microseconds = self.used(at) // _TICK
        row.counting_since = row.warn_at = None

    def _go_on(self, at: datetime) -> None:
        row = self.row
        row.counting_since = max(at, row.started_at)
        row.status = SlaStatus.RUNNING if row.status in _IN_TIME else row.status
        self._plan(at)

    def _plan(self, at: datetime) -> None:
        row, share = self.row, self.spec.warn_at
        if row.status in _IN_TIME:
            row.due_at = self._reaches(self.goal, at)
            row.warn_at = (
                self._reaches(self.goal * share, at) if share and not row.is_warned else None
            )

    def _reaches(self, amount: timedelta, at: datetime) -> datetime | None:
        """Return when this much time is used, but not before `at`. None means not while paused."""
        since, left = self.row.counting_since, amount - self.row.used_microseconds * _TICK
        if since:
            return max(at, calendars.after(self.calendar, since, left))
        return at if left <= timedelta() else None
