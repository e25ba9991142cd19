"""`queuety schedule`."""

from queuety.cli.operating import perform
from queuety.cli.terminal import Terminal
from queuety.cli.verbs import LIMIT, TENANT, argument, flag, valid_limit, verb
from queuety.db.schedules import key_of
from queuety.jobs.tenants import valid_tenant
from queuety.models import Schedule
from queuety.operations import installation
from queuety.operations.base import Operation
from queuety.reports import schedules
from queuety.reports.counting import rows
from queuety.schedules import declared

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
    columns = ["name", "tenant", "runs", "timing", "is_paused", "next_at", "last_run_at"]
    terminal.listing(lines, [*columns, "last_status", "problem"])
    if found[limit:]:
        terminal.warn("There are more. See --limit and --search.")


def _declare(operation: Operation, **outcome: bool) -> None:
    @verb(f"schedule {operation.name}", NAME, OF_TENANT, does=operation)
    def act(terminal: Terminal, name: str, tenant: str | None) -> None:
        name = declared.valid_schedule_name(name)
        key = key_of(name, valid_tenant(tenant))
        if name in declared.schedules and not rows(Schedule).filter(pk=key).exists():
            key = name
        perform(terminal, operation, key, lambda: {"name": name, **outcome})


_declare(installation.run_schedule)
_declare(installation.pause_schedule, is_paused=True)
_declare(installation.resume_schedule, is_paused=False)
_declare(installation.delete_schedule, deleted=True)
