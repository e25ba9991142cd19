"""What SLAs cost: the pace of steps, urgent SLAs under load, and a million running clocks.

Usage: DATABASE_URL=<an empty database> python benchmarks/slas.py [--help]
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import queuety
from django.conf import settings
from django.contrib.auth import get_user_model
from django.test import Client
from django.utils import timezone

from handlers import five, query, wait_50_ms
from project import (
    ROOT,
    copy_rows,
    empty,
    median_milliseconds,
    model,
    set_up_empty_database,
    wait_until,
    worker,
)

#: The last commit before SLAs.
BEFORE = "3ab48c0"
ROUNDS, TENANTS, SEED = 5, 100, 1000
THREADS, BURST_SECONDS, STEP_SECONDS = 8, 10, 0.05

OFFICE = queuety.BusinessHours("Europe/London", {"mon-fri": "09:00-17:30"}, holidays="GB-ENG")
RESOLVE = queuety.Sla("resolve", days=3, calendar=OFFICE, warn_at=0.75)


def pace(flow: queuety.WorkflowBuilder, runs: int, root: Path) -> float:
    empty()
    flow.dispatch_many([{"n": 0}] * runs)
    subprocess.run(
        [sys.executable, root / "manage.py", "queuety_work", "--drain", "-v0"], check=True
    )
    steps = model("Step").objects
    if steps.count() != 5 * runs:
        raise SystemExit("The worker did not run every step.")
    return 5 * runs / (steps.last().finished_at - steps.first().finished_at).total_seconds()


def compare_paces(runs: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", BEFORE], cwd=ROOT)
        subprocess.run(["tar", "-x"], cwd=folder, input=archive, check=True)
        for label, flow in (("make a query", five(query)), ("do nothing", five())):
            cases = [(flow, Path(folder)), (flow, ROOT), (flow.with_sla(RESOLVE), ROOT)]
            rounds = [[pace(each, runs, root) for each, root in cases] for _ in range(ROUNDS)]
            before, plain, timed = map(statistics.median, zip(*rounds, strict=True))
            print(f"Steps that {label}: {plain:,.0f} a second")
            print(f"  with an SLA: {timed / plain:.0%} of that (target: 80%)")
            print(f"  without one: {plain / before:.0%} of the pace of {BEFORE} (target: 97%)")


def meet_urgent_slas(bursts: int) -> None:
    """Send bursts at 90% of capacity, as on_time.py does. A tenth of the runs have 3 s."""
    empty()
    flow, chance = five(wait_50_ms), random.Random(1)
    urgent, relaxed = queuety.Sla("urgent", 3), queuety.Sla("relaxed", hours=1)
    kinds = [flow.with_sla(urgent), flow.with_sla(relaxed)]
    size = round(0.9 * BURST_SECONDS * THREADS / (5 * STEP_SECONDS))
    unfinished = model("Workflow").objects.filter(finished_at=None)
    with worker("--threads", str(THREADS)):
        flow.dispatch({"n": 0})
        wait_until(lambda: not unfinished.exists())
        start = time.monotonic()
        for n in range(bursts * size):
            time.sleep(max(0, start + n // size * BURST_SECONDS - time.monotonic()))
            kinds[chance.random() >= 0.1].dispatch({"n": 0})
        wait_until(lambda: not unfinished.exists())
    clocks = model("SlaClock").objects.filter(name="urgent")
    met, count = clocks.filter(status="met").count(), clocks.count()
    print(f"At 90% load: {met / count:.1%} of {count} urgent SLAs met (target: 99%)")


def fill(clocks: int) -> None:
    """Make running clocks for each tenant, and a month's figures for a tenth as many."""
    empty()
    flow = queuety.workflow("ticket").wait_for_signal("solved").with_sla(RESOLVE)
    chance, now, result = random.Random(1), timezone.now(), model("SlaResult")
    result.objects.bulk_create(
        (
            result(
                workflow_id=0,
                name=chance.choice(["reply", "resolve"]),
                tenant=f"account-{chance.randrange(TENANTS)}",
                happened_at=now - chance.random() * timedelta(days=30),
                is_missed=False,
                used_microseconds=int(chance.lognormvariate(8, 1.5) * 10**6),
            )
            for _ in range(clocks // 10)
        ),
        batch_size=2000,
    )
    queuety.check_deadlines()
    for number in range(TENANTS):
        with queuety.tenant(f"account-{number}"):
            flow.dispatch_many([{}] * (SEED // TENANTS))
    spread = 1 + max(model(name).objects.latest("pk").pk for name in ("Workflow", "SlaClock"))
    for name in ("Workflow", "SlaClock"):
        copy_rows(name, clocks // SEED, spread)


def time_the_check_and_the_page() -> None:
    print(f"Beside {model('SlaClock').objects.filter(open_status='running').count():,} clocks:")
    took = median_milliseconds(queuety.check_deadlines, 21)
    print(f"{took:8.1f} ms  a check with none due (target: 5 ms)")
    settings.ALLOWED_HOSTS, settings.DEBUG = ["testserver"], False
    client = Client()
    client.force_login(get_user_model().objects.create_superuser("operator"))
    for options in ("", "?tenant=account-7", "?range=month", "?range=month&tenant=account-7"):
        page = client.get(url := f"/admin/queuety/deadlines/{options}").text
        if "SLAs nearest to a miss" not in page or "95th percentile" not in page:
            raise SystemExit(f"{url} does not show the clocks and their figures.")
        print(f"{median_milliseconds(partial(client.get, url), 5):8.1f} ms  {url} (target: 300 ms)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="A size of 0 skips that part.")
    parser.add_argument("--clocks", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=4000, help="For each measurement of pace.")
    parser.add_argument("--bursts", type=int, default=4)
    sizes = parser.parse_args()
    set_up_empty_database(__doc__)
    if sizes.runs:
        compare_paces(sizes.runs)
    if sizes.bursts:
        meet_urgent_slas(sizes.bursts)
    if sizes.clocks:
        fill(sizes.clocks)
        time_the_check_and_the_page()
