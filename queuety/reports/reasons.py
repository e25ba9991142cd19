"""Why a job has not finished. It can be imported before Django is set up."""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

from queuety import clock
from queuety.db import Database, database, queues
from queuety.db.records import JobRecord
from queuety.db.tables import WHOLE_JOBS
from queuety.jobs import blocking, limits
from queuety.jobs.debounce import is_debounced
from queuety.jobs.large_values import whole_arguments
from queuety.jobs.options import read_options
from queuety.masking import MASK, masked
from queuety.reports import moments, values
from queuety.reports.counting import Excerpt
from queuety.reports.worker_lines import worker_lines
from queuety.statuses import HOOK_QUEUE, JobStatus
from queuety.text import spell_span

if TYPE_CHECKING:
    from queuety.models import Job

MAX_HOLDERS = 20


@dataclass(frozen=True, slots=True)
class Limit:
    """A limit that a job waits for."""

    gate: limits.Gate
    #: None if the limit is its handler's own.
    key: str | None
    #: Whether it is the gate that keeps the runs of a debounce key from overlapping.
    is_debounce: bool = False

    @property
    def holders(self) -> Excerpt["Job"]:
        """The jobs that have its slots."""
        db = database()
        slots = db.rows("Slot").filter(gate=self.gate.id, job__isnull=False)
        found = Excerpt[int].of_rows(
            slots.order_by("id").values_list("job", flat=True), MAX_HOLDERS
        )
        jobs = db.rows("Job").filter(pk__in=found.shown).only("handler", "workflow")
        return Excerpt(list(jobs.order_by("pk")), found.more)

    def __str__(self) -> str:
        if self.is_debounce:
            return "its debounce, until any earlier run for its key has ended"
        count, per = f"{self.gate.capacity:,}", self.gate.per
        size = f"{count} in {spell_span(timedelta(seconds=per))}" if per else count
        key = "" if self.key is None else f" for the key {self.key!r}"
        return f"its {'rate' if per else 'concurrency'} limit of {size}{key}"


def limit_holding(db: Database, job: JobRecord) -> Limit | None:
    gates = limits.gates(job.limits or "[]")
    if not (gate := next((each for each in gates if each.id == job.gate), None)):
        return None
    if gate is gates[0] and is_debounced(job):
        return Limit(gate, None, is_debounce=True)
    rule = read_options(job.options).rules.get("rate_limit" if gate.per else "concurrency")
    if rule and limits.has_fixed_key(rule):
        return Limit(gate, rule["key"])
    return Limit(gate, gate.key and (MASK if _is_hidden(db, gate.key, job) else masked(gate.key)))


def _is_hidden(db: Database, key: str, job: JobRecord) -> bool:
    """Return whether a key function has made its key from a value that the pages hide."""
    encoded = "".join(whole_arguments(db, each) for each in db.get(WHOLE_JOBS, [job.id]))
    shown = values.show_arguments(job.handler, encoded)
    if job.workflow_id and read_options(job.options).takes != "call":
        state = "".join(run.whole_state for run in db.rows("Workflow").filter(pk=job.workflow_id))
        encoded, shown = encoded + state, values.show_encoded(state)
    return any(word in encoded and word not in shown for word in re.findall(r"\w{4,}", key))


def why_it_waits(db: Database, job: JobRecord) -> str | None:
    """Return one sentence on why a job has not finished."""
    if job.finished_at:
        return None
    if job.worker_id:
        holders = (w for w in worker_lines(db) if w.id == job.worker_id and w.is_alive)
        if not (holder := next(holders, None)):
            return "Its worker has gone silent. Another worker will take the job back."
        where = f"{holder.host} (process {holder.pid})"
        if job.status == JobStatus.PENDING or not job.started_at:
            return f"Its last attempt has not stopped yet on {where}."
        since = moments.short(job.started_at)
        return f"Attempt {job.attempts} has been running on {where} since {since}."
    if blocking.is_blocked(job.gate):
        return f"{masked(job.error_message or '')} It goes on when a worker can run it."
    if limit := limit_holding(db, job):
        return f"It is held back by {limit}."
    if job.queue in queues.paused(db):
        return f"Queue {job.queue!r} is paused."
    if job.wake_at and job.wake_at > clock.now():
        what = f"Attempt {job.attempts + 1}" if job.attempts else "It"
        is_open = is_debounced(job) and not job.started_at
        unless = ", unless another dispatch for its debounce key puts it off" if is_open else ""
        return f"{what} is due at {moments.short(job.wake_at)}{unless}."
    if not (job.ready or job.wake_at):
        return "It is held by its workflow."
    if job.queue == HOOK_QUEUE:
        return "It waits for a worker."
    if not any(worker.serves(job.queue) for worker in worker_lines(db)):
        return f"No live worker serves queue {job.queue!r}."
    return f"It has waited for its turn on queue {job.queue!r} since {moments.short(job.run_at)}."
