"""The geometry of the charts. Positions are percentages, so the SVG fits any width unscaled."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby, pairwise, starmap

from django.utils import timezone

from queuety import clock
from queuety.reports import moments, statistics
from queuety.reports.clocks import ClockReport
from queuety.reports.deadlines import DeadlineRecord, Record
from queuety.reports.timeline import CONDITION, TimelineEntry
from queuety.reports.workflow import WorkflowReport
from queuety.text import spell_span
from queuety.workflows.calendars import open_times

#: The length and the number of periods in each range.
RANGES = {
    "4 hours": (timedelta(minutes=5), 48),
    "24 hours": (timedelta(minutes=30), 48),
    "7 days": (timedelta(hours=4), 42),
}
#: A deadline is not drawn if it is further off than this many times the run's age.
FURTHEST_DEADLINE = 4
NARROWEST = 0.005
#: The closed hours of a longer clock would be too narrow to see.
LONGEST_WITH_CLOSED_HOURS = timedelta(days=100)
#: At their true length, nights and weekends would take up most of a clock's bar.
CLOSED_SCALE = 0.05

LEGEND = {
    "queued": "Queued",
    "running": "Running",
    "failed": "Failed attempt",
    "delay": "Delay",
    "wait": "Waiting",
    "stopped": "Stopped",
    "forecast": "Forecast",
}
CLOCK_LEGEND = {
    "used": "Time used",
    "over": "Over the goal",
    "left": "Time left",
    "paused": "Paused",
    "closed": "Closed hours",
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


def _stacked(titles: Sequence[str], **kinds: Sequence[int]) -> list[Bar]:
    """Draw a column for each title, with its count of each kind. Even the smallest count shows."""
    peak, step, bars = max(map(sum, zip(*kinds.values(), strict=True))), 1 / len(titles), []
    for n, title in enumerate(titles):
        top = 1.0
        for kind, counts in kinds.items():
            if counts[n]:
                top -= (height := 0.04 + (1 - 0.04 * len(kinds)) * counts[n] / peak)
                shape = map(_percent, (n * step, 0.8 * step, top, height))
                bars.append(Bar(kind, f"{counts[n]:,} {kind}, {title}", *shape))
    return bars


def _timed(kind: str, start: datetime, end: datetime, x: float, width: float) -> Bar:
    title = f"{(LEGEND | CLOCK_LEGEND)[kind]}: {spell_span(end - start)} {_since(start)}"
    return Bar(kind, title, _percent(x), _percent(max(width, NARROWEST)))


def _since(start: datetime) -> str:
    return f"from {moments.short(start)}"


class Lane:
    def __init__(self, kind: str, periods: Sequence[statistics.Period]) -> None:
        counts = [getattr(each, kind) for each in periods]
        self.kind, self.total, self.peak = kind, sum(counts), max(counts)
        self.bars = _stacked([_since(each.start) for each in periods], **{kind: counts})


class ThroughputChart:
    """Draws attempts over time. Failures have their own scale, so that a few still show."""

    def __init__(self, chosen: str) -> None:
        self.ranges = list(RANGES)
        self.range = chosen if chosen in RANGES else "24 hours"
        length, count = RANGES[self.range]
        periods = statistics.throughput(length, count)
        self.period = spell_span(length)
        self.lanes = [Lane(kind, periods) for kind in ("succeeded", "failed")]
        pattern = "%a %H:%M" if length > timedelta(hours=1) else "%H:%M"
        starts = [periods[n * count // 3].start for n in range(3)]
        self.ticks = [*(timezone.localtime(start).strftime(pattern) for start in starts), "now"]


class RecordCharts:
    """Draws a trend, with misses on top. For a workflow, it also draws the time that runs used."""

    def __init__(self, record: Record) -> None:
        self.record, starts = record, [_since(each.start) for each in record.trend]
        met, missed = zip(*((each.met, each.missed) for each in record.trend), strict=True)
        self.trend = _stacked(starts, met=met, missed=missed)
        if isinstance(record, DeadlineRecord):
            *within, over = record.used
            titles = [*(f"using {n} to {n + 10}%" for n in range(0, 100, 10)), "past the deadline"]
            self.used = _stacked(titles, met=[*within, 0], missed=[0] * len(within) + [over])


class ClockChart:
    """Draws a clock from its start, as far as its due time or its latest moment."""

    def __init__(self, report: ClockReport) -> None:
        self.report, row, pauses = report, report.row, report.clock.pauses
        start, stop = row.started_at, max(row.started_at, row.ended_at or report.now)
        end, due_at = max(stop, row.due_at or stop), row.due_at or stop
        calendar = report.clock.calendar if end - start < LONGEST_WITH_CLOSED_HOURS else None
        opening = [at for period in open_times(calendar, start, end) for at in period]

        def kind_from(at: datetime) -> str:
            if bisect(pauses, at) % 2 and at < stop:
                return "paused"
            if not bisect(opening, at) % 2:
                return "closed"
            return "left" if at >= stop else "over" if at >= due_at else "used"

        cuts = sorted(at for at in {start, stop, due_at, *pauses, *opening} if start <= at <= end)
        places = {start: timedelta()}
        for a, b in pairwise(cuts):
            places[b] = places[a] + (b - a) * (1 if bisect(opening, a) % 2 else CLOSED_SCALE)
        x = {at: place / (places[end] or timedelta.resolution) for at, place in places.items()}
        changes = [next(same) for _, same in groupby(cuts[:-1], kind_from)]
        pieces = [(kind_from(a), a, b) for a, b in pairwise([*changes, end])]
        self.bars = [_timed(kind, a, b, x[a], x[b] - x[a]) for kind, a, b in pieces]
        self.due, self.is_due_early = _percent(x.get(due_at, 0)), x.get(due_at, 0) < 0.5
        drawn = sum((b - a for kind, a, b in pieces if kind in ("used", "over")), timedelta())
        #: Earlier calendars, and the oldest of very many pauses, are not stored.
        self.is_rough = abs(drawn - report.used) > timedelta(seconds=1)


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
        furthest = self.start + FURTHEST_DEADLINE * so_far
        is_near = deadline_at and self.start <= deadline_at <= furthest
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
        return _timed(
            kind, start, end, (start - self.start) / self._span, (end - start) / self._span
        )
