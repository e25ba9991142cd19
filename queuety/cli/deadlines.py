"""The verbs about deadlines."""

from functools import partial
from textwrap import fill

from django.template.defaultfilters import pluralize

import queuety
from queuety import clock, durations
from queuety.cli.terminal import Terminal
from queuety.cli.verbs import DURATION, LIMIT, TENANT, argument, valid_limit, verb
from queuety.cli.workflows import clock_line, line_of
from queuety.db.metrics import ALWAYS
from queuety.models import Workflow
from queuety.reports import listing, moments
from queuety.reports.deadlines import RANGES, DeadlineReport, Record
from queuety.text import spell_span
from queuety.worker.running.reporting import log_to_stderr

_BARS = " ▁▂▃▄▅▆▇█"


@verb("deadlines check")
def check(terminal: Terminal) -> None:
    """Expire the workflows that are past their deadline, and run their handlers."""
    log_to_stderr(terminal.verbosity)
    expired = queuety.check_deadlines()
    terminal.done(f"{expired} workflow{pluralize(expired)} expired.", {"expired": expired})


@verb("deadlines list", argument("--within", DURATION, default="36500d", metavar="DURATION"), LIMIT)
def list_deadlines(terminal: Terminal, within: str, limit: int) -> None:
    """List unfinished workflows by their deadlines, beginning with those that are past them."""
    found = listing.first_due(ALWAYS, clock.now() + durations.parse(within), valid_limit(limit))
    lines = [
        line_of(each)
        | {"due": moments.relative(each.deadline_at), "past_deadline": listing.is_late(each)}
        for each in found
    ]
    columns = ["id", "name", "status", "step_name", "deadline_at", "due", "past_deadline"]
    terminal.listing(lines, columns)


def due_line(workflow: Workflow) -> dict[str, object]:
    line = line_of(workflow)
    return {name: line[name] for name in ("id", "name", "status", "step_name", "deadline_at")}


@verb(
    "deadlines report",
    argument("--over", "How far back (week).", choices=list(RANGES), default="week"),
    TENANT,
)
def report(terminal: Terminal, over: str, tenant: str) -> None:
    """Show how many deadlines and SLAs have been met, and what is late or nearly so now."""
    found = DeadlineReport(over, tenant)
    tables = {
        "past_their_deadline": found.past_deadline.map(due_line),
        "at_risk": found.at_risk.map(lambda each: due_line(each[0]) | {"expected_at": each[1]}),
        "missed_clocks": found.missed_clocks.map(partial(clock_line, terminal)),
        "nearest_clocks": found.nearest_clocks.map(partial(clock_line, terminal)),
    }
    terminal.report({"since": found.since, "workflows": found.records, "slas": found.slas}, tables)
    terminal.say(f"Since {moments.local(found.since)}, as of the latest deadline check.")
    terminal.say(fill(" ".join(found.notes), 80))
    for record in found.records:
        steps = [f"{s.name} in {s.runs:,} ({spell_span(s.mean)})" for s in record.longest_steps]
        used = f"0% {_bars(record.used[:-1])} 100%, and {record.missed:,} over"
        terminal.heading(record.name)
        terminal.facts(_facts(record, "runs", allowance_used=used, longest_step_in_misses=steps))
    for sla in found.slas:
        median, p95 = (each and spell_span(each, in_days=False) for each in (sla.median, sla.p95))
        terminal.heading(f"SLA {sla.name}")
        terminal.facts(_facts(sla, "clocks", median_time_used=median, p95_time_used=p95))
    if not found.records:
        terminal.say("No deadline has been met or missed.")
    terminal.tables(tables)


def _facts(record: Record, noun: str, **others: object) -> dict[str, object]:
    return {
        "met": f"{record.met:,} of {record.met + record.missed:,} ({record.share_met})",
        f"{noun}_over_time": _bars([each.met + each.missed for each in record.trend]),
        "misses_over_time": _bars([each.missed for each in record.trend]),
    } | others


def _bars(counts: list[int]) -> str:
    peak, top = max(counts) or 1, len(_BARS) - 1
    return "".join(_BARS[-(-count * top // peak)] if count else "·" for count in counts)
