"""`queuety job`, `queuety queue` and `queuety worker`."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from django.core.management import CommandError

from queuety.batched import batched
from queuety.cli.operating import BY_COMMAND, perform, perform_each, say_how_many
from queuety.cli.terminal import Terminal
from queuety.cli.verbs import LIMIT, TENANT, Argument, argument, flag, valid_limit, verb
from queuety.db import database
from queuety.db.workflows import BATCH_ROWS
from queuety.jobs.tenants import valid_tenant
from queuety.models import Job
from queuety.operations import installation, jobs
from queuety.operations.base import Operation
from queuety.reports import health, listing, queues
from queuety.reports import search as searching
from queuety.reports.counting import rows
from queuety.reports.job import JobReport
from queuety.reports.status import read_job
from queuety.statuses import DISMISSIBLE
from queuety.text import one_line

ID = argument("id", "The job's id.")
WORKER = argument("id", "The id in worker list.")
QUEUE = argument("name", "The queue's name.")


def _line(job: Job) -> dict[str, object]:
    return {
        "id": job.pk,
        "handler": job.handler,
        "tenant": job.tenant or None,
        "status": job.status,
        "cancelled": listing.place_of(job) == "cancelled",
        "queue": job.queue,
        "attempts": job.attempts,
        "workflow_id": job.workflow_id,
        "run_at": job.run_at,
        "error_message": job.error_message,
    }


@verb(
    "job list",
    argument("--status", "Only this status.", choices=["pending", *listing.JOB_PLACES]),
    argument("--queue", "Only this queue."),
    argument("--handler", "Only this dotted path."),
    argument("--workflow", "Only this workflow's.", type=int, metavar="ID"),
    TENANT,
    argument("--search", "A handler, an id, a queue or an error.", metavar="TEXT"),
    LIMIT,
)
def list_jobs(
    terminal: Terminal, status: str, tenant: str, search: str, limit: int, **given: object
) -> None:
    """List jobs, newest first."""
    found = listing.jobs().filter(**{k: one_line(v, 2000) for k, v in given.items() if v})
    found = searching.of_tenant(found, valid_tenant(tenant)).order_by("-id")
    if status:
        found = listing.JOB_PLACES.get(status, lambda every: every.filter(status=status))(found)
    matches = searching.jobs(found, search or "")
    terminal.first_rows(matches.rows, valid_limit(limit), _line, matches.notes)


@verb("job status", ID)
def status(terminal: Terminal, id: Any) -> None:
    """Show how a job stands, and why."""
    snapshot = read_job(database(), id, as_stored=True)
    report = JobReport(rows(Job).get(pk=snapshot.id))
    more: dict[str, object] = {"why": report.why, "progress": report.progress}
    if report.limit:
        more["limit_held_by"] = [job.pk for job in report.limit.holders]
    if report.debounce:
        more |= {"debounce": report.debounce, "superseded_by": report.superseded_by}
    if report.is_dismissed:
        more["why"] = "Its failure has been dismissed."
    terminal.json(asdict(snapshot) | more | {"traceback": report.traceback})
    terminal.facts(_line(report.job) | {"finished_at": snapshot.finished_at} | more)
    for part in ("traceback", "arguments", "result"):
        if text := getattr(report, part):
            terminal.heading(part.capitalize())
            terminal.say(text)


@verb("job retry", argument("ids", "Buried jobs' ids.", nargs="+", metavar="id"), does=jobs.retry)
def retry(terminal: Terminal, ids: list[Any]) -> None:
    perform_each(terminal, jobs.retry, ids, "Retrying")


@verb(
    "job dismiss",
    argument("ids", "The job ids of failed hooks or compensations.", nargs="*", metavar="id"),
    flag("--all", "Dismiss all of them."),
    does=jobs.dismiss,
)
def dismiss(terminal: Terminal, ids: list[Any], all: bool) -> None:
    if bool(ids) == all:
        raise CommandError("Give the job ids to dismiss, or --all, but not both.")
    if ids:
        return perform_each(terminal, jobs.dismiss, ids, "Dismissing")
    failed = list(listing.reported(rows(Job), DISMISSIBLE).values_list("pk", flat=True))
    dismissed, note = [], f"Dismissed {BY_COMMAND}"
    with terminal.progress() as bars:
        for some in bars.track([*batched(failed, BATCH_ROWS)], description="Dismissing"):
            dismissed += jobs.dismiss_failures(some, note)
    return say_how_many(terminal, jobs.dismiss, dismissed)


@verb("queue list")
def list_queues(terminal: Terminal) -> None:
    """List the queues, with their depth and their oldest wait."""
    terminal.listing(queues.queues(health.workers(), exact=True))


@verb("worker list")
def list_workers(terminal: Terminal) -> None:
    """List the processes that claim jobs."""
    terminal.listing(health.workers())


def _declare(
    noun: str, operation: Operation, key: Argument, shown: Callable[[str], object]
) -> None:
    @verb(f"{noun} {operation.name}", key, does=operation)
    def act(terminal: Terminal, **given: str) -> None:
        perform(terminal, operation, given[key[0]], lambda: shown(given[key[0]]))


_declare("job", jobs.cancel, ID, lambda id: _line(listing.find_job(id)))
_declare("queue", installation.pause_queue, QUEUE, lambda name: {"name": name, "is_paused": True})
_declare("queue", installation.resume_queue, QUEUE, lambda name: {"name": name, "is_paused": False})
_declare("worker", installation.restart_worker, WORKER, lambda id: {"id": int(id)})
