"""SLAs' clocks as an operator reads them."""

from datetime import timedelta

from django.db.models import F, Prefetch

from queuety import clock
from queuety.db.tables import CLOCKS
from queuety.models import SlaClock, Workflow
from queuety.reports.counting import Excerpt, of_tenant, rows
from queuety.statuses import SlaStatus
from queuety.text import spell_span
from queuety.workflows.clocks import Clock

#: A run's page draws this many clocks, and a list of open clocks has this many.
DRAWN, LISTED = 20, 10


class ClockReport:
    """One measurement, as it stands now."""

    def __init__(self, row: SlaClock) -> None:
        self.row, self.clock, self.now = row, Clock(CLOCKS.record_of(row)), clock.now()
        self.used, self.goal = self.clock.used(self.now), self.clock.goal
        self.is_paused = not (row.ended_at or row.counting_since)
        self.status = str(row.status)
        if row.status == SlaStatus.RUNNING and row.due_at and row.due_at <= self.now:
            self.status = "due"  # Its function may yet catch up, and meet it at an earlier time.
        elif row.status == SlaStatus.RUNNING and row.is_warned:
            self.status = "at risk"
        self.usage = f"{self.spell(self.used)} of {self.spell(self.goal)}"

    @property
    def margin(self) -> str:
        """How far it is from its goal. A larger goal does not undo a miss, so it leaves no time."""
        gap = self.spell(abs(self.goal - self.used))
        if self.used > self.goal:
            return f"{gap} over"
        if self.status in (SlaStatus.MISSED, SlaStatus.CANCELLED):
            return ""
        return f"{gap} to spare" if self.row.ended_at else f"{gap} left"

    def spell(self, span: timedelta) -> str:
        """Working time is given in hours, because a working day does not have 24 of them."""
        units = 1 if timedelta(minutes=10) <= span < timedelta(hours=1) else 2
        return spell_span(span, units, in_days=not self.clock.calendar) if span else "0 min"


def clocks_of(workflow: Workflow) -> Excerpt[ClockReport]:
    """Return the latest clock of each SLA of a run, open ones first, and then earlier clocks."""
    in_order = "-is_latest", F("ended_at").desc(nulls_first=True), "-id"
    found = rows(SlaClock).filter(workflow=workflow).order_by(*in_order)
    return Excerpt.of_rows(found if workflow.has_slas else found.none(), DRAWN).map(ClockReport)


def first_due(status: SlaStatus, tenant: str | None) -> Excerpt[ClockReport]:
    """Return the open clocks of one status that are, or were, due first."""
    found = of_tenant(rows(SlaClock), tenant).filter(open_status=status).order_by("due_at")
    runs = Prefetch("workflow", rows(Workflow).only("name"))
    return Excerpt.of_rows(found.prefetch_related(runs), LISTED).map(ClockReport)
