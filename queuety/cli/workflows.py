"""The verbs of `queuety workflow` that start, show and change a run."""

import time
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from typing import Any

from django.core.management import CommandError
from django.utils.timezone import get_current_timezone

import queuety
from queuety import clock, durations
from queuety.builders import registry
from queuety.cli.operating import perform, perform_each
from queuety.cli.terminal import Terminal
from queuety.cli.verbs import (
    DURATION,
    FOR_TENANT,
    LIMIT,
    TENANT,
    Argument,
    argument,
    flag,
    read_duration,
    read_json,
    valid_limit,
    verb,
)
from queuety.db import database
from queuety.exceptions import InvalidValue
from queuety.jobs.tenants import valid_tenant
from queuety.models import Workflow
from queuety.operations import workflows
from queuety.operations.base import Operation
from queuety.reports import graph, listing, moments, values
from queuety.reports import search as searching
from queuety.reports.clocks import ClockReport, clocks_of
from queuety.reports.counting import rows
from queuety.reports.endings import was_compensated
from queuety.reports.status import read_workflow
from queuety.reports.workflow import Node, WorkflowReport
from queuety.statuses import ENDED, FINAL, WorkflowStatus
from queuety.text import brief, one_line
from queuety.validation import as_id

WATCH_INTERVAL = 0.25

ID = argument("id", "The workflow's id.")
DATA = argument("data", "JSON, @file, or - for standard input.", nargs="?")
MORE_TIME = argument("--extend", f"Move the deadline too. {DURATION}", metavar="DURATION")
GOAL = argument("goal", f"{DURATION} With a calendar, 1d is one working day.")
REASON = argument("--reason", "Why, for the log.", required=True)
KEY = argument("key", "The key.")
ONCE = argument("--idempotency-key", "Do nothing if this key has been used.", metavar="KEY")
STEP = argument("--step", "Only if it is waiting at this step.")
VISIT = argument("--visit", "Only if it is waiting on this visit, which its status shows.")


def line_of(workflow: Workflow) -> dict[str, object]:
    return {
        "id": workflow.pk,
        "name": workflow.name,
        "tenant": workflow.tenant or None,
        "status": workflow.status,
        "step_name": listing.step_name(workflow),
        "created_at": workflow.created_at,
        "deadline_at": workflow.deadline_at,
        "error_message": workflow.error_message,
    }


def clock_line(terminal: Terminal, each: ClockReport) -> dict[str, object]:
    row, spans = each.row, {"used": each.used, "goal": each.goal}
    line = {"workflow_id": row.workflow_id, "name": row.name, "tenant": row.tenant or None}
    shown = spans if terminal.wants_json else {name: each.spell(spans[name]) for name in spans}
    return line | {"status": each.status, **shown, "due_at": row.due_at, "ended_at": row.ended_at}


def _report(id: str) -> WorkflowReport:
    return WorkflowReport(listing.find_workflow(id))


def act(terminal: Terminal, operation: Operation, id: Any, /, **given: Any) -> None:
    """Perform an operation, and say how the workflow then stands."""
    perform(terminal, operation, id, lambda: line_of(listing.find_workflow(id)), **given)
    run = listing.find_workflow(id)
    due = f", and its deadline is {moments.local(run.deadline_at)}" if run.deadline_at else ""
    if terminal.verbosity:
        terminal.say(f"It is {run.status}{due}.")
    if listing.is_late(run):
        terminal.say(f"To give it more time, run manage.py queuety workflow extend {run.pk} 1h")


def declare(operation: Operation, *arguments: Argument) -> None:
    """Declare the verb of an operation whose parameters have the names of these arguments."""

    @verb(f"workflow {operation.name}", ID, *arguments, does=operation)
    def read_and_act(terminal: Terminal, id: Any, **given: Any) -> None:
        if "data" in given:
            given["data"] = read_json(given["data"], "The data")
        for name in given.keys() & {"extend", "duration"}:
            given["more"] = read_duration(given.pop(name))
        act(terminal, operation, id, **given)


