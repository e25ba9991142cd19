"""The QUEUETY setting."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from difflib import get_close_matches
from functools import cache
from typing import Any

from django.conf import settings as django_settings
from django.core.signals import setting_changed
from django.dispatch import receiver

from queuety.exceptions import InvalidValue
from queuety.text import brief

PRUNABLE = ("completed", "failed", "cancelled", "buried", "events")

_DAY = 86_400
_RANGES: dict[str, tuple[str, float, float]] = {
    "DEADLINE_CHECK_INTERVAL": ("seconds", 0.01, 365 * _DAY),
    "WORKER_TIMEOUT": ("seconds", 0.5, _DAY),
    "URGENCY_WINDOW": ("seconds", 0, 365 * _DAY),
    "MAX_STATE_BYTES": ("bytes", 2, 256 * 2**20),
}


@dataclass(frozen=True, slots=True)
class Settings:
    deadline_check_interval: float = 60
    worker_timeout: float = 60
    urgency_window: float = 3600
    max_state_bytes: int = 16 * 2**20
    renamed: Mapping[str, str] = field(default_factory=dict)
    middleware: Sequence[str] = ()
    webhooks: Sequence[Mapping[str, Any]] = ()
    retention: Mapping[str, timedelta] = field(default_factory=dict)


@cache
def settings() -> Settings:
    for problem in problems():
        raise InvalidValue(problem)
    given = getattr(django_settings, "QUEUETY", {})
    return Settings(**{key.lower(): value for key, value in given.items()})


def problems() -> Iterator[str]:
    given = getattr(django_settings, "QUEUETY", {})
    if not isinstance(given, Mapping):
        yield f"QUEUETY must be a dict, not {brief(given)}."
        return
    known = [setting.name.upper() for setting in fields(Settings)]
    for key, value in given.items():
        if key not in known:
            likely = get_close_matches(str(key).upper(), known, n=1) or known
            yield f"QUEUETY has no key {key!r}. Did you mean {' or '.join(likely)}?"
        elif expected := _unmet_expectation(key, value):
            # That setting holds secrets.
            shown = "" if key == "WEBHOOKS" else f", not {brief(value)}"
            yield f"QUEUETY[{key!r}] must be {expected}{shown}."


def _unmet_expectation(key: str, value: object) -> str | None:
    if key in _RANGES:
        unit, least, most = _RANGES[key]
        if isinstance(value, int | float) and value is not True and least <= value <= most:
            return None
        return f"a number of {unit} from {least:,} to {most:,}"
    is_met, expected = _SHAPES[key]
    return None if is_met(value) else expected


def _are_strings(values: object) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(each, str) for each in values)


def _is_retention(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        status in PRUNABLE and isinstance(age, timedelta) and 0 <= age.days < 36_525
        for status, age in value.items()
    )


_SHAPES: dict[str, tuple[Callable[[object], bool], str]] = {
    "RENAMED": (
        lambda value: isinstance(value, Mapping) and _are_strings([*value, *value.values()]),
        "a dict from old dotted paths to new ones",
    ),
    "MIDDLEWARE": (_are_strings, "a list of dotted paths"),
    "WEBHOOKS": (
        lambda value: isinstance(value, list | tuple) and all(isinstance(v, dict) for v in value),
        "a list of dicts",
    ),
    "RETENTION": (
        _is_retention,
        f"a dict from kinds of work ({', '.join(PRUNABLE)}) to timedeltas",
    ),
}


@receiver(setting_changed)
def _reload(setting: str, **kwargs: object) -> None:
    if setting == "QUEUETY":
        settings.cache_clear()
