"""The webhooks that QUEUETY["WEBHOOKS"] lists."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from django.core.signals import setting_changed
from django.dispatch import receiver

from queuety.conf import settings
from queuety.durations import positive
from queuety.exceptions import InvalidValue, Mismatch
from queuety.jobs import limits
from queuety.jobs.limits import Concurrency
from queuety.jobs.options import AS_FUNCTION, DEFAULT_QUEUE, valid_options, write_options
from queuety.signals import OUTCOMES
from queuety.text import brief, digest_of

SENDER = "queuety.webhooks.send"
#: The waits add up to about three days.
BACKOFF = (5, 60, 300, 1800, 7200, 18_000, 36_000, 72_000, 86_400)


@dataclass(frozen=True)
class Endpoint:
    #: Stands for the URL in the database, since a URL may itself be a secret.
    key: str
    url: str = field(repr=False)
    secret: str = field(repr=False)
    events: frozenset[str]
    timeout: float
    queue: str
    priority: int
    options: str
    limits: str | None


@cache
def endpoints() -> Sequence[Endpoint]:
    found = [_read(**given) for given in settings().webhooks]
    if len({each.key for each in found}) < len(found):
        raise InvalidValue("Two webhooks have the same url. List all its events in one.")
    return found


def find_endpoint(key: str) -> Endpoint:
    if found := next((each for each in endpoints() if each.key == key), None):
        return found
    raise Mismatch("Its webhook is not in QUEUETY['WEBHOOKS'].")


def _read(
    url: object = None, secret: object = None, events: Any = None, timeout: Any = 10, **given: Any
) -> Endpoint:
    if not isinstance(url, str) or not url.startswith(("https://", "http://")):
        raise InvalidValue("Each webhook needs a url that starts with https:// or http://.")
    if not _has_address(url):
        raise InvalidValue(
            "A webhook's url has no valid host and port. If it has a user and password, "
            "percent-encode them."
        )
    if not isinstance(secret, str) or not secret:
        raise InvalidValue(f"The webhook for {urlsplit(url).hostname} needs a secret.")
    if events is None:
        events = [name for name in OUTCOMES if not name.startswith("job.")]
    if not isinstance(events, list | tuple) or set(map(str, events)) - OUTCOMES.keys():
        raise InvalidValue(f"events must list some of {', '.join(OUTCOMES)}, not {brief(events)}.")
    key, seconds = digest_of(url)[:16], positive(timeout, "timeout").total_seconds()
    usual = {
        # Few deliveries run at a time, so that a slow receiver leaves most threads to steps.
        "concurrency": Concurrency(2, key=f"webhook {key}"),
        "priority": 100,
        "backoff": BACKOFF,
        "max_attempts": len(BACKOFF) + 1,
    }
    # The job's own timeout is for a receiver that answers a byte at a time.
    options = valid_options(usual | given | {"timeout": 3 * seconds, "atomic": False})
    if not all(map(limits.has_fixed_key, (rules := limits.rules_in(options)).values())):
        raise InvalidValue("The key of a webhook's limit cannot be a function.")
    return Endpoint(
        key,
        url,
        secret,
        frozenset(events),
        seconds,
        options.get("queue", DEFAULT_QUEUE),
        options["priority"],
        write_options(options | AS_FUNCTION),
        limits.write(key, rules, str),
    )


def _has_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:  # Its message could quote a part of the password.
        return False


@receiver(setting_changed)
def _reload(**kwargs: object) -> None:
    endpoints.cache_clear()
