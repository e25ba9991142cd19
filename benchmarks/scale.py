"""What a large backlog costs: one deadline check, and a worker's memory and pace.

Usage: DATABASE_URL=<an empty database> python benchmarks/scale.py [WORKFLOWS]
"""

import statistics
import subprocess
import sys
import time

import psutil
import queuety
from django.db import connection
from django.test.utils import CaptureQueriesContext

from project import ROOT, set_up_empty_database

WORK_SECONDS = 20


def step(state: dict[str, int]) -> dict[str, int]:
    return {"n": state["n"] + 1}


def fill(count: int) -> None:
    flow = queuety.workflow("backlog").must_complete_within(days=1)
    for _ in range(5):
        flow = flow.then("benchmarks.scale.step")
    began = time.monotonic()
    for start in range(0, count, 10_000):
        flow.dispatch_many([{"n": 0}] * min(10_000, count - start))
    print(f"dispatch_many: {count / (time.monotonic() - began):,.0f} workflows/s")


def time_the_check() -> None:
    times = []
    for _ in range(21):
        with CaptureQueriesContext(connection) as queries:
            began = time.monotonic()
            expired = queuety.check_deadlines()
            times.append(time.monotonic() - began)
        if (expired, len(queries)) != (0, 1):
            raise SystemExit(f"The check expired {expired} in {len(queries)} queries.")
    print(f"check, none due: 1 query, {statistics.median(times) * 1000:.2f} ms")


def watch_a_worker() -> None:
    from queuety.models import Step

    worker = subprocess.Popen([sys.executable, ROOT / "manage.py", "queuety_work", "-v", "0"])
    peak, began = 0, time.monotonic()
    try:
        while time.monotonic() - began < WORK_SECONDS:
            supervisor = psutil.Process(worker.pid)
            peak = max(peak, *(p.memory_info().rss for p in [supervisor, *supervisor.children()]))
            time.sleep(0.1)
    finally:
        worker.terminate()
        worker.wait()
    first, last = Step.objects.first(), Step.objects.last()
    if not first or not last:
        raise SystemExit("The worker ran no step.")
    pace = Step.objects.count() / (last.finished_at - first.finished_at).total_seconds()
    print(f"worker: {pace:,.0f} steps/s, largest process {peak / 2**20:.0f} MB")


if __name__ == "__main__":
    set_up_empty_database(__doc__)
    fill(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
    time_the_check()
    watch_a_worker()
