"""Durations as users give them."""

from datetime import timedelta
from decimal import Decimal
from typing import Any

from queuety.exceptions import InvalidValue
from queuety.text import brief

Seconds = float | timedelta

LONGEST = timedelta(days=36_525)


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
        raise InvalidValue(f"{label} must be more than zero, not {total.total_seconds():g} s.")
    return total


def span(value: Seconds, label: str) -> timedelta:
    """Read a number of seconds or a timedelta, of either sign."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    return _times(seconds, timedelta(seconds=1), label)


def _times(count: Any, unit: timedelta, label: str) -> timedelta:
    if isinstance(count, bool) or not isinstance(count, int | float | Decimal) or count != count:
        raise InvalidValue(f"{label} must be a number, not {brief(count)}.")
    if not -LONGEST / unit <= count <= LONGEST / unit:
        raise InvalidValue(f"{label} must not exceed 100 years.")
    return unit * float(count)
