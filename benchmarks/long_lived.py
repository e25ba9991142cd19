"""Races, signals, SLAs and erasure through each interface, at one size and at ten times that.

Usage: DATABASE_URL=<an empty database> python benchmarks/long_lived.py [ROUNDS]

No figure should grow much with the size. The worker's figures are for one round of a loop.
"""

import io
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from itertools import count

import queuety
from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.management import call_command
from django.db import transaction
from django.test import Client
from django.utils import timezone

from handlers import OFFICE, REPLY, ROUNDS, five, rounds_of
from project import empty, median_milliseconds, set_up_empty_database, wait_until, worker

Figures = Iterator[tuple[str, float]]
timed = partial(median_milliseconds, runs=7)


def run_loop(name: str, rounds: int) -> tuple[int, float]:
    """Run a loop until it waits at its end. Return its id, and the milliseconds for each round."""
    with transaction.atomic():
        run = rounds_of.using(unique_key=name).dispatch(
            name, rounds, "x" * 100_000 * ("kB" in name)
        )
        for n in range(rounds * ("signal" in name)):
            queuety.signal(run, "mail", {"n": n}, idempotency_key=str(n))
    began = time.perf_counter()
    wait_until(lambda: queuety.workflow_status(run).waiting_for == ["end"])
    return run, 1000 * (time.perf_counter() - began) / rounds


def command(*words: object) -> Callable[[], object]:
    return lambda: call_command("queuety", *map(str, words), stdout=io.StringIO())


def page(client: Client, path: str) -> Callable[[], object]:
    def load() -> None:
        if client.get(f"/admin/queuety/{path}").status_code != 200:
            raise SystemExit(f"{path} did not load.")

    return load


def of_loops(rounds: int, client: Client) -> Figures:
    runs = {}
    with worker():
        time.sleep(1.5)
        for name in ROUNDS:
            runs[name], milliseconds = run_loop(name, rounds)
            yield f"worker: {name}", milliseconds
    for name, run in runs.items():
        yield f"workflow_status: {name}", timed(partial(queuety.workflow_status, run))
        yield f"admin: {name}", timed(page(client, f"workflow/{run}/change/"))
        yield f"command line: {name}", timed(command("workflow", "status", run))
    run, keys = runs["a pause of an SLA"], map(str, count())
    for _ in range(rounds):
        queuety.signal(run, "unread", idempotency_key=next(keys))
    calls = {
        "signal with a key": lambda: queuety.signal(run, "unread", idempotency_key=next(keys)),
        "workflow_status beside unread signals": partial(queuety.workflow_status, run),
        "admin beside unread signals": page(client, f"workflow/{run}/change/"),
        "find": partial(rounds_of.find, "a pause of an SLA"),
        "pause and resume of an SLA": lambda: (REPLY.pause(run), REPLY.resume(run)),
        "set_deadline": partial(queuety.set_deadline, run, timezone.now() + timedelta(days=1)),
        "deadlines report": command("deadlines", "report"),
        "adding as many working hours": partial(OFFICE.add, timezone.now(), hours=rounds),
    }
    yield from ((name, timed(call)) for name, call in calls.items())


def of_erasure(rounds: int) -> Figures:
    with queuety.tenant("acme"):
        five().dispatch_many([{"n": 0}] * (runs := 10 * rounds))
    with worker("--drain") as process:
        process.wait()
    for label, flag in (("erase --dry-run", "--dry-run"), ("erase", "--no-input")):
        took = median_milliseconds(command("erase", "--tenant", "acme", flag), 1)
        yield f"{label}, for each of a tenant's runs", took / runs


if __name__ == "__main__":
    set_up_empty_database(__doc__)
    settings.ALLOWED_HOSTS, operator = ["testserver"], Client()
    operator.force_login(get_user_model().objects.create_superuser("operator"))
    size, columns = int(sys.argv[1]) if sys.argv[1:] else 200, []
    for each in (size, 10 * size):
        columns.append(dict([*of_loops(each, operator), *of_erasure(each)]))
        empty()
    print(f"{size:10,}{10 * size:10,}  rounds, in milliseconds")
    for label in columns[0]:
        print(f"{columns[0][label]:10.2f}{columns[1][label]:10.2f}  {label}")
