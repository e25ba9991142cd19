"""`queuety schedule`."""

from django.core.management import CommandError

import queuety
from queuety.cli.terminal import Terminal
from queuety.cli.verbs import LIMIT, TENANT, argument, flag, valid_limit, verb
from queuety.reports import schedules

NAME = argument("name", "The schedule's name.")
OF_TENANT = argument("--tenant", "The tenant that it was set for.")


@verb(
    "schedule list",
    argument("--search", "Part of a name, or of what it runs.", metavar="TEXT"),
    TENANT,
    flag("--stopped", "Only those that have stopped."),
    LIMIT,
)
def list_schedules(terminal: Terminal, search: str, tenant: str, stopped: bool, limit: int) -> None:
    """List the schedules that the code declares, and then those that were set at run time."""
    found = schedules.Search(search or "", tenant or "", stopped).page(0, valid_limit(limit) + 1)
    lines = schedules.lines(found[:limit])
    columns = [
        "name",
        "tenant",
        "runs",
        "timing",
        "is_paused",
        "next_at",
        "last_run_at",
        "last_status",
    ]
    if any(line.problem for line in lines):
        columns.append("problem")
    terminal.listing(lines, columns)
    if found[limit:]:
        terminal.warn("There are more. See --limit and --search.")


@verb("schedule run", NAME, OF_TENANT)
def run_schedule(terminal: Terminal, name: str, tenant: str | None) -> None:
    """Dispatch a schedule now, and print the id of its job or workflow."""
    with queuety.tenant(tenant):
        terminal.made(queuety.run_schedule(name))


@verb("schedule pause", NAME, OF_TENANT)
def pause_schedule(terminal: Terminal, name: str, tenant: str | None) -> None:
    """Stop a schedule's ticks, across deploys."""
    with queuety.tenant(tenant):
        queuety.pause_schedule(name)
    terminal.done(f"Schedule {name!r} is paused.", {"name": name, "is_paused": True})


@verb("schedule resume", NAME, OF_TENANT)
def resume_schedule(terminal: Terminal, name: str, tenant: str | None) -> None:
    """Let a schedule run again, from its next tick."""
    with queuety.tenant(tenant):
        queuety.resume_schedule(name)
    terminal.done(f"Schedule {name!r} is running.", {"name": name, "is_paused": False})


@verb("schedule delete", NAME, OF_TENANT)
def delete_schedule(terminal: Terminal, name: str, tenant: str | None) -> None:
    """Delete a schedule that was set at run time."""
    with queuety.tenant(tenant):
        if not queuety.delete_schedule(name):
            whose = f" for the tenant {tenant!r}" if tenant else ""
            raise CommandError(f"No schedule is set as {name!r}{whose}.")
    terminal.done(f"Schedule {name!r} is deleted.", {"name": name, "deleted": True})
