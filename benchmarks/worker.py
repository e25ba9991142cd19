"""What an idle worker costs, and how soon the jobs of a dead process run again.

Usage: DATABASE_URL=<an empty database> python benchmarks/worker.py
"""

import asyncio
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import queuety
from django.db import connection

from project import model, set_up_empty_database, worker

IDLE_SECONDS = 30
KILLS = 5


def hang(state: dict[str, str]) -> None:
    with open(state["starts"], "a") as starts:
        print(os.getpid(), time.monotonic(), file=starts)
    time.sleep(3600)


def kill_all(process: subprocess.Popen[bytes]) -> None:
    """Kill a worker's processes as if their host had vanished, so that none reacts."""
    supervisor = psutil.Process(process.pid)
    family = [supervisor, *supervisor.children()]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for each in family:
            each.send_signal(number)


@contextmanager
def running_worker() -> Iterator[subprocess.Popen[bytes]]:
    """Killed at the end, since its handler would use up the grace."""
    with worker() as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_all(process)


def server_count() -> int | None:
    """Statements on MySQL or MariaDB, or transactions on PostgreSQL, as the server counts them."""
    sql = {
        "postgresql": "SELECT xact_commit FROM pg_stat_database WHERE datname = current_database()",
        "mysql": "SHOW GLOBAL STATUS LIKE 'questions'",
    }.get(connection.vendor)
    if not sql:
        return None
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return int(cursor.fetchone()[-1])


def measure_idleness() -> None:
    with running_worker() as process:
        time.sleep(5)
        supervisor = psutil.Process(process.pid)
        family = [supervisor, *supervisor.children()]
        cpu, queries = sum(sum(p.cpu_times()[:2]) for p in family), server_count()
        time.sleep(IDLE_SECONDS)
        used = sum(sum(p.cpu_times()[:2]) for p in family) - cpu
        print(f"idle: {used / IDLE_SECONDS:.2%} of a core, over {len(family)} processes")
        print(f"idle: {sum(p.memory_full_info().pss for p in family) / 2**20:.0f} MB in all (PSS)")
        if queries is not None:
            print(f"idle: {((server_count() or 0) - queries) / IDLE_SECONDS:.1f} queries/s")


def wait_for_start(starts: Path, number: int) -> tuple[int, float]:
    while len(lines := starts.read_text().splitlines()) < number:
        time.sleep(0.01)
    pid, at = lines[number - 1].split()
    return int(pid), float(at)


@contextmanager
def hanging_job() -> Iterator[Path]:
    with tempfile.NamedTemporaryFile() as starts:
        flow = queuety.workflow("hang").then("benchmarks.worker.hang")
        workflow_id = flow.dispatch({"starts": starts.name})
        yield Path(starts.name)
        queuety.cancel_workflow(workflow_id)


def measure_child_deaths() -> None:
    waits = []
    for _ in range(KILLS):
        with running_worker(), hanging_job() as starts:
            pid, _ = wait_for_start(starts, 1)
            killed_at = time.monotonic()
            os.kill(pid, signal.SIGKILL)
            waits.append(wait_for_start(starts, 2)[1] - killed_at)
    print(
        f"a child dies: runs again in {statistics.median(waits):.2f} s, at worst {max(waits):.2f}"
    )


async def wait_ten_seconds(state: dict[str, str]) -> None:
    await asyncio.sleep(10)


def kill_the_process(state: dict[str, str]) -> None:
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)


def measure_a_crash_among_async_jobs() -> None:
    ids = queuety.workflow("a").then("benchmarks.worker.wait_ten_seconds").dispatch_many([{}] * 200)
    queuety.workflow("killer").then("benchmarks.worker.kill_the_process").dispatch()
    left = model("Workflow").objects.filter(pk__in=ids).exclude(status="completed")
    with running_worker():
        began = time.monotonic()
        while left.exists():
            time.sleep(0.25)
    print(f"200 async jobs beside a killer: done in {time.monotonic() - began:.0f} s")


def measure_a_vanished_host() -> None:
    with running_worker() as doomed, hanging_job() as starts:
        wait_for_start(starts, 1)
        with running_worker():
            killed_at = time.monotonic()  # Just after a heartbeat, which is the worst case.
            kill_all(doomed)
            doomed.wait()
            waited = wait_for_start(starts, 2)[1] - killed_at
    print(f"a host vanishes: runs again in {waited:.1f} s")


if __name__ == "__main__":
    set_up_empty_database(__doc__)
    measure_idleness()
    measure_a_vanished_host()
    measure_child_deaths()
    measure_a_crash_among_async_jobs()
