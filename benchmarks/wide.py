"""A worker with default flags on work that is unlike the side-by-side benchmark's.

Usage: DATABASE_URL=<an empty database> python benchmarks/wide.py [SECTION ...]
The sections are shapes, outlets, dispatchers, functions, distant, stale, finished and sustained. By
default the first four run. `distant` and `stale` are for PostgreSQL.
"""

import logging
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import quote

import django
import queuety
from django.db import connection, transaction
from django.db.models import Max
from django.dispatch import Signal

import handlers
from distance import SLOW_COMMITS, delayed
from handlers import five, nap, step, tick
from project import (
    copy_rows,
    empty,
    median_milliseconds,
    megabytes,
    model,
    set_up_empty_database,
    wait_until,
    worker,
)

STATE = {"n": 0}


def timed(label: str, units: int, dispatch: Callable[[], object]) -> None:
    """From the commit of the dispatch until all of it has finished. A worker is running."""
    newest = [
        model(name).objects.aggregate(id=Max("id"))["id"] or 0 for name in ("Workflow", "Job")
    ]
    runs, jobs = (
        model(n).objects.filter(pk__gt=i) for n, i in zip(("Workflow", "Job"), newest, strict=True)
    )
    with transaction.atomic():
        dispatch()
        last = (
            (runs if runs.exists() else jobs).order_by("-id").values_list("finished_at", flat=True)
        )
    began = time.time()
    wait_until(last.first)
    wait_until(lambda: not any(each.filter(finished_at=None).exists() for each in (runs, jobs)))
    if any(each.exclude(status="completed").exists() for each in (runs, jobs)):
        raise SystemExit(f"{label}: not all of it completed.")
    ends = [each.aggregate(at=Max("finished_at"))["at"] for each in (runs, jobs)]
    print(
        f"{units / (max(filter(None, ends)).timestamp() - began):10,.0f} a second  {label}",
        flush=True,
    )


def plain(label: str = "plain steps") -> None:
    timed(label, 20_000, lambda: five().dispatch_many([STATE] * 4000))


