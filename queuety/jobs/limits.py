"""Limits as users declare them, and the gates that they become on a job's row. No I/O."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from queuety.durations import Seconds, positive
from queuety.exceptions import InvalidDefinition
from queuety.jobs.keys import as_text, valid_length
from queuety.text import brief, number_for
from queuety.validation import valid_count

#: A name that handlers share, or a function that makes one from the handler's arguments.
Key = str | Callable[..., object] | None
#: A limit in the form of a stored option: its `count`, `per` and `key`.
Rule = Mapping[str, Any]

#: Concurrency comes first, or jobs waiting on one concurrency key could use up a shared rate limit.
OPTIONS = ("concurrency", "rate_limit")
KEY_SHOWN = 80


@dataclass(frozen=True)
class Concurrency:
    """Allow at most `limit` attempts at a time, across all workers. Pass it as `concurrency=`.

    Keys are compared by value, so `2` and `Decimal("2.00")` are one key, but `True` and `1` are
    two. A whole number or a UUID is the same key as its text.
    """

    limit: int
    """The most attempts that may run at once."""
    key: Key = None
    """A string, or a function that returns a key. Jobs and steps with equal keys share the limit.

    Without a key, the jobs of one handler share it.
    """

    def __post_init__(self) -> None:
        self.as_rule()

    def as_rule(self) -> Rule:
        return {"count": valid_count(self.limit, "limit"), "key": _valid_key(self.key)}


@dataclass(frozen=True)
class Rate:
    """Start at most `count` attempts in any period, on all workers. Pass it as `rate_limit=`."""

    count: int
    """The most attempts that may start in one period. Retries count too."""
    per: Seconds
    """The length of the period, in seconds or as a `timedelta`."""
    key: Key = None
    """Which jobs and steps share the limit, as for `Concurrency`."""

    def __post_init__(self) -> None:
        self.as_rule()

    def as_rule(self) -> Rule:
        return {
            "count": valid_count(self.count, "count"),
            "per": positive(self.per, "per").total_seconds(),
            "key": _valid_key(self.key),
        }


def _valid_key(key: object) -> object:
    if isinstance(key, str):
        return valid_length(key)
    if key is None or callable(key):
        return key
    raise InvalidDefinition(f"A limit's key must be a string or a function, not {brief(key)}.")


@dataclass(frozen=True, slots=True)
class Gate:
    id: int
    capacity: int
    #: For a rate, how long after an attempt's start its slot is freed.
    per: float | None
    #: The start of the key that a key function returned, for the admin.
    key: str | None = field(default=None, compare=False)


@lru_cache(maxsize=4096)
def gates(limits: str) -> tuple[Gate, ...]:
    """Return a job's gates, or none if they are damaged. The job is then blocked when it runs."""
    try:
        listed = json.loads(limits)
        return tuple(
            Gate(int(i), int(n), per and float(per), *more[:1]) for i, n, per, *more in listed
        )
    except (TypeError, ValueError):
        return ()


def frees_a_slot(limits: str) -> bool:
    """Return whether the end of an attempt frees a slot at once, which a rate's does not."""
    return any(gate.per is None for gate in gates(limits))


def write(handler: str, rules: Mapping[str, Rule], key_for: Callable[[str], object]) -> str | None:
    """Return a job's `limits` column. `key_for` returns the key of the option that it is given."""
    written = []
    for option, rule in rules.items():
        key = rule["key"] if has_fixed_key(rule) else key_for(option)
        scope = [handler] if key is None else as_text(key)
        shown = [] if has_fixed_key(rule) or key is None else [scope[:KEY_SHOWN]]
        per = rule.get("per")
        written.append((number_for(per, scope), rule["count"], per, *shown))
    return json.dumps(written) if written else None


def rules_in(options: Mapping[str, Any]) -> dict[str, Rule]:
    return {name: options[name] for name in OPTIONS if options.get(name)}


def has_fixed_key(rule: Rule) -> bool:
    return rule["key"] is None or isinstance(rule["key"], str)
