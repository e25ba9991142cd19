"""How long it takes to erase one subject, beside a million workflows of other subjects.

Usage: DATABASE_URL=<an empty database> python benchmarks/erasing.py [WORKFLOWS]

A thousand subjects each have a workflow of one step that is really run, and a plain job. The rows
are then copied. Each subject that is erased has ten such workflows and jobs, and ten workflows
that wait in a child.
"""

import statistics
import sys
import time

import queuety
from django.apps import apps
from django.db import transaction

from handlers import step
from project import copy_rows, model, set_up_empty_database, worker

SEEDS = 1000
ERASED = 5
TARGET_SECONDS = 1

order = queuety.workflow("order").then(step)
approval = queuety.workflow("approval").run_workflow(order.wait_for_approval())
reminder = queuety.job(step)


def customer(number: int) -> object:
    return apps.get_model("auth", "User")(pk=number)


def dispatch_and_run(numbers: list[int], *workflows: queuety.WorkflowBuilder) -> None:
    with transaction.atomic():
        for number in numbers:
            with queuety.subject(customer(number)), queuety.tenant(f"account-{number}"):
                reminder.dispatch({"n": 0})
                for each in workflows:
                    each.dispatch({"n": 0})
    with worker("--drain") as process:
        process.wait()


def fill(count: int) -> None:
    dispatch_and_run([*range(1000, 1000 + SEEDS)], order)
    tables = ("Workflow", "Job", "Step", "LogEvent")
    spread = 1 + max(model(name).objects.latest("pk").pk for name in tables)
    for name in tables:
        copy_rows(name, max(1, count // SEEDS), spread)
    dispatch_and_run([*range(1, 2 * ERASED + 1)] * 10, order, approval)


def seconds_to_erase(**whose: object) -> float:
    began = time.perf_counter()
    counts = queuety.erase(**whose)
    if (counts["workflows"], counts["jobs"]) != (30, 10):
        raise SystemExit(f"It erased {counts}.")
    return time.perf_counter() - began


if __name__ == "__main__":
    set_up_empty_database(__doc__)
    fill(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
    print(f"Beside {model('Workflow').objects.count():,} workflows:")
    times = [seconds_to_erase(subject=customer(n + 1)) for n in range(ERASED)]
    print(
        f"one subject: median {statistics.median(times):.3f} s, longest {max(times):.3f} s "
        f"(target: under {TARGET_SECONDS} s)"
    )
    times = [seconds_to_erase(tenant=f"account-{ERASED + n + 1}") for n in range(ERASED)]
    print(f"one tenant: median {statistics.median(times):.3f} s (target: under {TARGET_SECONDS} s)")
