"""Real workers, while schedules are edited and processes are killed."""

import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo

import psutil
import pytest
from django.db import transaction
from django.db.models import Q

import queuety
from queuety import clock, codec
from queuety.jobs.context import TICK_KEY
from queuety.models import Job, Schedule, Workflow
from queuety.schedules import progress
from queuety.schedules.timetable import valid_timetable
from tests.schedules.targets import keyed
from tests.support import trail
from tests.support.driving import flow, wait_until, with_row_locks
from tests.support.jobs import echo

ZONES = ["UTC", "Asia/Kathmandu", "America/St_Johns", "Australia/Lord_Howe", "Europe/Paris"]
SECOND = timedelta(seconds=1)


@cache
def wall_clock(moment, zone):
    local = moment.astimezone(ZoneInfo(zone))
    return local.second, local.minute, local.hour


@dataclass
class Version:
    """A timing, and the time from which it counted. It is matched without any cron library."""

    zone: str
    fields: list[set[int]]
    since: datetime | None = None

    @property
    def cron(self):
        return " ".join(",".join(map(str, sorted(field))) for field in self.fields) + " * * *"

    def matches(self, moment):
        return all(map(set.__contains__, self.fields, wall_clock(moment, self.zone)))


class Customers:
    """Gives each customer a schedule that ticks in a window of time, and remembers every edit."""

    def __init__(self, seed, ticks_each):
        self.chance, self.ticks_each = random.Random(seed), ticks_each
        self.window, self.watched, self.versions = [], set(), {}

    def open_window(self, lead, seconds):
        start = clock.now().replace(microsecond=0) + lead * SECOND
        self.window = [start + n * SECOND for n in range(1, seconds + 1)]
        self.watched.update(self.window)

    def new_version(self):
        zone = self.chance.choice(ZONES)
        times = [wall_clock(at, zone) for at in self.chance.sample(self.window, self.ticks_each)]
        return Version(zone, list(map(set, zip(*times, strict=True))))

    def edit(self, n):
        version = self.new_version()
        target = {0: keyed, 1: flow("tests.schedules.targets.report_step")}.get(n % 10, echo)
        with transaction.atomic():
            options = {"timezone": version.zone, "catch_up": True, "payload": {"value": n}}
            queuety.set_schedule(str(n), target, version.cron, **options)
            row = Schedule.objects.get(key=str(n))
        version.since = progress.first_seen_at(progress.timetable_of(row), row)
        self.versions.setdefault(n, []).append(version)

    def copy(self, n, numbers):
        """Add many schedules at once, each like that of customer `n` but with its own timing."""
        model, now, rows = Schedule.objects.values().get(key=str(n)), clock.now(), []
        for number in numbers:
            version = self.new_version()
            version.since, self.versions[number] = now, [version]
            timetable = read(version.cron, version.zone)
            own = {"key": str(number), "payload": codec.encode({"value": number}), "rules": "{}"}
            rows.append(row := Schedule(**model | own | {"timetable": timetable.written()}))
            progress.note_timing(timetable, row, now)
            row.next_at = next(filter(version.matches, self.window))
        Schedule.objects.bulk_create(rows, 1000)

    def owed(self):
        return Counter(
            (n, moment)
            for n, versions in self.versions.items()
            for version, after in zip(versions, [*versions[1:], None], strict=True)
            for moment in self.watched
            if version.matches(moment)
            and version.since < moment <= (after.since if after else moment)
        )

    def dispatched(self):
        jobs = Job.objects.filter(handler__in=[echo.path, keyed.path])
        found = Counter(
            (codec.decode(payload)["value"], codec.decode(context)[TICK_KEY])
            for payload, context in [
                *jobs.values_list("arguments", "context"),
                *Workflow.objects.values_list("encoded_state", "context"),
            ]
        )
        # Times that span the end of a minute make an expression that also matches other times.
        return Counter({key: n for key, n in found.items() if key[1] in self.watched})


@cache
def read(cron, zone):
    return valid_timetable(cron, None, zone, "allow", True)


def edit_and_kill(customers, started):
    for moment in customers.window:
        while clock.now() < moment:
            customers.edit(customers.chance.randrange(len(customers.versions)))
            time.sleep(0.02)
        # Ticks have just fallen due, so the process that is killed may be dispatching them.
        if moment == customers.window[1] and len(started) == 5:
            started.pop().kill()
        for process in customers.chance.choice(started).named("upkeep"):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def test_five_workers_dispatch_each_tick_once_under_edits_and_kills(workers, request):
    is_long, seed = request.config.getoption("long"), request.config.getoption("seed")
    count, ticks_each, lead, seconds = (100_000, 1, 15, 30) if is_long else (40, 2, 1, 3)
    started = [workers.start("--queue", "none", WORKER_TIMEOUT=4) for _ in range(5)]
    wait_until(lambda: all(worker.is_ready for worker in started))
    customers, owed = Customers(seed, ticks_each), Counter()
    while owed.total() < count / 2:  # On a busy machine, a window may pass while it is set up.
        customers.open_window(lead, seconds)
        for n in range(40):
            customers.edit(n)
        customers.copy(2, range(len(customers.versions), count))
        edit_and_kill(customers, started)
        owed = customers.owed()
    behind = Schedule.objects.filter(Q(next_at__lte=clock.now()) | Q(buffered=True))
    unfinished = Job.objects.filter(handler__endswith="dispatch_tick", finished_at=None)
    wait_until(lambda: not behind.exists(), 300)
    wait_until(lambda: not unfinished.exists() and customers.dispatched() >= owed)
    assert customers.dispatched() == owed
    edits = sum(map(len, customers.versions.values())) - count
    print(f"{owed.total():,} ticks of {count:,} schedules, with {edits:,} edits")


@pytest.mark.any_database
def test_a_worker_that_had_no_schedules_follows_each_change(workers):
    workers.start_and_wait()
    for value in ("first", "second"):
        queuety.set_schedule("s", echo, "@yearly")
        queuety.set_schedule("s", echo.call(value), every=0.1)
        wait_until(lambda value=value: value in [each.value for each in trail.read("job")])


@with_row_locks
def test_an_open_transaction_holds_up_only_the_schedule_that_it_edits(workers):
    for name in ("edited", "other"):
        queuety.set_schedule(name, echo.call(name), every=0.1)
    with transaction.atomic():
        queuety.set_schedule("edited", echo.call("new"), every=0.1)
        workers.start()
        wait_until(lambda: len(trail.read("job")) >= 3)
        assert {each.value for each in trail.read("job")} == {"other"}
    wait_until(lambda: "new" in [each.value for each in trail.read("job")])
