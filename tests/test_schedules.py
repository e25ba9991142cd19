import os
import signal
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from django.core.checks import run_checks

import queuety
from queuety.db import database
from queuety.models import Job, Schedule
from queuety.schedules import declared, ticker
from queuety.testing import Simulator
from tests.support import handlers, trail
from tests.support.driving import HOUR, START, all_at_once, flow, once, wait_until
from tests.support.jobs import echo

pytestmark = pytest.mark.django_db

waiting = queuety.workflow("waiting").wait_for_input()


def ticks():
    return list(Job.objects.order_by("id").values_list("created_at", flat=True))


def hours():
    return [(tick - START) / HOUR for tick in ticks()]


def redeploy(*args, **options):
    declared.schedules.clear()
    queuety.schedule("s", echo, *args, **options)


def tick():
    ticker.Ticker(database()).tick_all()


def test_a_job_is_dispatched_with_its_payload_at_each_tick(sim):
    queuety.schedule("s", echo, cron="30 2 * * *", payload={"value": 7})
    sim.advance(days=3)
    assert hours() == [2.5, 26.5, 50.5]
    assert [job.result for job in sim.dispatched(echo)] == [7] * 3


def test_a_workflow_a_call_and_a_batch_can_be_scheduled(sim):
    built = flow(handlers.count)
    queuety.schedule("workflow", built, every=HOUR, payload={"n": 4})
    queuety.schedule("call", echo.call(1), every=HOUR)
    queuety.schedule("batch", queuety.batch([echo.call(2)]), every=HOUR)
    sim.advance(hours=1)
    assert [run.state for run in sim.dispatched(built)] == [{"n": 5}]
    assert [job.result for job in sim.dispatched(echo)] == [1, 2]


def test_the_default_zone_is_the_projects(sim, settings):
    settings.TIME_ZONE = "Asia/Tokyo"
    queuety.schedule("s", echo, cron="0 10 * * *")
    sim.advance(days=1)
    assert hours() == [1]


CLOCK_CHANGES = [
    ("America/New_York", datetime(2030, 3, 8, 17, tzinfo=UTC)),
    ("America/New_York", datetime(2030, 11, 1, 17, tzinfo=UTC)),
    ("Australia/Lord_Howe", datetime(2030, 4, 5, 1, tzinfo=UTC)),
    ("Australia/Lord_Howe", datetime(2030, 10, 4, 1, tzinfo=UTC)),
]


def ticks_around(zone, start, cron, days):
    """Asked at every quarter of an hour, as workers that restart would ask."""
    queuety.schedule("s", echo, cron=cron, timezone=zone)
    timing = declared.schedules["s"].timetable.timing
    moments = [start + n * HOUR / 4 for n in range(days * 96)]
    upcoming = [timing.next_after(moment, start) for moment in moments]
    assert all(tick > moment for tick, moment in zip(upcoming, moments, strict=True))
    with Simulator(start) as sim:
        sim.advance(days=days)
    assert set(ticks()) <= set(upcoming)
    return ticks()


@pytest.mark.parametrize(("zone", "start"), CLOCK_CHANGES)
@pytest.mark.parametrize("cron", ["30 1 * * *", "30 2 * * *", "15 2 * * *", "0 30 2 * * *"])
@pytest.mark.any_database
def test_a_daily_time_runs_once_a_day_across_a_clock_change(zone, start, cron):
    days = [tick.astimezone(ZoneInfo(zone)).date() for tick in ticks_around(zone, start, cron, 4)]
    assert [(b - a).days for a, b in pairwise(days)] == [1, 1, 1]


@pytest.mark.parametrize(("zone", "start"), CLOCK_CHANGES)
@pytest.mark.parametrize("cron", ["0 * * * *", "45 */1 * * *", "@hourly"])
@pytest.mark.any_database
def test_an_hourly_time_runs_in_every_real_hour_across_a_clock_change(zone, start, cron):
    found = ticks_around(zone, start + 30 * HOUR, cron, 1)
    gaps = {b - a for a, b in pairwise(found)}
    assert gaps == {HOUR} if "York" in zone else gaps == {HOUR, HOUR / 2}


