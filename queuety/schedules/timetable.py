"""When a schedule ticks, and what becomes of ticks that overlap or are missed."""

import json
from dataclasses import dataclass
from datetime import timedelta, tzinfo
from datetime import timezone as fixed_zone
from functools import cached_property, lru_cache
from typing import Literal, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSimError
from django.conf import settings

from queuety import clock
from queuety.durations import Seconds, positive
from queuety.exceptions import InvalidDefinition, InvalidValue
from queuety.schedules.timing import NICKNAMES, Cron, Interval
from queuety.text import brief, one_line
from queuety.validation import valid_flag

Overlap = Literal["allow", "skip", "buffer"]

MAX_TEXT_LENGTH = 2000
MIN_INTERVAL = timedelta(seconds=0.01)

# `ZoneInfo` itself keeps only eight zones, and reads a file for each of the others.
_zone_named = lru_cache(maxsize=1024)(ZoneInfo)


@dataclass(frozen=True)
class Timetable:
    cron: str | None
    every: Interval | None
    timezone: str | tzinfo | None
    overlap: Overlap
    catch_up: bool

    @cached_property
    def timing(self) -> Cron | Interval:
        return self.every or Cron(self.cron or "", self._zone)

    @property
    def _zone(self) -> tzinfo:
        """The zone of `cron`. It needs Django's settings, which have the default."""
        zone = self.timezone or settings.TIME_ZONE or "UTC"
        return _zone_named(zone) if isinstance(zone, str) else zone

    @cached_property
    def problem(self) -> str | None:
        """Why it could never tick, in words that are fit to show in a form, or None."""
        if self.every:
            return None
        try:
            clock.now().astimezone(self._zone)
        except (ZoneInfoNotFoundError, ValueError, OSError, NotImplementedError) as error:
            if isinstance(self.timezone, tzinfo):
                return (
                    f"Its time zone cannot convert a time from UTC ({error}). "
                    "Pass the zone's name, such as 'Europe/Paris'."
                )
            name = one_line(self.timezone or settings.TIME_ZONE)
            return f"There is no time zone {name!r}. Write it like 'Europe/Paris'."
        shown = repr(one_line(self.cron))
        try:
            if self.timing.next_after(clock.now(), clock.now()) is None:
                return f"No date matches the cron expression {shown}."
        except (CronSimError, ValueError) as error:
            cause = f": {error}" if isinstance(error, CronSimError) else ""
            return f"The cron expression {shown} is not valid{cause}. Write it like '0 2 * * *'."
        return None

    def written(self) -> str:
        """Return it as a row holds it. The default zone is fixed as it is now."""
        when = (
            {"every": self.every.length.total_seconds()}
            if self.every
            else {"cron": self.cron, "timezone": _written_zone(self._zone)}
        )
        return json.dumps(when | {"overlap": self.overlap, "catch_up": self.catch_up})


def valid_timetable(
    cron: str | None,
    every: Seconds | None,
    timezone: str | tzinfo | None,
    overlap: Overlap,
    catch_up: bool,
) -> Timetable:
    """Check the types of a schedule's arguments. `problem` checks what needs Django's settings."""
    if (cron is None) == (every is None):
        raise InvalidDefinition("A schedule needs one of cron= and every=.")
    if overlap not in get_args(Overlap):
        raise InvalidDefinition(
            f"overlap must be 'allow', 'skip' or 'buffer', not {brief(overlap)}."
        )
    if not isinstance(cron, str | None) or not isinstance(timezone, str | tzinfo | None):
        raise InvalidDefinition("cron must be a string, and timezone a zone or its name.")
    if any(isinstance(each, str) and len(each) > MAX_TEXT_LENGTH for each in (cron, timezone)):
        raise InvalidValue(f"cron and timezone must have at most {MAX_TEXT_LENGTH:,} characters.")
    if (length := None if every is None else positive(every, "every")) and length < MIN_INTERVAL:
        raise InvalidDefinition(f"every must be at least {MIN_INTERVAL.total_seconds()} s.")
    return Timetable(
        cron and NICKNAMES.get(cron.strip().lower(), " ".join(cron.split())),
        Interval(length) if length else None,
        timezone,
        overlap,
        valid_flag(catch_up, "catch_up"),
    )


@lru_cache(maxsize=4096)
def read_timetable(text: str) -> Timetable:
    """Read what `written` returned. Raise ValueError, TypeError or KeyError if it is damaged."""
    stored = {"cron": None, "every": None, "timezone": None} | json.loads(text)
    if isinstance(offset := stored["timezone"], float):
        stored["timezone"] = fixed_zone(timedelta(seconds=offset))
    return valid_timetable(**stored)


def _written_zone(zone: tzinfo) -> str | float:
    """Return the name of a zone from zoneinfo or pytz, or the seconds of a fixed offset."""
    if isinstance(name := getattr(zone, "key", None) or getattr(zone, "zone", None), str):
        return name
    if (offset := zone.utcoffset(None)) is not None:
        return offset.total_seconds()
    raise InvalidValue(
        f"The time zone {brief(zone)} has no name to store. Pass its name, such as 'Europe/Paris'."
    )
