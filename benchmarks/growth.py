"""What large tables cost: held and idle rows, an old snapshot, and pruning under load.

Usage: DATABASE_URL=<an empty database> python benchmarks/growth.py [ROWS]
"""

import logging
import statistics
import sys
import time
from collections.abc import Callable
from datetime import timedelta

import queuety
from django.apps import apps
from django.db import connection, connections, transaction
from django.db.models import Max, Min
from django.utils import timezone
from queuety.testing import Simulator

from handlers import fail_once, tick
from project import empty, set_up_empty_database, wait_until, worker

TIMED_JOBS = 60_000


def fill(job: queuety.JobFunction[..., None], count: int) -> None:
    for start in range(0, count, 10_000):
        job.dispatch_many({"n": n} for n in range(start, min(count, start + 10_000)))


def pace(count: int = TIMED_JOBS, **settings: str) -> float:
    """Jobs a second, from the first start to the last finish."""
    timed = jobs.filter(pk__gt=jobs.aggregate(id=Max("id"))["id"] or 0)
    fill(tick, count)
    with worker("--queue", "default", **settings):
        wait_until(timed.order_by("-id").values_list("finished_at", flat=True).first)
        wait_until(lambda: not timed.exclude(status="completed").exists())
    times = timed.aggregate(first=Min("started_at"), last=Max("finished_at"))
    return count / (times["last"] - times["first"]).total_seconds()


def finish_long_ago(count: int) -> None:
    fill(tick, count)
    jobs.update(status="completed", ready=None, finished_at=timezone.now() - timedelta(days=30))


def beside(label: str, prepare: Callable[[], object], **settings: str) -> None:
    empty()
    usual = pace()
    empty()
    prepare()
    print(f"{label}: {pace(**settings) / usual:.0%} of {usual:,.0f} jobs/s", flush=True)


def old_snapshot() -> None:
    empty()
    usual = pace(100_000)
    reader = connections.create_connection("default")
    with reader.cursor() as cursor:
        if connection.vendor == "sqlite":
            cursor.execute("BEGIN")
        elif connection.vendor == "mysql":
            cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            cursor.execute("BEGIN")
        else:
            cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        cursor.execute("SELECT count(*) FROM queuety_job")
        held = pace(100_000)
    reader.close()
    if connection.vendor == "postgresql":
        connection.cursor().execute("VACUUM queuety_job")
    after = pace(100_000)
    print(f"100,000 jobs under an old snapshot: {held / usual:.0%}, then {after / usual:.0%}")


def simulate() -> None:
    flow = queuety.workflow("patient").then(fail_once).delay(days=3).delay(days=1)
    flow = flow.must_complete_within(days=3, hours=1)
    times = []
    for _ in range(9):
        began = time.perf_counter()
        with transaction.atomic(), Simulator() as sim:
            connection.atomic_blocks[-1]._from_testcase = True
            sim.only_schedules()
            workflow_id = flow.dispatch()
            sim.advance(days=365)
            if not queuety.workflow_status(workflow_id).deadline_exceeded:
                raise SystemExit("The simulated workflow did not expire.")
        times.append((time.perf_counter() - began) * 1000)
    print(f"a simulated year: {statistics.median(times):.0f} ms, and {times[0]:.0f} the first time")


if __name__ == "__main__":
    set_up_empty_database(__doc__)
    logging.disable(logging.ERROR)
    jobs = apps.get_model("queuety", "Job").objects
    rows = int(sys.argv[1]) if sys.argv[1:] else 500_000
    simulate()
    held = tick.using(rate_limit=queuety.Rate(1, per=3600), priority=9)
    beside(f"{rows:,} held by a limit", lambda: fill(held, rows))
    beside(f"{rows:,} finished", lambda: finish_long_ago(rows))
    beside(f"{rows:,} future", lambda: fill(tick.using(delay=86_400, priority=9), rows))
    beside(f"{rows:,} on another queue", lambda: fill(tick.using(queue="a", priority=9), rows))
    beside(f"{rows:,} due later", lambda: fill(tick.using(priority=-1), rows))
    beside(f"pruning {2 * rows:,}", lambda: finish_long_ago(2 * rows), RETENTION_DAYS="7")
    old_snapshot()
