"""The verbs about the whole installation: its status, metrics and log, pruning, and deploys."""

from datetime import timedelta
from heapq import merge
from operator import itemgetter
from typing import Any

from django.core.management import CommandError
from django.db.models import Q
from django.template.defaultfilters import pluralize

from queuety import clock, conf, durations
from queuety.cli.deadlines import due_line
from queuety.cli.terminal import Terminal
from queuety.cli.verbs import LIMIT, argument, flag, valid_limit, verb
from queuety.db import database
from queuety.engine.retention import Pruning
from queuety.models import AuditRecord, LogEvent
from queuety.reports import moments, statistics
from queuety.reports.counting import Excerpt, rows
from queuety.reports.deploy import DeployCheck
from queuety.reports.failures import Cause
from queuety.reports.overview import LINES, Overview
from queuety.statuses import Event


@verb(
    "status",
    flag("--check", "Exit with 1 if there is a warning."),
    argument(
        "--max-wait", "Warn if a ready job waits longer (10m).", default="10m", metavar="DURATION"
    ),
)
def status(terminal: Terminal, check: bool, max_wait: str) -> None:
    """Show the overview, and warn of trouble."""
    overview = Overview(durations.parse(max_wait))
    tables: dict[str, Any] = {
        "queues": overview.queues,
        "past_their_deadline": overview.past_deadline.map(due_line),
        "near_their_deadline": overview.near_deadline.map(due_line),
        **{name: Excerpt.of(_lines(name, found), LINES) for name, found in overview.causes.items()},
        "workers": overview.workers,
    }
    checked_at = overview.checks.last_at
    totals = {"workflows": overview.statuses, "jobs": overview.held_back}
    remarks = {
        "warnings": overview.warnings,
        "at_risk": overview.at_risk,
        "advice": overview.advice,
    }
    terminal.report({**totals, "checked_at": checked_at, **remarks}, tables)
    terminal.facts(
        {
            noun: [f"{n} {name}" for name, n in counts.items() if n]
            for noun, counts in totals.items()
        }
        | {"workflows_at_risk": overview.at_risk or None}
        | {"last_deadline_check": moments.relative(checked_at) if checked_at else "never"}
    )
    workers = [{name: getattr(each, name) for name in _WORKER_COLUMNS} for each in overview.workers]
    terminal.tables(tables | {"workers": workers})
    for warning in overview.warnings + overview.advice:
        terminal.say(f"\n{warning}", "yellow")
    if check and overview.warnings:
        raise CommandError(" ".join(overview.warnings))


_WORKER_COLUMNS = ("host", "pid", "runs", "queues", "jobs", "started_at", "is_alive")


def _lines(kind: str, causes: list[Cause]) -> list[dict[str, object]]:
    place = "hook" if kind == "failed_hooks" else "step"
    return [
        {"count": c.count, "name": c.name, place: c.step, "error": c.error, "latest_id": c.ids[0]}
        for c in causes
    ]


@verb("metrics", argument("--since", "How far back (24h).", default="24h", metavar="DURATION"))
def metrics(terminal: Terminal, since: str) -> None:
    """Show each handler's attempts, error rate, mean duration and 95th percentile."""
    lines = [
        {
            "handler": handler,
            "count": totals.count,
            "error_rate": totals.failed / totals.count,
            "mean": timedelta(seconds=totals.seconds / totals.count),
            "p95": timedelta(seconds=totals.percentile(0.95)),
        }
        for handler, totals in statistics.handlers(durations.parse(since)).items()
    ]
    terminal.json(lines)
    terminal.table([line | {"error_rate": f"{line['error_rate']:.1%}"} for line in lines])


@verb(
    "log",
    argument("--workflow", "Only this workflow's.", type=int, metavar="ID"),
    argument("--job", "Only this job's.", type=int, metavar="ID"),
    argument("--event", "Only this event.", choices=list(map(str, Event)), metavar="NAME"),
    argument("--since", "Only this recent, such as 15m.", metavar="DURATION"),
    LIMIT,
)
def log(terminal: Terminal, since: str, limit: int, **given: object) -> None:
    """Show the latest events, oldest first."""
    wanted, most = {key: value for key, value in given.items() if value}, valid_limit(limit)
    recent = Q(created_at__gte=clock.now() - durations.parse(since)) if since else Q()
    columns = ("created_at", "event", "workflow_id", "job_id", "step_name", "message")
    events = rows(LogEvent).filter(recent, **wanted).order_by("-id")
    found: list[Any] = [events.values(*columns, "traceback")[:most]]
    rest = {"event": Event.OPERATOR_ACTED, "workflow_id": None, "job_id": None}
    if wanted.items() <= rest.items():
        records = rows(AuditRecord).filter(recent).order_by("-id").values("created_at", "message")
        found.append(each | rest | {"step_name": "", "traceback": ""} for each in records[:most])
    lines = [*merge(*found, key=itemgetter("created_at"), reverse=True)][:most][::-1]
    terminal.json(lines)
    terminal.table(
        [line | {"message": moments.localized(line["message"])} for line in lines], columns
    )


@verb(
    "prune",
    *(
        argument(f"--{status}", f"Override RETENTION[{status!r}].", metavar="DURATION")
        for status in conf.PRUNABLE
    ),
    flag("--dry-run", "Count, and delete nothing."),
)
def prune(terminal: Terminal, dry_run: bool, **given: str) -> None:
    """Delete old workflows and jobs, by these ages or else by QUEUETY["RETENTION"]."""
    ages = {status: durations.parse(age) for status, age in given.items() if age}
    if not (ages or conf.settings().retention):
        raise CommandError("Give an age, such as --completed 30d, or set QUEUETY['RETENTION'].")
    pruning = Pruning(database(), ages or conf.settings().retention, dry_run)
    with terminal.progress() as bars:
        bar = bars.add_task("Pruning", total=None)
        while pruning.next_batch():
            bars.update(bar, description=f"Pruning: {pruning.deleted.total():,}")
    counts = ", ".join(f"{count:,} {kind}" for kind, count in (+pruning.deleted).items())
    sentence = f"{'Would delete' if dry_run else 'Deleted'}: {counts or 'nothing'}."
    terminal.done(sentence, {"dry_run": dry_run, "deleted": +pruning.deleted})


@verb("deploy check")
def check_deploy(terminal: Terminal) -> None:
    """Exit with 1 if any unfinished work could not go on with this code."""
    check = DeployCheck()
    terminal.json(
        {"problems": check.problems, "versions": check.versions, "patches": check.patches}
    )
    if check.versions:
        terminal.heading("Versions with unfinished runs")
        terminal.table(check.versions)
    if check.patches:
        terminal.heading("Patches, and the unfinished runs in which each is false")
        terminal.table(check.patches)
    for each in check.problems:
        example = f", such as #{each.example_id}" if each.example_id else ""
        terminal.heading(f"{each.count:,} {each.of}{pluralize(each.count)} of {each.name}{example}")
        terminal.say(each.reason, "red")
    if count := len(check.problems):
        raise CommandError(
            f"This code would block unfinished work, for {count} reason{pluralize(count)}."
        )
    terminal.say("All unfinished work can go on with this code.")
