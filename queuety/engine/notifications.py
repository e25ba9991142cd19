"""Telling receivers of Django signals, and webhooks, about outcomes.

A webhook is a job, written in the outcome's own transaction. Signals about what a worker commits
are jobs too, since no user's code may run on the threads that commit.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from django.dispatch import Signal

from queuety import codec, signals, undocumented
from queuety.batched import batched
from queuety.conf import settings
from queuety.db.records import EventRecord, JobRecord
from queuety.db.tables import JOBS, WORKFLOWS
from queuety.handlers import paths
from queuety.jobs import endpoints, lifecycle
from queuety.jobs.options import AS_FUNCTION, write_options
from queuety.jobs.tenants import Labels, labelled
from queuety.statuses import HOOK_QUEUE, Event, Lane
from queuety.workflows.context import WorkflowContext

MAX_WEBHOOK_STATE_BYTES = 2**18

_OF_WORKFLOWS = {
    Event.WORKFLOW_COMPLETED: "workflow.completed",
    Event.WORKFLOW_FAILED: "workflow.failed",
    Event.WORKFLOW_CANCELLED: "workflow.cancelled",
    Event.WORKFLOW_DEADLINE_EXCEEDED: "workflow.deadline_exceeded",
    Event.WORKFLOW_OVERDUE: "workflow.overdue",
    Event.WORKFLOW_AT_RISK: "workflow.at_risk",
    Event.SLA_MISSED: "sla.missed",
}
_FAILED_ATTEMPTS = (Event.ATTEMPT_FAILED, Event.HOOK_FAILED, Event.COMPENSATION_FAILED)
_SIGNAL_OPTIONS = write_options({"timeout": 600, "backoff": [0]} | AS_FUNCTION)


class Notification(NamedTuple):
    event: str
    data: Mapping[str, Any]
    labels: Labels


def are_wanted() -> bool:
    return any(map(has_receivers, signals.OUTCOMES)) or bool(settings().webhooks)


def has_receivers(event: str) -> bool:
    return undocumented.has_receivers(signals.OUTCOMES[event])


def collect(
    events: Sequence[EventRecord],
    contexts: Mapping[int, WorkflowContext],
    jobs: Mapping[int, JobRecord],
) -> Iterator[Notification]:
    reported = {i: job for i, job in jobs.items() if not job.is_internal}
    for event in events:
        if event.event in _FAILED_ATTEMPTS and event.job_id in reported:
            job = reported[event.job_id]
            yield Notification("job.failed", _about(job, event.message), Labels.of(job))
    for job in reported.values():
        if job.finished_at and job.status is not JOBS.stored_value(job, "status"):
            yield Notification(f"job.{job.status}", _about(job, job.error_message), Labels.of(job))
    for event in events:
        if event.workflow_id and (name := _OF_WORKFLOWS.get(event.event)):
            ctx = contexts[event.workflow_id]
            about = {"workflow_id": event.workflow_id, "name": ctx.definition.name}
            about |= {"error_message": ctx.run.error_message, "tenant": ctx.run.tenant or None}
            about |= {"sla": event.message} if event.event is Event.SLA_MISSED else {}
            yield Notification(name, about, Labels.of(ctx.run))


def _about(job: JobRecord, error: str | None) -> dict[str, Any]:
    about = {"job_id": job.id, "handler": job.handler, "workflow_id": job.workflow_id}
    return about | {"attempt": job.attempts, "error_message": error, "tenant": job.tenant or None}


def signal_jobs(notifications: Sequence[Notification], now: datetime) -> Iterator[JobRecord]:
    """Yield the jobs that send signals. They run in the process for hooks, after every hook.

    Each job has the signals of one tenant and subject, so that middleware can set that tenant up
    for receivers, and so that erasing a subject finds its own signals.
    """
    by_labels = defaultdict[Labels, list[tuple[str, dict[str, Any]]]](list)
    for each in notifications:
        by_labels[each.labels].append((each.event, dict(each.data)))
    for labels, listed in by_labels.items():
        for some in batched(listed, 100):
            arguments = codec.encode({"notices": some}, limit=2**22)
            job = lifecycle.new_job(
                paths.SEND_SIGNALS, _SIGNAL_OPTIONS, HOOK_QUEUE, -100, now, arguments
            )
            job.lane = Lane.HOOKS
            labels.give_to(job)
            yield job


def webhook_jobs(
    notifications: Iterable[Notification], contexts: Mapping[int, WorkflowContext], now: datetime
) -> Iterator[JobRecord]:
    for event, data, labels in notifications:
        for each in endpoints.endpoints():
            if event in each.events:
                given = {"endpoint": each.key, "event": event, "at": now, "data": data}
                arguments = codec.encode(given | {"_state": _state(data, contexts)}, limit=2**22)
                job = lifecycle.new_job(
                    endpoints.SENDER, each.options, each.queue, each.priority, now, arguments
                )
                job.limits = each.limits
                labels.give_to(job)
                lifecycle.enqueue(job, now)
                yield job


def _state(data: Mapping[str, Any], contexts: Mapping[int, WorkflowContext]) -> str | None:
    ctx = contexts[data["workflow_id"]] if "name" in data else None
    fits = ctx and ctx.run.state_size <= MAX_WEBHOOK_STATE_BYTES
    return codec.only_public(ctx.state) if ctx and fits else None


def send_signals(notices: Iterable[tuple[str, Mapping[str, Any]]]) -> None:
    """Send Django signals. Stored jobs pass the argument by its name, which must not change."""
    for event, data in notices:
        _send(signals.OUTCOMES[event], (JOBS if "job_id" in data else WORKFLOWS).model, data)


def send_here(notifications: Iterable[Notification]) -> None:
    """Send Django signals from the thread that has committed, whose own labels may differ."""
    for event, data, labels in notifications:
        with labelled(**labels._asdict()):
            send_signals([(event, data)])


def send_job_started(job: JobRecord) -> None:
    if not job.is_internal:
        _send(signals.job_started, JOBS.model, _about(job, None))


def _send(signal: Signal, sender: object, data: Mapping[str, Any]) -> None:
    try:
        signal.send_robust(sender, **data)
    except Exception:  # Django fails to log the error of a receiver that is not a function.
        logging.getLogger("queuety.workflows").exception("A signal's receiver has failed.")
