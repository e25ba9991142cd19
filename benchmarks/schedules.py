"""What 100,000 schedules cost an idle worker and an operator, and how fast they tick.

Usage: DATABASE_URL=<an empty database> python benchmarks/schedules.py [SCHEDULES]

`pytest tests/schedules/test_workers.py --long` audits their ticks under edits and kills.
"""

import io
import json
import sys
import time
from datetime import timedelta
from itertools import count, cycle
from zoneinfo import available_timezones

import psutil
import queuety
from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import Max, Min
from django.test import Client
from django.utils import timezone

from handlers import tick
from project import median_milliseconds, model, set_up_empty_database, wait_until, worker

IDLE_SECONDS = 15
CHANGES = 5
BURST = 10_000
SLOW_BURST = 500


def fill(total: int) -> None:
    """Set a yearly schedule in each zone, and copy those rows under other names and tenants."""
    from example_project.shop.jobs import report_low_stock

    zones, numbers = sorted(available_timezones()), count()
    cron = f"0 9 1 {(timezone.now().month + 5) % 12 + 1} *"

    def set_one() -> None:
        n = next(numbers)
        queuety.set_schedule(f"s{n}", report_low_stock, cron, timezone=zones[n])

    print(f"set_schedule: {median_milliseconds(set_one, len(zones)):.1f} ms")
    rows = model("Schedule").objects
    copies = (
        rows.model(**row | {"key": f"invoice\t{n}", "tenant": str(n)})
        for n, row in zip(range(rows.count(), total), cycle(rows.exclude(target=None).values()))
    )
    rows.bulk_create(copies, 1000)
    with connection.cursor() as cursor:
        cursor.execute(f"ANALYZE {'TABLE' * (connection.vendor == 'mysql')} queuety_schedule")


def time_the_pages(total: int) -> None:
    settings.ALLOWED_HOSTS = ["testserver"]
    (client := Client()).force_login(get_user_model().objects.create_superuser("operator"))
    last = f"schedule/?p={total // 50}"
    for url in ("schedule/", last, "schedule/?q=nothing", "schedule/?tenant=777", "overview/"):

        def get(url: str = url) -> None:
            assert client.get(f"/admin/queuety/{url}", secure=True).status_code == 200

        print(f"{url}: {median_milliseconds(get, 3):.0f} ms")
    for verb in ("schedule list", "status", "deploy check"):

        def call(verb: str = verb) -> None:
            call_command("queuety", *verb.split(), stdout=io.StringIO(), stderr=io.StringIO())

        print(f"queuety {verb}: {median_milliseconds(call, 1):.0f} ms")


def share_of_a_core(pid: int) -> float:
    supervisor = psutil.Process(pid)
    family = [supervisor, *supervisor.children()]

    def used() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in family)

    before = used()
    time.sleep(IDLE_SECONDS)
    return (used() - before) / IDLE_SECONDS


def seconds_to_follow_a_change() -> float:
    """Time the worst case: a schedule that is due at once is set just after a worker's look."""
    jobs, times = model("Job").objects, []
    for n in range(CHANGES):
        began, before = time.monotonic(), jobs.count()
        queuety.set_schedule("changed", tick, every=0.01, payload={"n": n})
        wait_until(lambda before=before: jobs.count() > before)
        times.append(time.monotonic() - began)
        queuety.delete_schedule("changed")
        time.sleep(0.05)
    return max(times)


def ticks_a_second(burst: int) -> float:
    """Make schedules in all zones miss a tick, and time one worker until it has dispatched them."""
    rows, jobs = model("Schedule").objects, model("Job").objects
    now = timezone.now()
    past, changed = now - timedelta(days=365), list(rows.exclude(tenant="")[:burst])
    for row in changed:
        row.rules = json.dumps(dict.fromkeys(json.loads(row.rules), past.isoformat()))
        row.done_until, row.next_at = past, now
    with transaction.atomic():
        rows.filter(key__in=[row.key for row in changed]).delete()
        rows.bulk_create(changed, 1000)
    made = jobs.filter(handler=changed[0].runs, created_at__gte=now)
    wait_until(lambda: not rows.filter(next_at__lte=now).exists())
    wait_until(lambda: made.count() >= burst)
    times = jobs.filter(created_at__gte=now).aggregate(Min("created_at"), Max("created_at"))
    return burst / (times["created_at__max"] - times["created_at__min"]).total_seconds()


def main(total: int) -> None:
    set_up_empty_database(__doc__)
    fill(total)
    time_the_pages(total)
    with worker("--queue", "none") as process:
        wait_until(model("Worker").objects.exists)
        time.sleep(2)
        print(f"An idle worker: {share_of_a_core(process.pid):.2%} of a core")
        print(f"A change is followed within {seconds_to_follow_a_change():.2f} s")
        print(f"One worker dispatches {ticks_a_second(BURST):,.0f} ticks a second")
        # The worker has not imported this job's module, so each tick is left to a job.
        queuety.set_schedule("slow", tick, "@yearly", payload={"n": 0})
        rows = model("Schedule").objects
        rows.exclude(tenant="").update(**rows.values("runs", "target", "payload").get(key="slow"))
        print(f"And {ticks_a_second(SLOW_BURST):,.0f} of those that need the project's code")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
