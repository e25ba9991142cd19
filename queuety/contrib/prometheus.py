"""A collector for `prometheus_client`. It reads the database, so one is enough for all workers."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from queuety import clock
from queuety.db import database
from queuety.extras import extra
from queuety.jobs.statistics import longest_in
from queuety.reports import health, listing, queues, statistics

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
        return []  # Or registering it would query the database.

    def collect(self) -> list[Metric]:
        db = database()
        try:
            return [*_backlog(), *_attempts(), *_deadlines()]
        finally:
            if not db.in_transaction:  # The client's own server has a thread for each scrape.
                db.connection.close_if_unusable_or_obsolete()


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"queuety_{name}", meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge


def _backlog() -> Iterator[Metric]:
    workers = health.workers()
    lines = queues.queues(workers, exact=True)
    waits = {q.name: q.oldest_wait.total_seconds() if q.oldest_wait else 0 for q in lines}
    yield _gauge("queue_depth", "Jobs that are ready.", "queue", {q.name: q.ready for q in lines})
    yield _gauge("queue_oldest_wait_seconds", "The longest wait of a ready job.", "queue", waits)
    yield _gauge(
        "queue_paused", "1 if it is paused.", "queue", {q.name: q.is_paused for q in lines}
    )
    held = listing.jobs_held_back(exact=True)
    yield _gauge("jobs_held", "Jobs that wait for a time or a limit.", "reason", held)
    yield _gauge("workflows", "Those stored.", "status", listing.workflows_by_status(exact=True))
    alive = sum(worker.is_alive for worker in workers)
    yield GaugeMetricFamily("queuety_worker_processes", "Those that are alive.", alive)


def _attempts() -> Iterator[Metric]:
    outcomes = CounterMetricFamily("queuety_attempts", "Attempts.", labels=["handler", "outcome"])
    durations = HistogramMetricFamily(
        "queuety_attempt_duration_seconds", "How long attempts ran.", labels=["handler"]
    )
    for handler, totals in statistics.handlers().items():
        outcomes.add_metric([handler, "succeeded"], totals.count - totals.failed)
        outcomes.add_metric([handler, "failed"], totals.failed)
        within = list(accumulate(totals.buckets[n] for n in range(BUCKETS.stop)))
        buckets = [(f"{longest_in(n):.3f}", within[n]) for n in BUCKETS]
        durations.add_metric([handler], [*buckets, ("+Inf", totals.count)], totals.seconds)
    yield outcomes
    yield durations


def _deadlines() -> Iterator[Metric]:
    checks = health.deadline_checks()
    age = (clock.now() - checks.last_at).total_seconds() if checks.last_at else float("inf")
    yield CounterMetricFamily("queuety_deadlines_missed", "Expiries.", checks.expired)
    yield GaugeMetricFamily("queuety_deadline_check_age_seconds", "Since the last check.", age)
