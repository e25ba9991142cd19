"""`queuety job`, `queuety queue` and `queuety worker`."""

from dataclasses import asdict
from typing import Any

from django.core.management import CommandError

from queuety.cli.operating import BY_COMMAND, perform, perform_each, say_how_many
from queuety.cli.terminal import Terminal
from queuety.cli.verbs import LIMIT, TENANT, argument, flag, valid_limit, verb
from queuety.control.jobs import dismiss_failures
from queuety.db import database
from queuety.db.workflows import BATCH_ROWS
from queuety.jobs.tenants import valid_tenant
from queuety.models import Job
from queuety.operations import installation, jobs
from queuety.reports import health, listing, queues
from queuety.reports import search as searching
from queuety.reports.counting import rows
from queuety.reports.job import JobReport
from queuety.reports.status import read_job
from queuety.statuses import DISMISSIBLE
from queuety.subjects import HAS_TENANT
from queuety.text import one_line

ID = argument("id", "The job's id.")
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
    found = found.filter(HAS_TENANT, tenant=valid_tenant(tenant)) if tenant else found
    found = found.order_by("-id")
    if status:
        found = listing.JOB_PLACES.get(status, lambda every: every.filter(status=status))(found)
    matches = searching.jobs(found, search) if search else searching.Matches(found, [])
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


@verb(
    "job retry",
    argument("ids", "The ids of buried jobs.", nargs="+", metavar="id"),
    does=jobs.retry,
)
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
        for start in bars.track(range(0, len(failed), BATCH_ROWS), description="Dismissing"):
            dismissed += dismiss_failures(failed[start : start + BATCH_ROWS], note)
    return say_how_many(terminal, jobs.dismiss, dismissed)


@verb("job cancel", ID, does=jobs.cancel)
def cancel(terminal: Terminal, id: Any) -> None:
    perform(terminal, jobs.cancel, id, lambda: _line(listing.find_job(id)))


@verb("queue list")
def list_queues(terminal: Terminal) -> None:
    """List the queues, with their depth and their oldest wait."""
    terminal.listing(queues.queues(health.workers(), exact=True))


@verb("queue pause", QUEUE, does=installation.pause_queue)
def pause_queue(terminal: Terminal, name: str) -> None:
    perform(terminal, installation.pause_queue, name, lambda: {"name": name, "is_paused": True})


@verb("queue resume", QUEUE, does=installation.resume_queue)
def resume_queue(terminal: Terminal, name: str) -> None:
    perform(terminal, installation.resume_queue, name, lambda: {"name": name, "is_paused": False})


@verb("worker list")
def list_workers(terminal: Terminal) -> None:
    """List the processes that claim jobs."""
    terminal.listing(health.workers())


@verb("worker restart", argument("id", "The id in worker list."), does=installation.restart_worker)
def restart_worker(terminal: Terminal, id: str) -> None:
    perform(terminal, installation.restart_worker, id, lambda: {"id": int(id)})
