"""The report on one job. No handler is imported for it."""

from datetime import timedelta
from functools import cached_property

from queuety.db import database
from queuety.db.tables import JOBS
from queuety.jobs import blocking
from queuety.jobs.large_values import whole_arguments
from queuety.jobs.options import read_options
from queuety.models import Job, LogEvent, UniqueKey
from queuety.reports import listing, log, progress, values
from queuety.reports.counting import Excerpt, rows
from queuety.reports.log import LogLine
from queuety.reports.reasons import limit_holding, why_it_waits
from queuety.statuses import HOOK_QUEUE, HOOKS, Cancellation, Role
from queuety.text import spell_span


class JobReport:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.options = read_options(job.options)
        db, record = database(), JOBS.record_of(job)
        self.progress = progress.reported_by_job(db, job.pk)
        self.why, self.limit = why_it_waits(db, record), limit_holding(db, record)
        self.is_dismissed = listing.is_dismissed(job)
        self.traceback = traceback_of(job)
        self.arguments = self.result = ""
        # A step's arguments and result may be private state.
        if job.role == Role.JOB or self.options.takes == "call":
            self.arguments = values.show_arguments(job.handler, whole_arguments(db, record))
            if job.result and not blocking.has_kept_outcome(job.result):
                self.result = values.show_encoded(job.result)

    @property
    def debounce(self) -> str | None:
        """How a debounced job is timed, in words."""
        if not (seconds := self.options.debounce):
            return None
        spans = {name: spell_span(timedelta(seconds=each)) for name, each in seconds.items()}
        latest = f", or {spans['max_wait']} after the first" if "max_wait" in spans else ""
        return f"{spans['wait']} after the last dispatch{latest}"

    @cached_property
    def superseded_by(self) -> int | None:
        """The latest job of its debounce key, if this job was cancelled for a later one."""
        if self.job.error_message != Cancellation.SUPERSEDED or not self.job.unique_digest:
            return None
        keys = rows(UniqueKey).filter(digest=self.job.unique_digest)
        return keys.values_list("job", flat=True).first()

    @property
    def max_attempts(self) -> int:
        """Return the attempts that it has, leaving out those that a hook keeps for crashes."""
        job, options = self.job, self.options
        runs_once = job.role in HOOKS and job.queue == HOOK_QUEUE and not options.retries_errors
        return max(1, int(job.attempts)) if runs_once else options.max_attempts

    @cached_property
    def log(self) -> Excerpt[LogLine]:
        return log.latest(rows(LogEvent).filter(job=self.job)).map(LogLine.of)


def traceback_of(job: Job) -> str:
    """Return the traceback of the attempt that gave a job its present error."""
    events = rows(LogEvent).filter(job=job, message=job.error_message)
    return log.traceback_in(events) if job.error_message else ""
