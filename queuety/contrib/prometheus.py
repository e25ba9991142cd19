"""A collector for `prometheus_client`. It reads the database, so one is enough for all workers."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

from queuety import clock
from queuety.db import database
from queuety.db.metrics import Series
from queuety.engine.metrics import longest_in
from queuety.extras import extra
from queuety.models import Tally
from queuety.reports import deadlines, health, listing, queues, statistics
from queuety.reports.counting import rows

with extra("prometheus"):
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
        Metric,
    )
    from prometheus_client.registry import Collector

#: Every fourth of the stored buckets: 1 ms, 4 ms, 16 ms and so on, to about 70 minutes.
BUCKETS = range(0, 45, 4)


class QueuetyCollector(Collector):
    def describe(self) -> list[Metric]:
        """Name the metrics without a query. A registry needs the names to serve `?name[]=`."""
        return _Metrics().all()

    def collect(self) -> list[Metric]:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return _read()
        # The client's ASGI app collects on the event loop, where Django refuses queries.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(_read).result()


def _read() -> list[Metric]:
    db, metrics = database(), _Metrics()
    was_connected = db.connection.connection is not None
    try:
        # Otherwise Django would open a second connection, only to ask MariaDB for its version.
        db.connection.ensure_connection()
        metrics.read_backlog()
        metrics.read_attempts()
        metrics.read_deadlines()
    finally:
        if not was_connected:
            # The client's own server has a thread for each scrape, so nothing would reuse it.
            db.disconnect()
        elif not db.in_transaction:
            db.connection.close_if_unusable_or_obsolete()
    return metrics.all()


class _Metrics:
    """Every metric family. Each has no samples until it is read."""

    def __init__(self) -> None:
        self.depth = _gauge("queue_depth", "Jobs that are ready to run.", "queue")
        self.wait = _gauge("queue_oldest_wait_seconds", "The longest wait of a ready job.", "queue")
        self.paused = _gauge("queue_paused", "1 if the queue is paused.", "queue")
        self.held = _gauge("jobs_held", "Jobs that are scheduled, limited or blocked.", "reason")
        self.workflows = _gauge("workflows", "Workflows in the database, by status.", "status")
        self.processes = _gauge("worker_processes", "Worker processes that are alive.")
        self.attempts = _counter("attempts", "Attempts that have ended.", "handler", "outcome")
        self.durations = HistogramMetricFamily(
            "queuety_attempt_duration_seconds", "How long attempts ran.", labels=["handler"]
        )
        self.missed = _counter("deadlines_missed", "Expiries. A retried run can expire again.")
        self.results = _counter("deadlines", "Runs that met or missed one.", "workflow", "outcome")
        self.slas = _counter("slas", "Clocks that were met or missed.", "sla", "outcome")
        self.at_risk = _gauge("workflows_at_risk", "Workflows forecast to miss their deadline.")
        self.late = _gauge("workflows_past_deadline", "Unfinished workflows that are late.")
        self.check_age = _gauge("deadline_check_age_seconds", "The time since the last check.")

    def all(self) -> list[Metric]:
        return list(vars(self).values())

    def read_backlog(self) -> None:
        workers = health.workers()
        for queue in queues.queues(workers, exact=True):
            wait = queue.oldest_wait.total_seconds() if queue.oldest_wait else 0
            self.depth.add_metric([queue.name], queue.ready)
            self.wait.add_metric([queue.name], wait)
            self.paused.add_metric([queue.name], queue.is_paused)
        for reason, count in listing.jobs_held_back(exact=True).items():
            self.held.add_metric([reason], count)
        for status, count in listing.workflows_by_status(exact=True).items():
            self.workflows.add_metric([status], count)
        self.processes.add_metric([], sum(worker.is_alive for worker in workers))

    def read_attempts(self) -> None:
        for handler, totals in statistics.handlers().items():
            self.attempts.add_metric([handler, "succeeded"], totals.count - totals.failed)
            self.attempts.add_metric([handler, "failed"], totals.failed)
            within = list(accumulate(totals.buckets[n] for n in range(BUCKETS.stop)))
            buckets = [(f"{longest_in(n):.3f}", within[n]) for n in BUCKETS]
            self.durations.add_metric([handler], [*buckets, ("+Inf", totals.count)], totals.seconds)

    def read_deadlines(self) -> None:
        checks = health.deadline_checks()
        age = (clock.now() - checks.last_at).total_seconds() if checks.last_at else float("inf")
        self.missed.add_metric([], checks.expired)
        self.check_age.add_metric([], age)
        kinds = {Series.DEADLINE_TOTALS: self.results, Series.SLA_TOTALS: self.slas}
        for series, metric in kinds.items():
            found = rows(Tally).filter(series=series).values_list("handler", "failed", "count")
            totals = {(name, is_missed): count for name, is_missed, count in found}
            for name in sorted({name for name, _ in totals}):
                metric.add_metric([name, "met"], totals.get((name, False), 0))
                metric.add_metric([name, "missed"], totals.get((name, True), 0))
        late = listing.past_deadline(listing.workflows())
        self.at_risk.add_metric([], deadlines.count_at_risk(None))
        self.late.add_metric([], listing.count_due(late, None))


def _counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"queuety_{name}", meaning, labels=labels)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"queuety_{name}", meaning, labels=labels)
