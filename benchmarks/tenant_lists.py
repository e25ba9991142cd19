"""How long it takes to list one tenant's work, among a million workflows of 10,000 tenants.

Usage: DATABASE_URL=<an empty database> python benchmarks/tenant_lists.py

Each tenant's first workflow of one step is really run, and one in fifty fails. The rows are then
copied a hundred times.
"""

import io
from functools import partial

import queuety
from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.management import call_command
from django.db import transaction
from django.test import Client

from handlers import fail, step
from project import copy_rows, median_milliseconds, model, set_up_empty_database, worker

TENANTS = 10_000
COPIES = 100
QUERIES = {
    "workflow": ["", "status=completed", "status=failed", "name=order", "q=order-7", "q=nothing"],
    "job": ["", "status=completed", "status=buried", "status=ready", "queue=default", "q=nothing"],
}


def fill() -> None:
    get_user_model().objects.create_superuser("operator")
    good, bad = (queuety.workflow("order").then(each, max_attempts=1) for each in (step, fail))
    with transaction.atomic():
        for number in range(TENANTS):
            with queuety.tenant(f"account-{number}"):
                (good if number % 50 else bad).dispatch({"n": 0}, idempotency_key="order-7")
    with worker("--drain") as process:
        process.wait()
    spread = 1 + max(model(name).objects.latest("pk").pk for name in ("Workflow", "Job"))
    for name in ("Workflow", "Job"):
        copy_rows(name, COPIES, spread)


def time_the_lists() -> None:
    settings.ALLOWED_HOSTS, settings.DEBUG = ["testserver"], False
    client = Client()
    client.force_login(get_user_model().objects.get())
    for noun, queries in QUERIES.items():
        for query in ["", *(f"tenant=account-7&{each}" for each in queries)]:
            if client.get(url := f"/admin/queuety/{noun}/?{query}").status_code != 200:
                raise SystemExit(f"{url} did not load.")
            print(f"{median_milliseconds(partial(client.get, url), 3):6.0f} ms  {url}")
        words = ["queuety", noun, "list", "--tenant", "nobody"]
        took = median_milliseconds(partial(call_command, *words, stdout=io.StringIO()), 3)
        print(f"{took:6.0f} ms  {' '.join(words)}")


if __name__ == "__main__":
    set_up_empty_database(__doc__)
    fill()
    time_the_lists()
