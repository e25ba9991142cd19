"""How workflows have done against their deadlines and SLAs, and what is late or nearly so now."""

from bisect import bisect_left
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, TypeVar

from django.db.models import QuerySet, Sum
from django.db.models.functions import Left

from queuety import clock
from queuety.db import database, risks
from queuety.db.metrics import ALWAYS, OVER, Series, start_of_period
from queuety.db.tables import STATELESS_WORKFLOWS
from queuety.engine.risks import Forecaster
from queuety.jobs.tenants import valid_tenant
from queuety.models import SlaClock, Tally, Workflow
from queuety.reports import clocks, listing
from queuety.reports.counting import MAX_COUNTED, Count, Excerpt, of_tenant, rows
from queuety.statuses import Risk, SlaStatus
from queuety.text import NAME_LENGTH

R = TypeVar("R", bound="Record")

#: The length and the number of the periods in the trend of each range.
RANGES = {
    "day": (timedelta(hours=1), 24),
    "week": (timedelta(hours=6), 28),
    "month": (timedelta(days=1), 30),
}
RUNS_SHOWN = 20
_HOW_RUNS_COUNT = (
    "Each run counts once. One that was unfinished at its deadline has missed it, even if it "
    "still waits or was given more time afterwards. These are left out: runs that still have "
    "time, runs with no deadline, and runs that failed or were cancelled before their deadline."
)
_HOW_CLOCKS_COUNT = (
    "Each clock counts once, when it is met or missed. The times are those of the clocks that have "
    "ended, without pauses and closed hours, and are accurate to within a fifth."
)


@dataclass(slots=True)
class Period:
    start: datetime
    met: int = 0
    missed: int = 0


@dataclass(frozen=True, slots=True)
class LongestStep:
    """A step that took the most time in some of the runs that missed."""

    name: str
    runs: int
    mean: timedelta


@dataclass(slots=True)
class Record:
    """The results of one workflow or SLA in one range."""

    name: str
    trend: list[Period]
    met: int = 0
    missed: int = 0

    @property
    def share_met(self) -> str:
        """The share is rounded down, so that it reads 100% only if none has missed."""
        return f"{1000 * self.met // (self.met + self.missed) / 10:g}%"


@dataclass(slots=True)
class DeadlineRecord(Record):
    #: How many runs used each tenth of their allowance. The last entry counts those that missed.
    used: list[int] = field(default_factory=lambda: [0] * (OVER + 1))
    longest_steps: list[LongestStep] = field(default_factory=list)


@dataclass(slots=True)
class SlaRecord(Record):
    #: Of the time used: the mean of the bucket that has each. None until a clock has ended.
    median: timedelta | None = None
    p95: timedelta | None = None


