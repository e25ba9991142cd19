"""Opening hours, and the arithmetic of working time. No I/O."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from itertools import pairwise
from zoneinfo import ZoneInfo

from queuety.durations import MAX_DURATION, Seconds, duration, span, valid_moment
from queuety.exceptions import InvalidDefinition, InvalidValue
from queuety.extras import extra
from queuety.text import brief
from queuety.validation import at_most

MAX_CLOSED = 2000

_DAY, _WEEK = timedelta(days=1), timedelta(days=7)
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DASH = r"\s*[-\u2013\u2014]\s*"
_TIME = r"(\d{1,2})(?:[:.]([0-5]\d))?"

#: The start and the end of a period, from the midnight that begins its day.
Period = tuple[timedelta, timedelta]


class BusinessHours:
    """A calendar of working time, for SLAs and deadlines.

    `hours` maps days, such as `"mon-fri"` or `"sat, sun"`, to their periods by the clocks of
    `timezone`, such as `"09:00-12:00, 13:00-17:00"`. A period may pass midnight, and belongs to the
    day on which it starts. `holidays` is a country or a region, such as `"DE"` or `"GB-ENG"`, and
    needs the `holidays` extra. `closed` lists further dates.
    """

    def __init__(
        self,
        timezone: str | ZoneInfo,
        hours: Mapping[str, str],
        holidays: str | None = None,
        closed: Iterable[date | str] = (),
    ) -> None:
        self._zone, self._week, self._closed = _zone_of(timezone), _week_of(hours), _dates(closed)
        self._region = None if holidays is None else _valid_region(holidays)
        self._day_lengths = [sum((b - a for a, b in day), timedelta()) for day in self._week if day]
        given = [self._zone.key, dict(hours), self._region, sorted(map(str, self._closed))]
        self._written = json.dumps(given, separators=(",", ":"), sort_keys=True)

    def __repr__(self) -> str:
        return f"BusinessHours{tuple(json.loads(self._written))}"

    def add(
        self,
        moment: datetime,
        seconds: float = 0,
        minutes: float = 0,
        hours: float = 0,
        days: float = 0,
    ) -> datetime:
        """Return the first instant, in UTC, at which this much working time has passed."""
        length = length_of(self, seconds, minutes, hours, days)
        return after(self, valid_moment(moment, "The moment"), length)

    def between(self, start: datetime, end: datetime) -> timedelta:
        """Return the working time from one moment to another. It is negative if `end` is first."""
        start, end = valid_moment(start, "start"), valid_moment(end, "end")
        if abs(end - start) > MAX_DURATION:
            raise InvalidValue("start and end must not be more than 100 years apart.")
        return elapsed(self, start, end) - elapsed(self, end, start)

    def _periods_of(self, day: date) -> list[Period]:
        periods = self._week[day.weekday()]
        is_holiday = periods and self._region and day in _holidays(self._region, day.year)
        return [] if is_holiday or day in self._closed else periods


@lru_cache(maxsize=256)
def read_calendar(text: str | None) -> BusinessHours | None:
    return BusinessHours(*json.loads(text)) if text else None


def write_calendar(given: object) -> str | None:
    if not isinstance(given, BusinessHours | None):
        raise InvalidValue(f"calendar must be a queuety.BusinessHours, not {brief(given)}.")
    return given._written if given else None


# In this arithmetic, all time counts if there is no calendar.


def length_of(
    calendar: BusinessHours | None, seconds: Seconds, minutes: float, hours: float, days: float
) -> timedelta:
    """Sum the parts of a duration. With a calendar, a day is a working day."""
    if not calendar:
        return duration(seconds, minutes, hours, days)
    if isinstance(seconds, timedelta):
        raise InvalidValue(
            "With a calendar, give hours= or days=. A timedelta cannot tell 24 working hours from "
            "one working day."
        )
    lengths = calendar._day_lengths
    if days and len(set(lengths)) > 1:
        raise InvalidValue("This calendar's working days differ in length, so give hours=.")
    in_days = lengths[0] * (duration(days=days) / _DAY) if days else timedelta()
    length = duration(span(seconds, "seconds") + in_days, minutes, hours)
    if length / sum(lengths, timedelta()) > MAX_DURATION / _WEEK / 2:
        raise InvalidValue("That is more working time than this calendar has in 50 years.")
    return length


def after(calendar: BusinessHours | None, start: datetime, length: timedelta) -> datetime:
    if not calendar or length <= timedelta():
        return start + max(length, timedelta())
    for opens, closes in open_times(calendar, start, start + MAX_DURATION):
        if length <= closes - opens:
            return opens + length
        length -= closes - opens
    raise InvalidValue("The calendar is not open for that long in the next 100 years.")


def elapsed(calendar: BusinessHours | None, start: datetime, end: datetime) -> timedelta:
    return sum((b - a for a, b in open_times(calendar, start, end)), timedelta())


def open_times(
    calendar: BusinessHours | None, start: datetime, end: datetime
) -> Iterator[tuple[datetime, datetime]]:
    """Yield, in order, the times between two UTC moments that are open by the local clocks."""
    if not calendar:
        yield from [(start, end)] if start < end else []
        return
    while start < end:
        offset = start.astimezone(calendar._zone).utcoffset() or timedelta()
        today = (start + offset).date()
        midnight = datetime.combine(today, time(), UTC) - offset
        stop = _while_offset_holds(calendar._zone, offset, start, min(end, midnight + _DAY))
        for day, begins in ((today - _DAY, midnight - _DAY), (today, midnight)):
            for opens, closes in calendar._periods_of(day):
                if (a := max(start, begins + opens)) < (b := min(stop, begins + closes)):
                    yield a, b
        start = stop


def _while_offset_holds(
    zone: ZoneInfo, offset: timedelta, start: datetime, end: datetime
) -> datetime:
    """Return `end`, or the earlier moment at which the zone's clocks change."""
    if end.astimezone(zone).utcoffset() == offset:
        return end
    while (middle := start + (end - start) // 2) > start:
        holds = middle.astimezone(zone).utcoffset() == offset
        start, end = (middle, end) if holds else (start, middle)
    return end


# Reading what users declare


def _zone_of(given: object) -> ZoneInfo:
    try:
        return ZoneInfo(getattr(given, "key", None) or str(given).strip())
    except (LookupError, ValueError, OSError):
        raise InvalidDefinition(
            f"There is no time zone {brief(given)}. Give a name such as 'Europe/London'."
        ) from None


def _week_of(hours: object) -> list[list[Period]]:
    if not isinstance(hours, Mapping) or not hours:
        raise InvalidDefinition(
            f"A calendar with the hours {brief(hours)} is never open. Give them as in "
            "{'mon-fri': '09:00-17:00'}."
        )
    week: list[list[Period]] = [[] for _ in _DAYS]
    for days, periods in hours.items():
        for day in _days_in(days):
            week[day] = sorted([*week[day], *map(_period, str(periods).split(","))])
    every = [(n * _DAY + a, n * _DAY + b) for n in range(8) for a, b in week[n % 7]]
    for (_, closes), (opens, _) in pairwise(every):
        if opens < closes:
            name = _DAYS[opens.days % 7].capitalize()
            raise InvalidDefinition(f"Two periods overlap on {name}, in {brief(hours)}.")
    return week


def _days_in(text: object) -> Iterator[int]:
    for part in str(text).lower().split(","):
        words = re.split(_DASH, part.strip()[:100])
        ends = [n for w in words for n, day in enumerate(_DAYS) if w[2:] and day.startswith(w)]
        if len(ends) != len(words) or len(ends) > 2:
            raise InvalidDefinition(f"{brief(text)} must be days such as 'mon-fri' or 'sat, sun'.")
        yield from ((ends[0] + n) % 7 for n in range((ends[-1] - ends[0]) % 7 + 1))


def _period(text: str) -> Period:
    if found := re.fullmatch(_TIME + _DASH + _TIME, text.strip()):
        parts = [int(each or 0) for each in found.groups()]
        opens, closes = (timedelta(hours=parts[n], minutes=parts[n + 1]) for n in (0, 2))
        # "9-1" and "09:00-05:00" are likely to be meant on the 12-hour clock.
        is_doubtful = len(found[3]) == 1 or (parts[0] < 12 and parts[2] >= 4)
        if opens < closes <= _DAY or (closes < opens < _DAY and not is_doubtful):
            return opens, closes if closes > opens else closes + _DAY
    raise InvalidDefinition(
        f"{brief(text)} must be a period on the 24-hour clock, such as '09:00-17:30' or "
        "'22:00-06:00'. A whole day is '00:00-24:00'. Leave out a day that is closed, and split "
        "at midnight a period that lasts from one morning to the next."
    )


def _dates(given: Iterable[date | str]) -> frozenset[date]:
    listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    dates = set()
    for each in at_most(listed, "closed", InvalidDefinition, MAX_CLOSED, "Use holidays=."):
        try:
            dates.add(date.fromisoformat(str(each).strip()))
        except ValueError:
            raise InvalidDefinition(f"closed must list dates, not {brief(each)}.") from None
    return frozenset(dates)


def _valid_region(given: object) -> str:
    try:
        _holidays(region := str(given).strip().upper(), 2000)
    except NotImplementedError:
        raise InvalidDefinition(
            f"The holidays package has no country or region {brief(given)}. Give a code such as "
            "'DE' or 'GB-ENG', and list your own dates in closed=."
        ) from None
    return region


@lru_cache(maxsize=1024)
def _holidays(region: str, year: int) -> frozenset[date]:
    with extra("holidays"):
        from holidays import country_holidays

    country, _, part = region.partition("-")
    return frozenset(country_holidays(country, part or None, year))
