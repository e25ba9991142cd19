"""What events cost, and whether a run that never ends stays quick.

Usage: DATABASE_URL=<an empty database> python benchmarks/events.py [WAITERS]

With the default of 100,000 waiters, there are a million stored events, and a run continues as new
10,000 times. A smaller number scales all three down.
"""

import statistics
import sys
from collections.abc import Callable
from functools import partial
from itertools import count

import queuety
from django.conf import settings
from django.contrib.auth import get_user_model
from django.db import connection
from django.test import Client
from queuety.db import database, workflows
from queuety.engine.definitions import read_definition
from queuety.worker.functions.recorded import History
from queuety.worker.functions.running import replayed
from queuety.workflows.engine_state import first_visit_in

from handlers import endless, step, tick
from project import empty, median_milliseconds, model, set_up_empty_database, wait_until, worker

SAMPLES = 200
UNFINISHED = ("running", "waiting_for_signal")

waiting = queuety.workflow("waiting").wait_for_event("key")
plain = queuety.workflow("plain").then(step)


def store_events(total: int) -> None:
    """Copy 1,000 published events. Each copy's digest has another end, so they stay scattered."""
    for n in range(min(total, 1000)):
        queuety.publish(f"old:{n}", {"paid": True})
    table = model("PublishedEvent")._meta.db_table
    digest = "CONCAT({}, %s)" if connection.vendor == "mysql" else "{} || %s"
    columns = "text, tenant, published_at, encoded_data"
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE TEMPORARY TABLE originals AS SELECT * FROM {table}")
        for copy in range(1, total // 1000):
            cursor.execute(
                f"INSERT INTO {table} (digest, {columns}) SELECT "
                f"{digest.format('SUBSTR(digest, 1, 56)')}, {columns} FROM originals",
                [f"{copy:08}"],
            )
    model("EventWait").objects.all().delete()


def dispatch_all(flow: queuety.WorkflowBuilder, keys: list[str]) -> None:
    for start in range(0, len(keys), 5000):
        flow.dispatch_many({"n": 0, "key": key} for key in keys[start : start + 5000])


def in_turn(*actions: Callable[[], object], undo: Callable[[], object] = dict) -> list[float]:
    """Return each action's median time. They take turns, so that a busy moment slows them all."""
    rounds = []
    for _ in range(SAMPLES):
        rounds.append([median_milliseconds(action, 1) for action in actions])
        undo()
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def compare(label: str, ours: float, other: float, unit: str, target: str) -> None:
    print(f"{label}: {ours:,.2f} against {other:,.2f} {unit}, {ours / other:.2f} times ({target})")


def measure_events(waiters: int) -> None:
    store_events(10 * waiters)
    dispatch_all(waiting, [f"one:{n}" for n in range(SAMPLES)] + ["many"] * waiters)
    with worker():
        wait_until(lambda: not model("EventWait").objects.filter(due=True).exists())
    stored, numbers = model("PublishedEvent").objects, count()

    def take_back() -> None:
        stored.filter(pk=digest).delete()
        model("EventWait").objects.filter(digest=digest, is_told=True).delete()

    digest = model("EventWait").objects.latest("pk").digest
    dispatch, many, one = in_turn(
        partial(tick.dispatch, 0),
        partial(queuety.publish, "many"),
        lambda: queuety.publish(f"one:{next(numbers)}"),
        undo=take_back,
    )
    model("Job").objects.all().delete()
    for label, took in ((f"{waiters:,} waiters", many), ("one waiter", one)):
        beside = f"publish for {label} beside {stored.count():,} events, against a job's dispatch"
        compare(beside, took, dispatch, "ms", "target: under 3")

    queuety.publish("many")
    woken = pace()
    empty()
    dispatch_all(plain, [""] * waiters)
    label = "waiters that go on, against plain steps"
    compare(label, woken, pace(), "a second", "target: 0.5 or more")
    empty()


def pace() -> float:
    """Finish the runs, and return how many a second. A worker's start is left out."""
    runs = model("Workflow").objects
    with worker():
        wait_until(lambda: not runs.filter(status__in=UNFINISHED).exists(), 1800)
    began = runs.earliest("finished_at").finished_at
    return float(runs.count() / (runs.latest("finished_at").finished_at - began).total_seconds())


def measure_continuing(times: int) -> None:
    settings.ALLOWED_HOSTS, client = ["testserver"], Client()
    client.force_login(get_user_model().objects.create_superuser("operator"))

    def show(run: int) -> None:
        if client.get(f"/admin/queuety/workflow/{run}/change/").status_code != 200:
            raise SystemExit("The page did not load.")

    def replay(run_id: int) -> None:
        run = workflows.find(db := database(), run_id)
        history = History(run.id, range(first_visit_in(run.memo), run.visit))
        with replayed(run, read_definition(db, run.definition_digest), history):
            pass

    runs = [endless.dispatch(times), endless.dispatch(0)]
    with worker():
        wait_until(lambda: all(queuety.workflow_status(run).waiting_for for run in runs), 1800)
    for label, action in (("a replay", replay), ("the page", show)):
        label += f" after continuing {times:,} times, against a new run"
        old, new = in_turn(*(partial(action, run) for run in runs))
        compare(label, old, new, "ms", "target: about 1")


if __name__ == "__main__":
    set_up_empty_database(__doc__)
    size = int(sys.argv[1]) if sys.argv[1:] else 100_000
    measure_events(size)
    measure_continuing(size // 10)