class DeadlineReport:
    """The report on one tenant, or on everyone."""

    def __init__(self, chosen: str = "", tenant: str | None = None) -> None:
        self.range = chosen if chosen in RANGES else "week"
        self.tenant = valid_tenant(tenant) or None
        self.length, self._count = RANGES[self.range]
        now = clock.now()
        self.since = start_of_period(now, self.length) - (self._count - 1) * self.length
        self._tallies = of_tenant(rows(Tally), self.tenant).filter(period__range=(self.since, now))
        #: The unfinished runs that are latest.
        self.past_deadline = listing.first_due(ALWAYS, now, RUNS_SHOWN, self.tenant)
        self.nearest_clocks = clocks.first_due(SlaStatus.RUNNING, self.tenant)
        self.missed_clocks = clocks.first_due(SlaStatus.MISSED, self.tenant)

    @property
    def notes(self) -> list[str]:
        return [_HOW_RUNS_COUNT, _HOW_CLOCKS_COUNT] if self.slas else [_HOW_RUNS_COUNT]

    @property
    def has_tenants(self) -> bool:
        running = rows(SlaClock).filter(open_status=SlaStatus.RUNNING)
        named = (each.filter(tenant__gt="").order_by("tenant") for each in (rows(Tally), running))
        return any(each.values_list("tenant")[:1] for each in named)

    def _sums(self, series: Series, *by: str) -> QuerySet[Any, Any]:
        """Return each name and the columns `by`, with the sums of the counts and the seconds."""
        found = self._tallies.filter(series=series.of(self.tenant))
        # MariaDB groups a text column on disk. This one has at most two names and a line break.
        found = found.annotate(name=Left("handler", 2 * NAME_LENGTH + 1)).values_list("name", *by)
        return found.annotate(n=Sum("count"), s=Sum("seconds"))

    def _results(self, series: Series, kind: type[R]) -> dict[str, R]:
        """Return the records by name. Those with the most misses come first."""
        records = dict[str, R]()
        for name, hour, is_missed, count, _ in self._sums(series, "period", "failed"):
            if name not in records:
                starts = (self.since + n * self.length for n in range(self._count))
                records[name] = kind(name, list(map(Period, starts)))
            for each in (records[name], records[name].trend[(hour - self.since) // self.length]):
                each.missed += count * is_missed
                each.met += count * (not is_missed)
        in_order = sorted(records.values(), key=lambda each: (-each.missed, -each.met, each.name))
        return {each.name: each for each in in_order}

    @cached_property
    def records(self) -> list[DeadlineRecord]:
        records = self._results(Series.DEADLINES, DeadlineRecord)
        for name, tenth, count, _ in self._sums(Series.DEADLINES, "bucket"):
            if name in records:
                records[name].used[min(tenth, OVER)] += count
        for both, count, seconds in self._sums(Series.LONGEST_STEPS).order_by("-n"):
            name, _, step = both.partition("\n")
            if name in records:
                mean = timedelta(seconds=seconds / count)
                records[name].longest_steps.append(LongestStep(step, count, mean))
        return list(records.values())

    @cached_property
    def slas(self) -> list[SlaRecord]:
        records = self._results(Series.SLAS, SlaRecord)
        cells = self._sums(Series.SLA_TIMES, "bucket").order_by("name", "bucket")
        for name, buckets in groupby(cells, lambda cell: cell[0]):
            if record := records.get(name):
                *_, counts, seconds = zip(*buckets, strict=True)
                ranks = list(accumulate(counts))
                places = (bisect_left(ranks, percent * ranks[-1] / 100) for percent in (50, 95))
                record.median, record.p95 = (timedelta(0, seconds[n] / counts[n]) for n in places)
        return list(records.values())

    @cached_property
    def at_risk(self) -> Excerpt[tuple[Workflow, datetime | None]]:
        """The runs whose deadlines are nearest, and when each is expected to end."""
        marked = at_risk(of_tenant(listing.workflows(), self.tenant))
        nearest = [
            workflow
            for name in risks.names(database(), Risk.AT_RISK)
            for workflow in marked.filter(name=name).order_by("deadline_at", "id")[:RUNS_SHOWN]
        ]
        nearest.sort(key=lambda workflow: (workflow.deadline_at, workflow.pk))
        first = Excerpt.of(nearest, RUNS_SHOWN, Count.of(marked, MAX_COUNTED, "name"))
        expected = forecasts([workflow.pk for workflow in first])
        return first.map(lambda workflow: (workflow, expected.get(workflow.pk)))


def forecasts(ids: list[int]) -> dict[int, datetime | None]:
    forecaster = Forecaster(db := database())
    return {run.id: forecaster.expected_at(run) for run in db.get(STATELESS_WORKFLOWS, ids)}


def at_risk(found: QuerySet[Workflow]) -> QuerySet[Workflow]:
    """Keep the runs that are forecast to miss a deadline which has not passed yet."""
    return found.filter(risk=Risk.AT_RISK, deadline_at__gt=clock.now())


def count_at_risk(most: int | None) -> Count:
    return Count.of(at_risk(rows(Workflow)), most, "name")
