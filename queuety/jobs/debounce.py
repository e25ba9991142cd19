"""Debouncing as users declare it, and the rules for one debounced job. No I/O.

A dispatch is merged into the job of its key if that job has not started. Otherwise it adds a job,
which supersedes the earlier one. The jobs of a key share a gate of capacity 1, so none overlap.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from queuety.db.records import EventRecord, JobRecord
from queuety.durations import Seconds, positive, span
from queuety.exceptions import InvalidDefinition
from queuety.jobs import blocking, lifecycle
from queuety.jobs.limits import Rule
from queuety.jobs.options import read_options
from queuety.statuses import Cancellation
from queuety.text import brief

#: The options that a debounced job cannot have, each with the reason.
_CONFLICTS = {
    "unique_key": "a unique job drops a later dispatch, and a debounced job keeps it",
    "delay": "the debounce decides when it is due",
    "run_at": "the debounce decides when it is due",
    "expires": "its last dispatch must always run",
}


@dataclass(frozen=True)
class Debounce:
    """Merge a burst of dispatches into one job, which gets the arguments of the last.

    The job runs `wait` after the last dispatch with its key, or `max_wait` after the first if that
    is sooner. Both are seconds or a `timedelta`. A dispatch while the job is running adds one more
    job after it, and two jobs for one key never overlap.

    `key` is a string, or a function of the job's arguments. Without one, all calls of the job
    function share a key. Each job function and each tenant has its own keys. It cannot be combined
    with `unique_key`, `delay`, `run_at` or `expires`. `cancel_job` drops every dispatch that was
    merged into the job.
    """

    wait: Seconds
    """How long after the last dispatch the job runs."""
    key: str | Callable[..., object] | None = None
    """Which dispatches are merged: those for which the key is equal."""
    max_wait: Seconds | None = None
    """The longest that the job waits after the first dispatch, or None for no limit."""

    def __post_init__(self) -> None:
        if not (self.key is None or isinstance(self.key, str) or callable(self.key)):
            raise InvalidDefinition(
                f"A debounce's key must be a string or a function, not {brief(self.key)}."
            )
        timing(self)


def timing(debounce: Debounce) -> dict[str, float]:
    """Check a debounce's durations, and return them in the form of a stored option."""
    if (wait := span(debounce.wait, "wait").total_seconds()) < 0:
        raise InvalidDefinition(f"wait must not be negative, and is {wait:.12g} s.")
    if debounce.max_wait is None:
        return {"wait": wait}
    if (max_wait := positive(debounce.max_wait, "max_wait").total_seconds()) < wait:
        raise InvalidDefinition(
            f"max_wait must be at least the wait of {wait:.12g} s, and is {max_wait:.12g} s."
        )
    return {"wait": wait, "max_wait": max_wait}


def valid_debounce(value: object) -> Debounce | None:
    if value is None or isinstance(value, Debounce):
        return value
    raise InvalidDefinition(f"debounce must be a queuety.Debounce(...), not {brief(value)}.")


def check_other_options(name: str, options: Mapping[str, Any]) -> None:
    """Refuse the options that contradict a debounce. `name` is the job function's name."""
    for option, reason in _CONFLICTS.items() if options.get("debounce") else ():
        if options.get(option) is not None:
            raise InvalidDefinition(
                f"{name} cannot have both debounce and {option}, because {reason}. Remove one, or "
                "take it off for one dispatch by passing None for it to .using()."
            )


def one_at_a_time(digest: str) -> Rule:
    """Return the limit that keeps the runs of a key from overlapping."""
    return {"count": 1, "key": digest}


def is_debounced(job: JobRecord) -> bool:
    return bool(job.unique_digest and read_options(job.options).debounce)


def due_at(options: str, first_at: datetime, last_at: datetime) -> datetime:
    """Return when a job is due, given the times of its first and last dispatches."""
    seconds = read_options(options).debounce or {}
    due = last_at + timedelta(seconds=seconds["wait"])
    if "max_wait" in seconds:
        return min(due, first_at + timedelta(seconds=seconds["max_wait"]))
    return due


def has_started(job: JobRecord) -> bool:
    """Return whether a pending job's handler has been called.

    Such a job must keep its arguments, because its attempts share an idempotency key.
    """
    return bool(job.started_at or job.attempts or job.crashes or job.result)


def merge(job: JobRecord, later: JobRecord, now: datetime) -> None:
    """Give a job that has not started the call and the options of a later dispatch."""
    run_at = due_at(later.options, job.created_at, later.created_at)
    # Past `max_wait` it keeps its place in line, or frequent dispatches could keep it from running.
    keeps_its_place = (
        max(job.run_at, run_at) <= now
        and (job.queue, job.priority, job.limits) == (later.queue, later.priority, later.limits)
        and not blocking.is_blocked(job.gate)
    )
    job.arguments, job.context, job.options = later.arguments, later.context, later.options
    job.subject_type, job.subject_id = later.subject_type, later.subject_id
    if not keeps_its_place:
        job.queue, job.priority, job.limits = later.queue, later.priority, later.limits
        job.error_message = None
        lifecycle.set_due(job, run_at)
        lifecycle.enqueue(job, now)


def supersede(job: JobRecord, now: datetime) -> list[EventRecord]:
    """Cancel a pending job whose key has a later job, since running it could undo that one."""
    return lifecycle.cancel(job, now, Cancellation.SUPERSEDED)
