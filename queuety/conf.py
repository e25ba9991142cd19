"""The QUEUETY setting."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from functools import cache

from django.conf import settings as django_settings
from django.core.signals import setting_changed
from django.dispatch import receiver

from queuety.exceptions import InvalidValue
from queuety.text import brief

_DAY = 86_400
_RANGES: dict[str, tuple[str, float, float]] = {
    "DEADLINE_CHECK_INTERVAL": ("seconds", 0.01, 365 * _DAY),
    "WORKER_TIMEOUT": ("seconds", 0.5, _DAY),
    "MAX_STATE_BYTES": ("bytes", 2, 256 * 2**20),
}


@dataclass(frozen=True, slots=True)
class Settings:
    deadline_check_interval: float = 60
    worker_timeout: float = 60
    max_state_bytes: int = 16 * 2**20
    renamed: Mapping[str, str] = field(default_factory=dict)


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
            yield f"QUEUETY[{key!r}] must be {expected}, not {brief(value)}."


def _unmet_expectation(key: str, value: object) -> str | None:
    if key in _RANGES:
        unit, least, most = _RANGES[key]
        if isinstance(value, int | float) and value is not True and least <= value <= most:
            return None
        return f"a number of {unit} from {least:,} to {most:,}"
    if isinstance(value, Mapping) and all(isinstance(p, str) for p in (*value, *value.values())):
        return None
    return "a dict from old dotted paths to new ones"


@receiver(setting_changed)
def _reload(setting: str, **kwargs: object) -> None:
    if setting == "QUEUETY":
        settings.cache_clear()
