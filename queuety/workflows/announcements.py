"""Telling `logging`, and receivers of signals, about events that have been committed."""

import logging
from contextlib import suppress

from queuety.db.records import EventRecord
from queuety.statuses import Event
from queuety.workflows.store import Store

workflow_logger = logging.getLogger("queuety.workflows")
job_logger = logging.getLogger("queuety.jobs")

_LEVELS = {
    Event.WORKFLOW_FAILED: logging.ERROR,
    Event.JOB_BURIED: logging.ERROR,
    Event.COMPENSATION_FAILED: logging.ERROR,
    Event.WORKFLOW_OVERDUE: logging.WARNING,
}


def announce(store: Store) -> None:
    """Routine events are at DEBUG, so that they cost a busy worker nothing."""
    store.send_notices()
    everything = workflow_logger.isEnabledFor(logging.DEBUG)
    for event in store.events:
        if everything or event.event in _LEVELS:
            with suppress(Exception):  # A project's broken log filter must not stop the work.
                _log(store, event)


def _log(store: Store, event: EventRecord) -> None:
    job = store.jobs.get(event.job_id) if event.job_id else None
    if event.workflow_id:
        name = store.changes[event.workflow_id].definition.name
        subject, logger = f"Workflow #{event.workflow_id} ({name})", workflow_logger
    else:
        subject, logger = job.label if job else "A job", job_logger
    logger.log(
        _LEVELS.get(event.event, logging.DEBUG),
        "%s: %s%s%s",
        subject,
        event.event.removeprefix("workflow_").removeprefix("job_").replace("_", " "),
        f" at {event.step_name}" if event.step_name else "",
        f": {event.message}" if event.message else "",
        extra={
            "event": event.event.value,
            "workflow_id": event.workflow_id,
            "job_id": event.job_id,
            "attempt": job.attempts if job else None,
        },
    )
