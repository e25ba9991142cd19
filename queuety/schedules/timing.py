"""When a schedule ticks. No I/O."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo

from cronsim import CronSim

HOUR = timedelta(hours=1)
LONGEST_SHIFT = 2 * HOUR
EVERY_HOUR = ("*", "*/1", "0-23")
#: What crontab accepts and cronsim does not.
NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


@dataclass(frozen=True, slots=True)
class Cron:
    expression: str
    zone: tzinfo

    def __str__(self) -> str:
        return f"{self.expression} ({self.zone})"

    def next_after(self, moment: datetime, first_seen: datetime) -> datetime | None:
        """Raises CronSimError if the expression is bad."""
        # cronsim is given only naive times. With a zone it needs `fold`, which freezegun drops.
        offset = self._offset(moment)
        earliest = _naive(moment) + min(offset, self._offset(moment - LONGEST_SHIFT))
        # A time that the clock repeats is taken the first time, and one that it skips comes late.
        walls = CronSim(self.expression, earliest)
        ticks = (wall.replace(tzinfo=self.zone).astimezone(UTC) for wall in walls)
        tick = next((tick for tick in ticks if tick > moment), None)
        if tick and self.expression.split()[-4] in EVERY_HOUR:  # However the clock changes.
            local = _naive(moment) + offset
            if (wall := next(CronSim(self.expression, local), None)) and wall - local <= HOUR:
                return min(tick, moment + (wall - local))
        return tick

    def _offset(self, moment: datetime) -> timedelta:
        return _naive(moment.astimezone(self.zone)) - _naive(moment)


def _naive(moment: datetime) -> datetime:
    return moment.replace(tzinfo=None)


@dataclass(frozen=True, slots=True)
class Interval:
    """Counts elapsed time from when the schedule was first seen, so it never drifts."""

    length: timedelta

    def __str__(self) -> str:
        return f"every {self.length.total_seconds():g} s"

    def next_after(self, moment: datetime, first_seen: datetime) -> datetime | None:
        return first_seen + ((moment - first_seen) // self.length + 1) * self.length
