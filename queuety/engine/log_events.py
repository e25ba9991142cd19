"""Logging the events that a transaction has committed."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from queuety.db.records import EventRecord, JobRecord
from queuety.jobs import blocking
from queuety.statuses import Event
from queuety.text import as_template
from queuety.workflows.context import WorkflowContext

workflow_logger = logging.getLogger("queuety.workflows")
job_logger = logging.getLogger("queuety.jobs")

_LEVELS = {
    Event.WORKFLOW_FAILED: logging.ERROR,
    Event.JOB_BLOCKED: logging.ERROR,
    Event.JOB_BURIED: logging.ERROR,
    Event.COMPENSATION_FAILED: logging.ERROR,
    Event.HOOK_FAILED: logging.ERROR,
    Event.WORKFLOW_OVERDUE: logging.WARNING,
    Event.WORKFLOW_AT_RISK: logging.WARNING,
    Event.SLA_WARNING: logging.WARNING,
    Event.SLA_MISSED: logging.WARNING,
    Event.SLA_CALL_DROPPED: logging.ERROR,
}


def log_events(
    events: Iterable[EventRecord],
    contexts: Mapping[int, WorkflowContext],
    jobs: Mapping[int, JobRecord],
    logged_failures: Sequence[JobRecord],
) -> None:
    """Log committed events. Routine ones are at DEBUG, so that they cost a busy worker nothing."""
    everything = workflow_logger.isEnabledFor(logging.DEBUG)
    for event in events:
        if everything or event.event in _LEVELS:
            level = _LEVELS.get(event.event, logging.DEBUG)
            ctx = contexts.get(event.workflow_id or 0)
            if _follows_from(event, ctx, logged_failures):
                level = logging.WARNING
            with suppress(Exception):  # A project's broken log filter must not stop the work.
                _log(event, level, ctx, jobs.get(event.job_id or 0))


def log_failed_starts(failed: Iterable[WorkflowContext]) -> None:
    """Log the workflows that failed in the transaction that created them."""
    for ctx in failed:
        events = (each for each in ctx.added if isinstance(each, EventRecord))
        failures = [each for each in events if each.event is Event.WORKFLOW_FAILED]
        log_events(failures, {ctx.run.id: ctx}, {}, ())


def _follows_from(
    event: EventRecord, ctx: WorkflowContext | None, logged_failures: Sequence[JobRecord]
) -> bool:
    """Return whether the event only follows from a failure that has been logged as an error."""
    if event.event is Event.WORKFLOW_FAILED:
        if ctx and ctx.failure_is_logged:
            return True
        return any(job.workflow_id == event.workflow_id for job in logged_failures)
    return event.event in _LEVELS and any(job.id == event.job_id for job in logged_failures)


def _log(
    event: EventRecord, level: int, ctx: WorkflowContext | None, job: JobRecord | None
) -> None:
    if event.workflow_id:
        name, row_id = ctx.definition.name if ctx else "unread", event.workflow_id
        noun, logger = "Workflow", workflow_logger
    else:
        name, row_id = job.handler if job else "unknown", event.job_id or 0
        noun, logger = "Job", job_logger
    what = event.event.removeprefix("workflow_").removeprefix("job_").replace("_", " ")
    where = f" at {event.step_name}" if event.step_name else ""
    message = event.message
    if event.event is Event.JOB_BLOCKED:
        message = message.removeprefix(blocking.PREFIX)
    logger.log(
        level,
        # Error trackers group by the template, so it names what has failed and where.
        f"{noun} #%s {as_template(f'({name}): {what}{where}')}%s",
        row_id,
        f": {message}" if message else "",
        extra={
            "event": event.event.value,
            "workflow_id": event.workflow_id,
            "job_id": event.job_id,
            "attempt": job.attempts if job else None,
        },
    )
