"""Durations and moments as users give them."""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

from django.conf import settings
from django.utils import timezone

from queuety.exceptions import InvalidValue
from queuety.text import brief

Seconds = float | timedelta

MAX_DURATION = timedelta(days=36_525)
# Every database and time zone can express these.
EARLIEST = datetime(1970, 1, 1, tzinfo=UTC)
LATEST = datetime(9000, 1, 1, tzinfo=UTC)


def duration(
    seconds: Seconds = 0, minutes: float = 0, hours: float = 0, days: float = 0
) -> timedelta:
    """Sum the parts into a positive span of elapsed time."""
    total = (
        span(seconds, "seconds")
        + _times(minutes, timedelta(minutes=1), "minutes")
        + _times(hours, timedelta(hours=1), "hours")
        + _times(days, timedelta(days=1), "days")
    )
    return positive(total, "A duration")


def positive(value: Seconds, label: str) -> timedelta:
    total = span(value, label)
    if total <= timedelta(0):
        raise InvalidValue(f"{label} must be more than zero, not {total.total_seconds():.12g} s.")
    return total


def span(value: Seconds, label: str) -> timedelta:
    """Read a number of seconds or a timedelta, of either sign."""
    if isinstance(value, str):
        raise InvalidValue(
            f"{label} must be a number of seconds or a timedelta, not {brief(value)}."
        )
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    return _times(seconds, timedelta(seconds=1), label)


def _times(count: Any, unit: timedelta, label: str) -> timedelta:
    if isinstance(count, bool) or not isinstance(count, int | float | Decimal) or _is_nan(count):
        raise InvalidValue(f"{label} must be a number, not {brief(count)}.")
    if not -MAX_DURATION / unit <= count <= MAX_DURATION / unit:
        raise InvalidValue(f"{label} must not exceed 100 years.")
    return unit * float(count)


def _is_nan(number: float | Decimal) -> bool:
    # Comparing a signalling NaN raises an exception.
    return number.is_nan() if isinstance(number, Decimal) else number != number


def valid_moment(moment: object, label: str) -> datetime:
    """Return the same instant as a plain datetime in UTC, which every database driver takes."""
    if not isinstance(moment, datetime):
        raise InvalidValue(f"{label} must be an aware datetime, not {brief(moment)}.")
    if moment.utcoffset() is None and not settings.USE_TZ:
        moment = timezone.make_aware(moment, timezone.get_default_timezone())  # As Django reads it.
    if (offset := moment.utcoffset()) is None:
        raise InvalidValue(f"{label} needs a time zone, and {moment} has none. Make it aware.")
    if not EARLIEST <= moment <= LATEST:
        raise InvalidValue(f"{label} must be between 1970 and the year 9000, not {moment}.")
    return datetime.combine(moment.date(), moment.time(), UTC) - offset


def parse(text: str) -> timedelta:
    """Read a duration as people type it: `90s`, `15 min`, `1h30m`, `1.5 hours`, `2d`."""
    return duration(*parse_parts(text))


def parse_parts(text: str) -> list[float]:
    """Read a duration's seconds, minutes, hours and days, for when a day may be a working day."""
    part = r"(\d{1,9}(?:\.\d+)?|\.\d+)\s*(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?)"
    if len(text) > 200 or not re.fullmatch(rf"(\s*{part})+\s*", text.lower()):
        raise InvalidValue(f"{brief(text)} is not a duration. Give its unit: 90s, 15m, 1h30m, 2d.")
    found = re.findall(part, text.lower())
    return [sum(float(n) for n, unit in found if unit[0] == letter) for letter in "smhd"]
