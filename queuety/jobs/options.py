"""How a handler is queued, retried and limited."""

import json
import math
import random
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from datetime import timedelta
from functools import lru_cache
from typing import Any, Literal, TypedDict, Unpack, get_args

from queuety.durations import Seconds, positive, span
from queuety.exceptions import InvalidDefinition
from queuety.handlers.paths import H, declare
from queuety.jobs import limits
from queuety.jobs.limits import Concurrency, Rate, Rule
from queuety.text import brief, one_line
from queuety.validation import at_most, valid_flag, valid_name

DEFAULT_QUEUE = "default"
FIRST_BACKOFF = 2
MAX_BACKOFF = 3600
#: Stands for a key function that a worker will find among the handler's own options.
DECLARED_KEY = {"function": None}


Returns = Literal["dict", "bool", "value"]
Validator = Callable[[Any], object]


class StepOptions(TypedDict, total=False):
    """The types that users may give, for type checkers. `Options` declares what they mean."""

    queue: str
    priority: int
    max_attempts: int
    backoff: Seconds | Sequence[Seconds]
    timeout: Seconds | None
    atomic: bool
    concurrency: Concurrency | None
    rate_limit: Rate | None


def _priority(value: object) -> int:
    if isinstance(value, int) and not isinstance(value, bool) and -100 <= value <= 100:
        return int(value)
    raise InvalidDefinition(
        f"priority must be a whole number from -100 to 100, not {brief(value)}."
    )


def _max_attempts(value: object) -> int:
    if isinstance(value, int) and not isinstance(value, bool) and value > 0:
        return min(int(value), 2**62)  # This many are never reached, and they fit the column.
    raise InvalidDefinition(f"max_attempts must be a positive whole number, not {brief(value)}.")


def _backoff(value: Any) -> list[float]:
    given = value if isinstance(value, list | tuple) else [value]
    waits = [span(wait, "backoff").total_seconds() for wait in at_most(given, "backoff")]
    if waits and min(waits) >= 0:
        return waits
    raise InvalidDefinition(
        f"backoff must be a number of seconds, zero or more, or a list of them, not {brief(value)}."
    )


def _limit(value: object, kind: type[Concurrency | Rate], option: str) -> Rule | None:
    if value is None or isinstance(value, kind):
        return value.as_rule() if value else None
    raise InvalidDefinition(f"{option} must be a queuety.{kind.__name__}(...), not {brief(value)}.")


def _timeout(value: Seconds | None) -> float | None:
    return None if value is None else positive(value, "timeout").total_seconds()


def _option(default: Any, validate: Validator) -> Any:
    """Declare an option that users give. `validate` returns the value as it is to be stored."""
    return field(default=default, metadata={"validate": validate})


@dataclass(frozen=True, slots=True)
class Options:
    """What a job's row says about running it. Its queue and priority have their own columns."""

    max_attempts: int = _option(3, _max_attempts)
    backoff: Sequence[float] = _option((), _backoff)
    timeout: float | None = _option(None, _timeout)
    atomic: bool = _option(False, lambda value: valid_flag(value, "atomic"))
    concurrency: Rule | None = _option(None, lambda v: _limit(v, Concurrency, "concurrency"))
    rate_limit: Rule | None = _option(None, lambda v: _limit(v, Rate, "rate_limit"))
    takes: Literal["state", "call"] = "state"
    returns: Returns = "dict"
    #: The path of a function that is given the handler and the job, and returns what to call.
    runner: str | None = None
    #: The options that win over the handler's own. It is set only if dispatch could not import it.
    given: Sequence[str] | None = None
    #: Whether a hook is tried again after an exception. Otherwise its attempts are for crashes.
    retries_errors: bool = False
    #: Whether a job with one attempt runs again if its worker is stopped or dies, as a task does.
    reruns_if_lost: bool = False
    #: The `wait` and any `max_wait` of a debounced job, in seconds.
    debounce: Mapping[str, float] | None = None
    #: Why the job cannot run, if it is damaged or was written by a later version.
    problem: str | None = None

    @property
    def at_most_once(self) -> bool:
        return self.max_attempts == 1 and not self.reruns_if_lost

    @property
    def rules(self) -> dict[str, Rule]:
        return limits.rules_in({name: getattr(self, name) for name in limits.OPTIONS})

    def wait_after(self, attempt: int) -> timedelta:
        if self.backoff:
            return timedelta(seconds=self.backoff[min(attempt, len(self.backoff)) - 1])
        doubled = min(FIRST_BACKOFF * 2 ** min(attempt - 1, 20), MAX_BACKOFF)
        return timedelta(seconds=doubled * jitter())


_VALIDATORS: dict[str, Validator] = {
    "queue": lambda value: valid_name(value, "A queue's name"),
    "priority": _priority,
    **{each.name: each.metadata["validate"] for each in fields(Options) if each.metadata},
}


def timeout_error(seconds: float | None) -> TimeoutError:
    return TimeoutError(f"The handler ran past its timeout of {seconds:.12g} s")


def jitter() -> float:
    return random.uniform(0.8, 1)


@lru_cache(maxsize=1024)
def read_options(text: str) -> Options:
    with suppress(TypeError, ValueError, LookupError):
        if _is_sound(options := Options(**json.loads(text))):
            return options
    shown = one_line(text, 500)
    return Options(problem=f"This version of queuety cannot read the job's options: {shown}")


def _is_sound(options: Options) -> bool:
    """Return whether stored options have the types that the engine computes with."""
    numbers = [options.max_attempts, options.timeout or 0, *options.backoff]
    numbers += [rule["count"] for rule in options.rules.values()]
    if options.debounce:
        numbers += [options.debounce["wait"], options.debounce.get("max_wait", 0)]
    return (
        all(0 <= number < math.inf for number in numbers)
        and all("key" in rule for rule in options.rules.values())
        and options.takes in ("state", "call")
        and options.returns in get_args(Returns)
    )


def write_options(given: Mapping[str, Any]) -> str:
    kept = {name: value for name, value in given.items() if name not in ("queue", "priority")}
    return json.dumps(kept, separators=(",", ":"), sort_keys=True, default=lambda key: DECLARED_KEY)


def valid_options(
    given: Mapping[str, object], more: Mapping[str, Validator] | None = None
) -> dict[str, Any]:
    """Check and return a user's options. Apart from key functions, they have JSON's types."""
    known = {**_VALIDATORS, **(more or {})}
    check_option_names(given, known)
    return {name: known[name](value) for name, value in given.items()}


def step(**options: Unpack[StepOptions]) -> Callable[[H], H]:
    """Give a step's handler its own options, such as `queue`, `max_attempts` or `timeout`.

    They apply in every workflow that uses the handler. Options given to `.then()` override them.
    """
    declared = valid_options(options)
    return lambda handler: declare(handler, declared)


def check_option_names(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise InvalidDefinition(
                f"There is no option {name!r}. The options are {', '.join(known)}."
            )


#: The stored options that tell a worker to call a handler as a job function.
AS_FUNCTION = {"takes": "call", "returns": "value"}