@pytest.mark.parametrize(
    ("cron", "first"),
    [("@daily", "01-02"), (" @Weekly", "01-06"), ("@monthly", "02-01"), ("0 0 */2 * 3", "01-09")],
)
@pytest.mark.any_database
def test_an_expression_means_what_it_does_in_a_crontab(cron, first):
    queuety.schedule("s", echo, cron)
    assert f"{declared.schedules['s'].timetable.timing.next_after(START, START):%m-%d}" == first


@pytest.mark.any_database
def test_seven_is_sunday_and_either_day_field_may_match(sim):
    queuety.schedule("sunday", echo, cron="0 0 * * 7", payload={"value": "sunday"})
    queuety.schedule("either", echo, cron="0 9 1 * 1", payload={"value": "either"})
    sim.advance(days=8)
    assert [(job.result, job.created_at.day) for job in sim.dispatched(echo)] == [
        ("either", 1),
        ("sunday", 6),
        ("either", 7),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cron": "0 0 31 2 *"}, "Bad day-of-month"),
        ({"cron": "every day"}, "Wrong number of fields"),
        ({"cron": ""}, "Wrong number of fields"),
        ({"cron": "0 0 * * *", "timezone": "Mars/Olympus"}, "no time zone 'Mars/Olympus'"),
        ({"every": 5, "payload": {"value": {1}}}, "of type set"),
    ],
)
def test_a_schedule_that_could_never_run_is_a_check_error_and_stops_no_other(sim, options, message):
    queuety.schedule("bad", echo, **options)
    queuety.schedule("good", echo, every=HOUR)
    [error] = [each for each in run_checks() if each.id == "queuety.E003"]
    assert "'bad'" in error.msg
    assert message in error.msg
    sim.advance(hours=1)
    assert hours() == [1]


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (echo, {}, "needs one of"),
        (echo, {"cron": "* * * * *", "every": 5}, "needs one of"),
        (echo, {"every": 5, "overlap": "queue"}, "overlap must be"),
        (echo, {"every": 5, "payload": {"valeu": 1}}, "do not fit"),
        (handlers.count, {"every": 5}, "takes a @queuety.job"),
        (waiting, {"every": 5}, "named 's' already"),
    ],
)
def test_a_bad_declaration_is_refused(target, options, message):
    queuety.schedule("s", echo, every=5)
    with pytest.raises(queuety.InvalidValue, match=message):
        queuety.schedule("s", target, **options)


@pytest.mark.parametrize(("catch_up", "runs"), [(False, 1), (True, 5)])
@pytest.mark.parametrize("timing", [{"cron": "0 * * * *"}, {"every": HOUR}])
def test_after_downtime_one_run_is_made_or_each_missed_one(clock, timing, catch_up, runs):
    queuety.schedule("s", echo, catch_up=catch_up, **timing)
    for wait in (0, 5.5, 0.4, 0.1):
        clock.tick(wait * HOUR)
        once()
    assert hours() == [5.5] * runs + [6]


@pytest.mark.parametrize(
    ("options", "while_busy", "once_free"),
    [
        ({"overlap": "allow"}, 3, 3),
        ({"overlap": "skip"}, 1, 1),
        ({"overlap": "buffer"}, 1, 2),
        ({"overlap": "buffer", "catch_up": True}, 1, 3),
    ],
)
def test_a_tick_that_overlaps_the_last_run(sim, options, while_busy, once_free):
    queuety.schedule("s", waiting, every=HOUR, **options)
    sim.advance(hours=3.5)
    assert len(sim.dispatched(waiting)) == while_busy
    while busy := [run for run in sim.dispatched(waiting) if not run.finished_at]:
        queuety.submit_input(busy[0].id)
        sim.drain()
    assert len(sim.dispatched(waiting)) == once_free