@verb(
    "workflow list",
    argument("--status", "Only this status.", choices=list(map(str, WorkflowStatus))),
    argument("--name", "Only workflows of this name."),
    TENANT,
    argument("--search", "A name, id, subject, idempotency key, step or error.", metavar="TEXT"),
    flag("--missed-deadline", "Only those that missed their deadline."),
    LIMIT,
)
def list_workflows(
    terminal: Terminal, search: str, missed_deadline: bool, limit: int, **given: str
) -> None:
    """List workflows, newest first."""
    found = searching.of_tenant(listing.workflows(), tenant := valid_tenant(given.pop("tenant")))
    found = found.filter(**{key: one_line(value) for key, value in given.items() if value})
    found = listing.missed_deadline(found) if missed_deadline else found
    matches = searching.workflows(found, search or "", tenant)
    terminal.first_rows(matches.rows.order_by("-id"), valid_limit(limit), line_of, matches.notes)


@verb("workflow status", ID)
def status(terminal: Terminal, id: str) -> None:
    """Show how a workflow stands, and why."""
    report, snapshot = _report(id), read_workflow(database(), as_id(id) or 0, as_stored=True)
    ending, branches, clocks = report.ending, report.branches, clocks_of(report.workflow)
    more = {
        "why": report.why,
        "progress": report.progress,
        "lateness": ending.lateness,
        "deadline_handler": ending.deadline_handler,
        "decision": report.decision,
        "continued_at": report.continued_at,
        "unique_key": report.unique_key,
    }
    tables = {
        "clocks": clocks.map(lambda each: clock_line(terminal, each)),
        "compensations": [
            {"step": name, "status": status} for name, status in ending.compensations.items()
        ],
        "failed_items": branches.failed_items,
        "failed_children": branches.failed_children,
        "unread_signals": report.unread_signals,
    }
    terminal.report(asdict(snapshot) | more | {"traceback": report.traceback}, tables)
    own = {
        "visit": snapshot.visit,
        "awaited_events": ", ".join(report.awaited_events) or None,
        "start_time": snapshot.run_at,
        "finished_at": snapshot.finished_at,
    }
    terminal.facts(line_of(report.workflow) | own | more)
    terminal.tables(tables)
    for heading, text in [("Traceback", report.traceback), ("State", values.show(snapshot.state))]:
        if text:
            terminal.heading(heading)
            terminal.say(text)


@verb(
    "workflow dispatch",
    argument("name", "The name of a workflow that has been registered."),
    argument("state", "A JSON object, @file, or - for standard input.", nargs="?"),
    argument("--deadline", f"Override the deadline. {DURATION}", metavar="DURATION"),
    ONCE,
    argument("--unique-key", "Start nothing while a run with this key is unfinished."),
    argument("--run-at", "Start at this ISO 8601 time, or after this duration.", metavar="WHEN"),
    FOR_TENANT,
)
def dispatch(
    terminal: Terminal, name: str, state: str, deadline: str, run_at: str, tenant: str, **keys: Any
) -> None:
    """Start a workflow, and print its id."""
    with queuety.tenant(tenant):
        workflow_id = queuety.dispatch(
            name,
            read_json(state, "The state"),
            deadline=read_duration(deadline),
            run_at=None if run_at is None else _read_moment(run_at),
            **keys,
        )
    terminal.made(workflow_id)


@verb("workflow find", argument("name", "The workflow's name."), KEY, FOR_TENANT)
def find(terminal: Terminal, name: str, key: str, tenant: str) -> None:
    """Print the id of the latest run that has a unique or an idempotency key."""
    with queuety.tenant(tenant):
        if not (workflow_id := registry.find(name).find(key)):
            raise CommandError(f"No run of {name} has the key {brief(key)}.")
    terminal.made(workflow_id)


@verb("publish", KEY, DATA, argument("--tenant", "The tenant that the event is for."))
def publish(terminal: Terminal, key: str, data: str, tenant: str) -> None:
    """Publish an event for every run that waits for its key, now or later."""
    with queuety.tenant(tenant):
        is_new = queuety.publish(key, read_json(data, "The data"))
    outcome = "was published" if is_new else "has been published before, so nothing changed"
    terminal.done(f"The event {brief(key)} {outcome}.", {"published": is_new})


def _read_moment(text: str) -> datetime:
    """Read a time, which is in the current zone unless it has an offset, or a duration from now."""
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment if moment.tzinfo else moment.replace(tzinfo=get_current_timezone())
    try:
        return clock.now() + durations.parse(text)
    except InvalidValue:
        raise InvalidValue(
            f"{brief(text)} is neither a time such as 2030-01-31T09:00 nor a duration such as 15m."
        ) from None


