"""The schedules that this code declares, with how far each has got."""

from dataclasses import dataclass
from datetime import datetime

from queuety import clock
from queuety.models import Schedule
from queuety.reports.counting import rows
from queuety.schedules import declared, ticking


@dataclass(frozen=True, slots=True)
class ScheduleLine:
    name: str
    runs: str
    timing: str
    is_paused: bool
    next_at: datetime | None
    last_run_at: datetime | None
    last_job_id: int | None
    last_workflow_id: int | None


def schedules() -> list[ScheduleLine]:
    stored, lines = rows(Schedule).in_bulk(), []
    for name, each in sorted(declared.schedules.items()):
        row = stored.get(name) or Schedule(paused=False, rules="{}", done_until=clock.now())
        timing = each.problem or str(each.timing)
        next_at = None if each.problem else ticking.next_tick(each, row)
        last = (row.last_run_at, row.last_job_id, row.last_workflow_id)
        lines.append(ScheduleLine(name, each.runs, timing, row.paused, next_at, *last))
    return lines