def test_a_schedule_stays_paused_across_a_deploy_and_resumes_at_its_next_tick(sim):
    redeploy(every=HOUR, catch_up=True)
    queuety.pause_schedule("s")
    redeploy("0 * * * *", catch_up=True)
    sim.advance(hours=24.5)
    queuety.resume_schedule("s")
    sim.advance(hours=1)
    assert hours() == [25]


def test_a_schedule_can_be_run_by_hand_and_stops_when_it_is_removed(sim):
    redeploy(every=HOUR)
    assert queuety.job_status(queuety.run_schedule("s")).handler == echo.path
    sim.advance(hours=1)
    declared.schedules.clear()
    sim.advance(days=1)
    assert hours() == [0, 1]
    with pytest.raises(queuety.InvalidValue, match="No schedule is declared as 's'"):
        queuety.pause_schedule("s")


def test_a_new_timing_owes_nothing_for_the_time_before_it(clock):
    redeploy("0 0 1 1 *", catch_up=True)
    tick()
    clock.tick(100 * HOUR)
    redeploy("0 * * * *", catch_up=True)
    for _ in range(2):
        tick()
        clock.tick(HOUR)
    assert hours() == [101]


def test_old_and_new_workers_share_a_tick_and_write_nothing_between(clock):
    def both():
        for cron in ("0 * * * *", "0 */2 * * *"):
            redeploy(cron)
            tick()
        return Schedule.objects.values().get()

    row = both()
    clock.tick(HOUR / 2)
    assert both() == row
    for _ in range(3):
        clock.tick(HOUR / 2)
        both()
    assert hours() == [1, 2]


def test_a_tick_that_cannot_dispatch_is_logged_and_stops_nothing(sim, caplog):
    queuety.schedule("bad", echo.using(unique_key=lambda: 1 / 0), every=HOUR)
    queuety.schedule("good", echo, every=HOUR)
    sim.advance(hours=2)
    assert (hours(), len(caplog.records)) == ([1, 2], 2)


def test_threads_that_race_dispatch_each_tick_once(transactional_db, clock):
    redeploy(every=HOUR)
    for _ in range(4):
        all_at_once(6, lambda n: tick())
        clock.tick(HOUR)
    assert hours() == [1, 2, 3]


def test_five_workers_dispatch_each_of_100_ticks_once_under_kills_and_pruning(workers):
    started = [
        workers.start(env={"QUEUETY_TEST_SCHEDULE": "0.05", "QUEUETY_TEST_PRUNE_AT_ONCE": "1"})
        for _ in range(5)
    ]
    wait_until(lambda: all(worker.is_ready for worker in started))
    os.kill(started[0].pid, signal.SIGKILL)
    count = len(trail.read("job"))
    wait_until(lambda: len(trail.read("job")) >= count + 100 > Job.objects.count() + 20)
    for worker in started[1:]:
        worker.signal(signal.SIGTERM)
    assert [worker.wait() for worker in started[1:]] == [0] * 4
    once()
    row = Schedule.objects.get()
    first_seen = datetime.fromisoformat(row.rules.split('"')[-2])
    assert len({e.job for e in trail.read("job")}) == (row.done_until - first_seen) / timedelta(
        seconds=0.05
    )
    assert not any("ERROR" in worker.output for worker in started[1:])


def test_going_back_to_an_earlier_timing_owes_nothing_either(clock):
    for cron, wait in [("*/10 * * * *", 0), ("0 0 * * *", 23), ("*/10 * * * *", 1 / 6)]:
        redeploy(cron, catch_up=True)
        tick()
        clock.tick(wait * HOUR)
    tick()
    assert len(ticks()) == 1


@pytest.mark.parametrize("other", [{"payload": {"value": 1}}, {"timezone": "Asia/Tokyo"}])
def test_a_name_may_come_twice_only_for_the_same_schedule(other):
    for _ in range(2):
        queuety.schedule("s", echo, "0 0 * * *")
    with pytest.raises(queuety.InvalidDefinition, match="already"):
        queuety.schedule("s", echo, "0 0 * * *", **other)
