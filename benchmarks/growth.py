"""What large tables cost: held and idle rows, an old snapshot, and pruning under load.

Usage: DATABASE_URL=<an empty database> python benchmarks/growth.py [SECTION ...]
The sections are simulate, idle_rows, pruning and old_snapshot. By default all of them run.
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
ROWS = 500_000


def fill(job: queuety.JobFunction[..., None], count: int) -> None:
    for start in range(0, count, 10_000):
        job.dispatch_many({"n": n} for n in range(start, min(count, start + 10_000)))


def pace(count: int = TIMED_JOBS, last: int | None = None, **settings: str) -> float:
    """Jobs a second, from the first start to the last finish, of all jobs or of the `last` ones."""
    newest = jobs.aggregate(id=Max("id"))["id"] or 0
    timed = jobs.filter(pk__gt=newest)
    fill(tick, count)
    with worker("--queue", "default", **settings):
        wait_until(timed.order_by("-id").values_list("finished_at", flat=True).first)
        wait_until(lambda: not timed.exclude(status="completed").exists())
    if last:
        timed, count = timed.filter(pk__gt=timed.aggregate(id=Max("id"))["id"] - last), last
    times = timed.aggregate(first=Min("started_at"), last=Max("finished_at"))
    return count / (times["last"] - times["first"]).total_seconds()


def finish_long_ago(count: int) -> None:
    fill(tick, count)
    ids = jobs.aggregate(first=Min("id"), last=Max("id"))
    for start in range(ids["first"], ids["last"] + 1, 100):
        at = timezone.now() - timedelta(days=30)
        some = jobs.filter(pk__range=(start, start + 99))
        some.update(status="completed", ready=None, finished_at=at)
    if connection.vendor == "postgresql":  # After 30 days, autovacuum would have done this.
        connection.cursor().execute("VACUUM ANALYZE queuety_job")


def beside(label: str, prepare: Callable[[], object], **settings: str) -> None:
    empty()
    usual = pace()
    empty()
    prepare()
    print(f"{label}: {pace(**settings) / usual:.0%} of {usual:,.0f} jobs/s", flush=True)


def idle_rows() -> None:
    held = tick.using(rate_limit=queuety.Rate(1, per=3600), priority=9)
    beside(f"{ROWS:,} held by a limit", lambda: fill(held, ROWS))
    beside(f"{ROWS:,} finished", lambda: finish_long_ago(ROWS))
    beside(f"{ROWS:,} future", lambda: fill(tick.using(delay=86_400, priority=9), ROWS))
    beside(f"{ROWS:,} on another queue", lambda: fill(tick.using(queue="a", priority=9), ROWS))
    beside(f"{ROWS:,} due later", lambda: fill(tick.using(priority=-1), ROWS))


def pruning() -> None:
    beside(f"pruning {ROWS:,}", lambda: finish_long_ago(ROWS), RETENTION_DAYS="7")
    print(f"meanwhile {ROWS + TIMED_JOBS - jobs.count():,} were deleted")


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
        held = pace(200_000, last=40_000)
    reader.close()
    print(f"the last 40,000 of 200,000 under an old snapshot: {held / usual:.0%} of {usual:,.0f}")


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
    for section in sys.argv[1:] or ("simulate", "idle_rows", "pruning", "old_snapshot"):
        globals()[section]()