@verb("workflow watch", ID)
def watch(terminal: Terminal, id: str) -> None:
    """Follow a workflow until it ends. The exit code is 0 only if it completes."""
    seen = None
    with terminal.progress() as bars:
        bar = bars.add_task("")
        while True:
            report = _report(id)
            line, progress = line_of(workflow := report.workflow), report.progress
            news = (workflow.status, workflow.visit, progress if terminal.wants_json else None)
            if news != seen:
                seen, at = news, moments.short(clock.now())
                terminal.json(line | {"progress": progress})
                terminal.say(f"{at}  {workflow.status}  {line['step_name'] or ''}")
            if workflow.status in ENDED:
                break
            steps = report.definition.total_steps if report.definition else None
            bars.update(
                bar,
                description=one_line(progress or report.why or "", 80),
                completed=progress.done if progress and progress.total else workflow.step_index,
                total=progress.total if progress and progress.total else steps or None,
            )
            time.sleep(WATCH_INTERVAL)
    if workflow.status != WorkflowStatus.COMPLETED:
        cause = f": {workflow.error_message}" if workflow.error_message else "."
        raise CommandError(f"Workflow {workflow.pk} is {workflow.status}{cause}")


@verb("workflow timeline", ID)
def timeline(terminal: Terminal, id: Any) -> None:
    """List a workflow's events, attempts and waits."""
    entries = queuety.workflow_timeline(id)
    terminal.json(entries)
    lines = [
        {
            "started_at": e.started_at,
            "took": None if e.kind == "event" else (e.finished_at or clock.now()) - e.started_at,
            "kind": f"attempt {e.attempt}" if e.attempt else e.kind,
            "name": e.name,
            "status": e.status,
            "detail": values.show(e.output) if e.output else e.message,
        }
        for e in entries
    ]
    terminal.table(lines)


@verb("workflow state-at", ID, argument("step", "Its name, or its index from 0."))
def state_at(terminal: Terminal, id: Any, step: str) -> None:
    """Show the public state as it was after a step."""
    state = queuety.workflow_state_at(id, step)
    terminal.json(state)
    terminal.say(values.show(state))


@verb("workflow graph", argument("workflow", "An id, or the name of a registered workflow."))
def draw(terminal: Terminal, workflow: str) -> None:
    """Print a workflow's steps as a Mermaid flowchart, with the jumps that a run has taken."""
    if as_id(workflow):
        nodes = _report(workflow).nodes
    else:
        nodes = [Node(step, "") for step in registry.find(workflow).draft.steps]
    terminal.json({"mermaid": graph.mermaid(nodes)})
    terminal.say(graph.mermaid(nodes))


declare(workflows.retry, MORE_TIME)
declare(workflows.resume, MORE_TIME)
declare(workflows.pause)
declare(workflows.cancel)
declare(workflows.extend, argument("duration", DURATION))
declare(workflows.goal, argument("sla", "The SLA's name."), GOAL, REASON)
declare(workflows.rewind, argument("step", "The last step to keep."), MORE_TIME)
declare(
    workflows.signal, argument("name", "The signal's name."), DATA, ONCE, STEP, VISIT, MORE_TIME
)
declare(workflows.approve, DATA, STEP, VISIT, MORE_TIME)
declare(workflows.reject, DATA, STEP, VISIT, MORE_TIME)


@verb("workflow event", ID, argument("event", "Its name."), DATA, VISIT, does=workflows.event)
def send_event(terminal: Terminal, id: Any, data: str, **given: Any) -> None:
    given["data"] = read_json(data, "The data")
    perform(terminal, workflows.event, id, lambda: queuety.machine_status(id), **given)
    if terminal.verbosity:
        terminal.say(f"It is in state {queuety.machine_status(id).state!r}.")


@verb(
    "workflow upgrade",
    argument("id", "The workflow's id, or with --all its name."),
    flag("--all", "Upgrade every run of that name that can still go on."),
    does=workflows.upgrade,
)
def upgrade(terminal: Terminal, id: Any, all: bool) -> None:
    if not all:
        return act(terminal, workflows.upgrade, id)
    runs = rows(Workflow).filter(name=registry.find(id).name).exclude(status__in=FINAL)
    ids = [run.pk for run in runs.only("memo").order_by("pk") if not was_compensated(run)]
    return perform_each(terminal, workflows.upgrade, ids, "Upgrading")
