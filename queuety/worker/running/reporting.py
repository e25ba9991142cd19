"""What a worker says about its work."""

import logging
import time
from contextlib import suppress
from datetime import timedelta

from queuety.db.records import JobRecord
from queuety.jobs.context import Claim
from queuety.jobs.lifecycle import TRACEBACK_LENGTH, Ending, Outcome, is_final_failure
from queuety.statuses import Role
from queuety.text import as_template, printable

#: Past this many jobs in one period, a busy worker gives a total instead.
MAX_LINES = 20
PERIOD = 5.0

logger = logging.getLogger("queuety.jobs")
workflow_logger = logging.getLogger("queuety.workflows")


class _TerminalFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record), TRACEBACK_LENGTH)


def log_to_stderr(verbosity: int) -> None:
    """Log to stderr, unless the project has set logging up for itself."""
    root = logging.getLogger("queuety")
    if not root.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(
            _TerminalFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
        )
        root.addHandler(handler)
        root.setLevel({0: logging.WARNING, 1: logging.INFO}.get(verbosity, logging.DEBUG))


def failure(claim: Claim, outcome: Outcome, error: BaseException) -> Outcome:
    """Log a failed attempt where it ran, so that an error tracker gets its exception and context.

    Only the failure of a job's last attempt is an error.
    """
    job = claim.job
    if claim.unwanted or not is_final_failure(job, outcome.ending):
        warn(job, "failed", outcome.error, error)
    else:
        is_of_workflow = job.role in (Role.STEP, Role.COMPENSATION)
        chosen = workflow_logger if is_of_workflow else logger
        _log(chosen, logging.ERROR, job, "failed", outcome.error, error)
        outcome.is_logged = True
    return outcome


def warn(job: JobRecord, what: str, why: str, error: BaseException | None = None) -> None:
    _log(logger, logging.WARNING, job, what, why, error)


def postponed(job: JobRecord, what: str, why: str) -> Outcome:
    """Log why an attempt could not be made, and have the job tried again in a second."""
    warn(job, what, why)
    return Outcome(job, Ending.POSTPONED, delay=timedelta(seconds=1))


def _log(
    to: logging.Logger, level: int, job: JobRecord, what: str, why: str, error: BaseException | None
) -> None:
    # Error trackers group by the template, so it names the handler or step, but not the id.
    number = job.workflow_id or job.id
    subject = as_template(job.label).replace(f"#{number}", "#%s", 1)
    with suppress(Exception):  # A project's broken log filter must not cost the outcome.
        to.log(
            level,
            f"{subject}, attempt %s, {what}: %s",
            number,
            job.attempts,
            why,
            exc_info=error,
            extra=log_fields(job),
        )


def log_fields(job: JobRecord) -> dict[str, int | None]:
    return {"workflow_id": job.workflow_id, "job_id": job.id, "attempt": job.attempts}


class Progress:
    """Reports successes. Failures are logged where they happen."""

    def __init__(self) -> None:
        self._period_ends = 0.0
        self._count = 0

    def note(self, outcomes: list[Outcome]) -> None:
        with suppress(Exception):  # A project's broken log filter must not stop the work.
            if (now := time.monotonic()) >= self._period_ends:
                if self._count > MAX_LINES:
                    logger.info("%s more jobs succeeded.", f"{self._count - MAX_LINES:,}")
                self._period_ends, self._count = now + PERIOD, 0
            for outcome in outcomes if logger.isEnabledFor(logging.INFO) else ():
                # A function's own job succeeds whenever it chooses what is next, even a failure.
                if outcome.ending is Ending.SUCCEEDED and not (job := outcome.job).is_function:
                    self._count += 1
                    if self._count <= MAX_LINES:
                        logger.info("%s succeeded.", job.label, extra=log_fields(job))
