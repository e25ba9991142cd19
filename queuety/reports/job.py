"""The report on one job. No handler is imported for it."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Self

from queuety import clock
from queuety.jobs import blocking, limits
from queuety.jobs.options import read_options
from queuety.models import Job, LogEvent, Queue, Slot, Worker, Workflow
from queuety.reports import health, listing, log, moments, values
from queuety.reports.counting import Excerpt, rows
from queuety.reports.log import LogLine
from queuety.reports.masking import MASK, masked
from queuety.statuses import HOOK_QUEUE, HOOKS, JobStatus, Role
from queuety.text import spell_span

MAX_HOLDERS = 20


@dataclass(frozen=True, slots=True)
class Progress:
    done: float
    total: float | None
    message: str = ""

    @classmethod
    def of(cls, job: Job) -> Self | None:
        if job.status == JobStatus.COMPLETED:
            return None
        with suppress(LookupError, TypeError, ValueError):  # It has none, or it is damaged.
            text = job.progress
            if job.worker_id and read_options(job.options).atomic:
                holder = rows(Worker).filter(pk=job.worker_id).values_list("progress", flat=True)
                text = json.loads(holder.first() or "")[str(job.pk)]
            return cls(*json.loads(text or ""))
        return None

    def __str__(self) -> str:
        done, total = (f"{round(n or 0, 2):,}" for n in (self.done, self.total))
        amount = done if self.total is None else f"{done} of {total}"
        return f"{amount} {self.message}" if self.message else amount


@dataclass(frozen=True, slots=True)
class Limit:
    """A limit that a job waits for."""

    gate: limits.Gate
    #: None if the limit is its handler's own.
    key: str | None

    @property
    def holders(self) -> Excerpt[Job]:
        """The jobs that have its slots."""
        slots = rows(Slot).filter(gate=self.gate.id, job__isnull=False)
        found = Excerpt[int].of_rows(
            slots.order_by("id").values_list("job", flat=True), MAX_HOLDERS
        )
        return Excerpt(list(listing.jobs().filter(pk__in=found.shown).order_by("pk")), found.more)

    def __str__(self) -> str:
        count, per = f"{self.gate.capacity:,}", self.gate.per
        size = f"{count} in {spell_span(timedelta(seconds=per))}" if per else count
        key = "" if self.key is None else f" for the key {self.key!r}"
        return f"its {'rate' if per else 'concurrency'} limit of {size}{key}"


def limit_holding(job: Job) -> Limit | None:
    gates = limits.gates(job.limits or "[]")
    if not (gate := next((each for each in gates if each.id == job.gate), None)):
        return None
    rule = read_options(job.options).rules.get("rate_limit" if gate.per else "concurrency")
    if rule and limits.has_fixed_key(rule):
        return Limit(gate, rule["key"])
    return Limit(gate, gate.key and (MASK if _is_hidden(gate.key, job) else masked(gate.key)))


def _is_hidden(key: str, job: Job) -> bool:
    """Return whether a key function has made its key from a value that the pages hide."""
    encoded = rows(Job).filter(pk=job.pk).values_list("arguments", flat=True).first() or ""
    shown = values.show_arguments(job.handler, encoded)
    if job.workflow_id and read_options(job.options).takes != "call":
        state = "".join(run.whole_state for run in rows(Workflow).filter(pk=job.workflow_id))
        encoded, shown = encoded + state, values.show_encoded(state)
    return any(word in encoded and word not in shown for word in re.findall(r"\w{4,}", key))


def why_it_waits(job: Job) -> str | None:
    """Return one sentence on why a job has not finished."""
    if job.finished_at:
        return None
    workers = health.workers()
    if job.worker_id:
        holder = next((w for w in workers if w.id == job.worker_id and w.is_alive), None)
        if not holder:
            return "Its worker has gone silent. Another worker will take the job back."
        where = f"{holder.host} (process {holder.pid})"
        if job.status == JobStatus.PENDING or not job.started_at:
            return f"Its last attempt has not stopped yet on {where}."
        since = moments.short(job.started_at)
        return f"Attempt {job.attempts} has been running on {where} since {since}."
    if blocking.is_blocked(job.gate):
        return f"{masked(job.error_message or '')} It goes on when a worker can run it."
    if limit := limit_holding(job):
        return f"It is held back by {limit}."
    if rows(Queue).filter(name=job.queue, paused=True).exists():
        return f"Queue {job.queue!r} is paused."
    if job.wake_at and job.wake_at > clock.now():
        what = f"Attempt {job.attempts + 1}" if job.attempts else "It"
        return f"{what} is due at {moments.short(job.wake_at)}."
    if not (job.ready or job.wake_at):
        return "It is held by its workflow."
    if job.queue == HOOK_QUEUE:
        return "It waits for a worker."
    if not any(worker.serves(job.queue) for worker in workers):
        return f"No live worker serves queue {job.queue!r}."
    return f"It has waited for its turn on queue {job.queue!r} since {moments.short(job.run_at)}."


class JobReport:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.options = read_options(job.options)
        self.progress = Progress.of(job)
        # A step's arguments and result may be private state.
        self._is_call = job.role == Role.JOB or self.options.takes == "call"

    @cached_property
    def why(self) -> str | None:
        return why_it_waits(self.job)

    @cached_property
    def limit(self) -> Limit | None:
        return limit_holding(self.job)

    @cached_property
    def is_dismissed(self) -> bool:
        return listing.is_dismissed(self.job)

    @property
    def max_attempts(self) -> int:
        """Return the attempts that it has, leaving out those that a hook keeps for crashes."""
        if (
            self.job.role in HOOKS
            and self.job.queue == HOOK_QUEUE
            and not self.options.retries_errors
        ):
            return max(1, int(self.job.attempts))
        return self.options.max_attempts

    @cached_property
    def arguments(self) -> str:
        job = self.job
        return values.show_arguments(job.handler, job.arguments or "") if self._is_call else ""

    @cached_property
    def result(self) -> str:
        result = self.job.result
        is_shown = self._is_call and not blocking.has_kept_outcome(result)
        return values.show_encoded(result) if is_shown and result else ""

    @cached_property
    def log(self) -> Excerpt[LogLine]:
        events = log.latest(rows(LogEvent).filter(job=self.job))
        return Excerpt(list(map(LogLine.of, events)), events.more)

    @cached_property
    def traceback(self) -> str:
        return traceback_of(self.job)


def traceback_of(job: Job) -> str:
    """Return the traceback of the attempt that gave a job its present error."""
    events = rows(LogEvent).filter(job=job, message=job.error_message)
    return log.traceback_in(events) if job.error_message else ""
