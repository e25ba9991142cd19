"""The geometry of the charts. Positions are percentages, so the SVG fits any width unscaled."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import starmap

from django.utils import timezone

from queuety import clock
from queuety.reports import moments, statistics
from queuety.reports.deadlines import Record
from queuety.reports.timeline import CONDITION, TimelineEntry
from queuety.reports.workflow import WorkflowReport
from queuety.text import spell_span

#: The length and the number of periods in each range.
RANGES = {
    "4 hours": (timedelta(minutes=5), 48),
    "24 hours": (timedelta(minutes=30), 48),
    "7 days": (timedelta(hours=4), 42),
}
#: A deadline is not drawn if it is further off than this many times the run's age.
FURTHEST_DEADLINE = 4
NARROWEST = 0.5

LEGEND = {
    "queued": "Queued",
    "running": "Running",
    "failed": "Failed attempt",
    "delay": "Delay",
    "wait": "Waiting",
    "stopped": "Stopped",
    "forecast": "Forecast",
}


@dataclass(frozen=True, slots=True)
class Bar:
    kind: str
    title: str
    x: str
    width: str
    y: str = ""
    height: str = ""


def _percent(share: float) -> str:
    return f"{100 * share:.2f}%"


@dataclass(frozen=True, slots=True)
class Lane:
    kind: str
    total: int
    peak: int
    bars: list[Bar]


class ThroughputChart:
    """Draws attempts over time. Failures have their own scale, so that a few still show."""

    def __init__(self, chosen: str) -> None:
        self.ranges = list(RANGES)
        self.range = chosen if chosen in RANGES else "24 hours"
        length, count = RANGES[self.range]
        periods = statistics.throughput(length, count)
        self.period = spell_span(length)
        self.lanes = [self._lane(kind, periods) for kind in ("succeeded", "failed")]
        pattern = "%a %H:%M" if length > timedelta(hours=1) else "%H:%M"
        starts = [periods[n * count // 3].start for n in range(3)]
        self.ticks = [*(timezone.localtime(start).strftime(pattern) for start in starts), "now"]

    def _lane(self, kind: str, periods: Sequence[statistics.Period]) -> Lane:
        counts = [getattr(period, kind) for period in periods]
        peak, step, bars = max(counts), 1 / len(periods), []
        for n, (period, count) in enumerate(zip(periods, counts, strict=True)):
            if count:
                height = max(count / peak, 0.04)
                shape = map(_percent, (n * step, 0.8 * step, 1 - height, height))
                bars.append(Bar(kind, f"{count:,} from {moments.short(period.start)}", *shape))
        return Lane(kind, sum(counts), peak, bars)


class DeadlineCharts:
    """Draws one workflow's trend, with misses on top, and how much of their time its runs used."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.trend = _stacked(
            [(f"from {moments.short(each.start)}", each.met, each.missed) for each in record.trend]
        )
        *within, over = record.used
        tenths = [(f"using {10 * n} to {10 * n + 10}%", count, 0) for n, count in enumerate(within)]
        self.used = _stacked([*tenths, ("past the deadline", 0, over)])
        self.deadline = _percent((len(within) - 0.1) / len(record.used))


def _stacked(columns: Sequence[tuple[str, int, int]]) -> list[Bar]:
    peak, step, bars = max(met + missed for _, met, missed in columns), 1 / len(columns), []
    for n, (title, *counts) in enumerate(columns):
        top = 1.0
        for kind, count in zip(("met", "missed"), counts, strict=True):
            if count:
                top -= (height := 0.04 + 0.92 * count / peak)
                shape = map(_percent, (n * step, 0.8 * step, top, height))
                bars.append(Bar(kind, f"{count:,} {kind}, {title}", *shape))
    return bars


@dataclass(frozen=True, slots=True)
class Row:
    name: str
    took: str
    bars: list[Bar]
    output: str
    is_longest: bool
    is_discarded: bool = False