def shapes() -> None:
    def sized(size: int, count: int) -> Callable[[], object]:
        rows = [{"id": n, "text": "x" * 80} for n in range(size // 100)]
        return lambda: five().dispatch_many([STATE | {"rows": rows}] * count)

    def ten_queues() -> None:
        for n in range(10):
            five(queue=f"queue {n}", priority=n * 10).dispatch_many([STATE] * 400)

    def mixed() -> None:
        for _ in range(40):
            nap.dispatch(0.1)
            tick.dispatch_many([{"n": 0}] * 250)

    def limited(count: int, **limit: Any) -> Callable[[], object]:
        return lambda: tick.using(**limit).dispatch_many({"n": n} for n in range(count))

    def kind(build: Callable[[queuety.WorkflowBuilder], Any], count: int) -> Callable[[], object]:
        state = STATE | {"items": [1, 2, 3, 4, 5]}
        return lambda: build(queuety.workflow("kind")).dispatch_many([state] * count)

    one = queuety.workflow("child").then(step)
    with worker():
        time.sleep(1.5)
        plain()
        timed("steps on 1 kB", 10_000, sized(1000, 2000))
        timed("steps on 100 kB", 1000, sized(100_000, 200))
        timed("steps on 5 MB", 20, sized(5_000_000, 4))
        timed("steps that query", 5000, lambda: five(handlers.query).dispatch_many([STATE] * 1000))
        timed("atomic steps", 1500, lambda: five(atomic=True).dispatch_many([STATE] * 300))
        timed(
            "async waits of 100 ms", 7500, lambda: five(handlers.wait).dispatch_many([STATE] * 1500)
        )
        timed("quick jobs, one in 250 taking 100 ms", 10_000, mixed)
        timed("steps on ten queues", 20_000, ten_queues)
        timed("parallel branches", 5000, kind(lambda b: b.parallel([step] * 5), 1000))
        timed(
            "for_each items", 5000, kind(lambda b: b.for_each("items", handlers.double, "x"), 1000)
        )
        timed("children", 1000, kind(lambda b: b.then(step).run_workflow(one), 1000))
        timed(
            "started workflows",
            5000,
            kind(lambda b: b.then(step).start_workflows("items", one), 1000),
        )
        timed("delays", 10_000, kind(lambda b: b.delay(0.01).delay(0.01), 5000))
        timed(
            "wait timeouts",
            3000,
            kind(lambda b: b.wait_for_input(timeout=0.01, on_timeout=queuety.END), 3000),
        )
        timed(
            "calls of a batch",
            20_000,
            queuety.batch([tick.call(n) for n in range(20_000)]).dispatch,
        )
        timed("jobs at concurrency 1", 400, limited(400, concurrency=queuety.Concurrency(1)))
        timed(
            "jobs at concurrency 100", 10_000, limited(10_000, concurrency=queuety.Concurrency(100))
        )
        timed(
            "jobs with a key each",
            3000,
            limited(3000, concurrency=queuety.Concurrency(1, lambda n: n)),
        )
        timed(
            "jobs at a rate of 200 in 0.1 s", 4000, limited(4000, rate_limit=queuety.Rate(200, 0.1))
        )
        speaking = queuety.workflow("speak").then(handlers.speak)
        timed("chunks", 2000, lambda: speaking.dispatch({"chunks": 2000}))


def outlets() -> None:
    """Artifacts, triggers and webhooks."""

    class Receiver(BaseHTTPRequestHandler):
        # It keeps connections open, as real servers do. Otherwise it starts a thread for each
        # request, and takes about as much CPU as the worker that is being measured.
        protocol_version = "HTTP/1.1"

        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response_only(204)
            self.end_headers()

    keeping, one = (queuety.workflow("w").then(each) for each in (handlers.keep, step))
    with worker():
        time.sleep(1.5)
        timed("artifacts of 1 kB", 500, lambda: keeping.dispatch_many([{"size": 1000}] * 500))
        timed("artifacts of 10 MB", 20, lambda: keeping.dispatch_many([{"size": 10**7}] * 20))
    model("Artifact").objects.all().delete()
    one.trigger_on(signal := Signal(), state=lambda n: {"n": n})
    print(f"{median_milliseconds(lambda: signal.send(None, n=0), 500):10.2f} ms        a trigger")
    empty()
    server = ThreadingHTTPServer(("127.0.0.1", 0), Receiver)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/"
    with worker(DJANGO_SETTINGS_MODULE="webhook_settings", WEBHOOK_URL=url):
        time.sleep(1.5)
        timed("workflows with a webhook each", 500, lambda: one.dispatch_many([STATE] * 500))
    empty()


def dispatch_for_a_while(start: Any, seconds: float, counts: Any) -> None:
    django.setup()
    connection.ensure_connection()
    start.wait()
    stop_at, count = time.monotonic() + seconds, 0
    while time.monotonic() < stop_at:
        tick.dispatch(count := count + 1)
    counts.put(count)


def dispatchers(label: str = "") -> None:
    spawn = multiprocessing.get_context("spawn")
    for number in (1, 16):
        start, counts = spawn.Barrier(number), spawn.Queue()
        for _ in range(number):
            spawn.Process(target=dispatch_for_a_while, args=(start, 2, counts)).start()
        pace = sum(counts.get() for _ in range(number)) / 2
        print(f"{pace:10,.0f} a second  dispatches from {number} processes{label}", flush=True)
    empty()


def functions() -> None:
    """Each on a small workflow, and on one with a state of 1 MB and a thousand visits."""

    def call(name: str, function: Callable[[], object], undo: Callable[[], object] = int) -> None:
        print(f"{median_milliseconds(function, 9, undo):10.2f} ms        {name}", flush=True)

    for size, rounds, label in [(100, 5, "small"), (1_000_000, 1000, "large")]:
        flow = queuety.workflow("w").then(handlers.keep).then(handlers.speak)
        flow = flow.then(step).repeat_while("step", handlers.goes_on).wait_for_input()
        state = STATE | {"rounds": rounds // 2, "size": size, "chunks": rounds, "text": "x" * size}
        run = flow.dispatch(state, deadline=timedelta(days=1))
        with worker("--drain") as process:
            process.wait()
        document, job = queuety.export_workflow(run), tick.dispatch(1)
        switch = queuety.machine("m").state("on").on("flip", "on").dispatch(state)
        ended = queuety.fork_workflow(run, "keep")
        with worker("--drain", "--queue", "default") as process:
            queuety.cancel_job(job)
            process.wait()
        queuety.cancel_workflow(ended)
        calls = {
            "dispatch": lambda flow=flow, state=state: flow.dispatch(state),
            "stream": lambda ended=ended: list(queuety.stream(ended)),
            "replay_workflow": partial(queuety.replay_workflow, document),
            "get_artifact": partial(queuety.get_artifact, run, "report"),
            "machine_event": partial(queuety.machine_event, switch, "flip"),
            "machine_status": partial(queuety.machine_status, switch),
            "job_status": partial(queuety.job_status, job),
            "signal": partial(queuety.signal, run, "other"),
            "extend_deadline": partial(queuety.extend_deadline, run, 1),
            "workflow_state_at": partial(queuety.workflow_state_at, run, "step"),
            **{
                name: partial(getattr(queuety, name), run)
                for name in (
                    "workflow_status",
                    "workflow_timeline",
                    "export_workflow",
                    "fork_workflow",
                )
            },
            "check_deadlines": queuety.check_deadlines,
        }
        for name, function in calls.items():
            call(f"{name}, {label}", function)
        call(
            f"pause_workflow, {label}",
            partial(queuety.pause_workflow, run),
            partial(queuety.resume_workflow, run),
        )
        call(
            f"retry_job, {label}", partial(queuety.retry_job, job), partial(queuety.cancel_job, job)
        )
        call(f"rewind_workflow, {label}", partial(queuety.rewind_workflow, run, "step"))
        model("Artifact").objects.all().delete()
        empty()


def distant() -> None:
    """Through a proxy that holds each request for a millisecond, with as much added to commits."""
    url = os.environ["DATABASE_URL"]
    options = quote(" ".join(f"-c {name}={value}" for name, value in SLOW_COMMITS.items()))
    with delayed(url) as far:
        os.environ["DATABASE_URL"] = f"{far}?options={options}"
        with worker():
            time.sleep(1.5)
            plain("plain steps, 1 ms away")
            timed("jobs, 1 ms away", 40_000, lambda: tick.dispatch_many([{"n": 0}] * 40_000))
            timed("steps of a lone workflow, 1 ms away", 5, lambda: five().dispatch(STATE))
        dispatchers(", 1 ms away")
    os.environ["DATABASE_URL"] = url


def stale() -> None:
    empty()
    with connection.cursor() as cursor, worker():
        for name in ("Workflow", "Job", "Step", "LogEvent"):
            cursor.execute(
                f"ALTER TABLE {model(name)._meta.db_table} SET (autovacuum_enabled = off)"
            )
        cursor.execute("VACUUM ANALYZE")
        time.sleep(1.5)
        timed(
            "steps, with statistics of empty tables",
            100_000,
            lambda: five().dispatch_many([STATE] * 20_000),
        )
        for name in ("Workflow", "Job", "Step", "LogEvent"):
            cursor.execute(f"ALTER TABLE {model(name)._meta.db_table} RESET (autovacuum_enabled)")


def finished() -> None:
    """Run it first, on tables whose ids are still small."""
    with worker():
        time.sleep(1.5)
        timed("jobs", 40_000, lambda: tick.dispatch_many([{"n": 0}] * 40_000))
    copy_rows("Job", 250, 50_000)
    with worker():
        time.sleep(1.5)
        timed(
            "jobs, beside ten million finished",
            40_000,
            lambda: tick.dispatch_many([{"n": 0}] * 40_000),
        )
        plain("plain steps, beside ten million finished")
    empty()


def sustained(minutes: int = 10) -> None:
    """The backlog is kept topped up, so the dispatcher shares the machine."""
    runs, steps = model("Workflow").objects, model("Step").objects
    with worker() as process:
        for minute in range(1, minutes + 1):
            before, stop_at = steps.aggregate(id=Max("id"))["id"] or 0, time.monotonic() + 60
            while time.monotonic() < stop_at:
                ids = five().dispatch_many([STATE] * 2000)
                wait_until(runs.filter(pk=ids[0], status="completed").exists)
            pace = (steps.aggregate(id=Max("id"))["id"] - before) / 60
            memory = megabytes(process)
            print(
                f"{pace:10,.0f} a second  steps in minute {minute}, in {memory:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    set_up_empty_database(__doc__)
    logging.disable(logging.ERROR)
    for section in sys.argv[1:] or ("shapes", "outlets", "dispatchers", "functions"):
        globals()[section]()