class TimeChart:
    """A row for each visit to a step, with the deadline drawn across them."""

    def __init__(self, report: WorkflowReport) -> None:
        workflow, self._now = report.workflow, clock.now()
        self._stops = [(start, end or self._now) for start, end in report.stops]
        self._steps = {s.name: s for s in report.definition.steps} if report.definition else {}
        visits = sorted(
            (entry for entry in report.timeline if entry.kind in ("step", "wait")),
            key=lambda entry: entry.visit,
        )
        attempts = defaultdict[int, list[TimelineEntry]](list)
        for entry in report.timeline:
            if entry.kind == "attempt" and entry.name in (entry.step_name, CONDITION):
                attempts[entry.visit].append(entry)
        self.start = min((visit.started_at for visit in visits), default=workflow.created_at)
        end = max(map(self._end, visits), default=self.start)
        done_at, end = end, max(end, report.expected_at or end)
        deadline_at, so_far = workflow.deadline_at, end - self.start
        is_near = (
            deadline_at and self.start <= deadline_at <= self.start + FURTHEST_DEADLINE * so_far
        )
        self.end = max(end, deadline_at) if is_near else end
        self._span = 1.02 * max(self.end - self.start, timedelta(milliseconds=1))
        self.length = spell_span(self.end - self.start)
        self.deadline = _percent((deadline_at - self.start) / self._span) if is_near else None
        #: Whether the deadline is so far left that its label must go on the right of its line.
        self.is_deadline_early = is_near and deadline_at - self.start < self._span / 3
        longest = max(visits, key=self._took, default=None)
        self.rows = [
            Row(
                visit.name,
                spell_span(self._took(visit)),
                list(self._bars(visit, attempts[visit.visit])),
                report.outputs.get(visit.visit, ""),
                visit is longest and len(visits) > 1 and bool(so_far),
                report.is_discarded(visit.visit),
            )
            for visit in visits
        ]
        self.steps = len(self.rows)
        if end > done_at:
            bars = [self._bar("forecast", done_at, end)]
            self.rows.append(Row("the rest", spell_span(end - done_at), bars, "", False))
        self.has_discarded = any(row.is_discarded for row in self.rows)
        self.with_output = [row for row in self.rows if row.output]
        used = {bar.kind for row in self.rows for bar in row.bars}
        self.legend = {kind: label for kind, label in LEGEND.items() if kind in used}

    def _end(self, entry: TimelineEntry) -> datetime:
        return entry.finished_at or self._now

    def _took(self, visit: TimelineEntry) -> timedelta:
        pieces = self._pieces("", visit.started_at, self._end(visit))
        return sum((end - start for kind, start, end in pieces if not kind), timedelta(0))

    def _pieces(
        self, kind: str, start: datetime, end: datetime
    ) -> Iterator[tuple[str, datetime, datetime]]:
        """Split a period wherever the workflow lay failed or paused."""
        began = start
        for stop, restart in self._stops:
            if (stop := max(stop, start)) < (restart := min(restart, end)):
                yield from [(kind, start, stop)] if start < stop else []
                yield "stopped", stop, (start := restart)
        if start < end or start == began:
            yield kind, start, end

    def _bars(self, visit: TimelineEntry, attempts: list[TimelineEntry]) -> Iterator[Bar]:
        step, start, end = self._steps.get(visit.name), visit.started_at, self._end(visit)
        if visit.kind == "wait" or (step and step.starts_workflows):
            yield from starmap(
                self._bar, self._pieces(step.activity if step else "wait", start, end)
            )
            return
        yield from starmap(self._bar, self._pieces("queued", start, end))
        if step and step.fans_out and any(not attempt.error for attempt in attempts):
            pieces = self._pieces("running", min(each.started_at for each in attempts), end)
            yield from (self._bar(*piece) for piece in pieces if piece[0] == "running")
        for attempt in attempts:
            kind = "failed" if attempt.error else "running"
            yield self._bar(kind, attempt.started_at, min(self._end(attempt), self.end))

    def _bar(self, kind: str, start: datetime, end: datetime) -> Bar:
        title = f"{LEGEND[kind]}: {spell_span(end - start)} from {moments.short(start)}"
        width = max((end - start) / self._span, NARROWEST / 100)
        return Bar(kind, title, _percent((start - self.start) / self._span), _percent(width))
