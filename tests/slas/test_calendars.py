import random
import sys
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import holidays
import pytest

from queuety import BusinessHours, InvalidDefinition, InvalidValue
from queuety.workflows import calendars

pytestmark = pytest.mark.any_database

MINUTE = timedelta(minutes=1)
DAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
OFFICE = BusinessHours("Europe/London", {"mon-fri": "09:00-17:30"}, holidays="GB-ENG")
#: Days shortly before the clocks change: by an hour, by half an hour, at midnight, and by a day.
CHANGES = [
    ("Europe/London", "GB-ENG", "2027-03-25"),
    ("Europe/London", "GB-SCT", "2027-10-29"),
    ("America/New_York", "US", "2027-11-05"),
    ("Australia/Lord_Howe", "AU-NSW", "2027-04-01"),
    ("America/Havana", None, "2027-11-05"),
    ("America/Santiago", "CL", "2027-09-03"),
    ("America/Sao_Paulo", None, "2018-02-15"),
    ("Pacific/Apia", None, "2011-12-28"),
]


def london(*parts):
    return datetime(*parts, tzinfo=ZoneInfo("Europe/London"))


def random_week(rng):
    """Return periods as a day, a start and an end in minutes. Many touch the small hours."""
    periods, minute = [], rng.randrange(120)
    while minute < 7 * 1440 - 2:
        day, start = divmod(minute, 1440)
        length = min(rng.choice([20, 45, 200, 900]) + rng.randrange(30), 7 * 1440 - minute)
        periods.append((day, start, start + length))
        until_night = -(minute + length + 70) % 1440
        minute += length + rng.choice([0, 10, 25, until_night, until_night + 100])
    return periods


@pytest.mark.parametrize("seed", range(24))
def test_the_arithmetic_agrees_with_counting_minutes_one_by_one(seed):
    rng = random.Random(seed)
    zone, region, first = CHANGES[seed % len(CHANGES)]
    periods, begin = random_week(rng), datetime.fromisoformat(first).replace(tzinfo=UTC)
    closed = {begin.date() + timedelta(days=rng.randrange(12))}
    hours = {
        DAYS[day]: ", ".join(
            f"{a // 60:02}:{a % 60:02}-{b // 60 % 24:02}:{b % 60:02}"
            for d, a, b in periods
            if d == day
        )
        for day, _, _ in periods
    }
    calendar = BusinessHours(zone, hours, region, closed)
    if region:
        closed |= set(holidays.country_holidays(*region.split("-"), years=begin.year))

    def is_open(moment):
        local = moment.astimezone(ZoneInfo(zone))
        for back in (0, 1):
            day, minute = local.date() - timedelta(back), local.hour * 60 + local.minute
            fits = (d == day.weekday() and a <= minute + 1440 * back < b for d, a, b in periods)
            if day not in closed and any(fits):
                return True
        return False

    counts = [0]
    for minute in range(5 * 1440):
        counts.append(counts[-1] + is_open(begin + minute * MINUTE))
    assert counts[-1]
    for _ in range(60):
        a, b = rng.randrange(len(counts)), rng.randrange(len(counts))
        worked = counts[b] - counts[a]
        assert calendar.between(begin + a * MINUTE, begin + b * MINUTE) == worked * MINUTE
        if worked > 0:
            due = begin + counts.index(counts[b]) * MINUTE
            assert calendar.add(begin + a * MINUTE, minutes=worked) == due


def test_working_hours_pass_over_easter_and_the_change_of_the_clocks():
    assert OFFICE.add(london(2027, 3, 25, 16), hours=4) == london(2027, 3, 30, 11, 30)


def test_days_are_working_days_and_hours_are_working_hours():
    monday = london(2027, 1, 11, 9)
    assert OFFICE.add(monday, days=3) == london(2027, 1, 13, 17, 30)
    assert OFFICE.add(monday, hours=24) == london(2027, 1, 13, 16)
    assert OFFICE.add(monday, days=0.5, minutes=15) == london(2027, 1, 11, 13, 30)


@pytest.mark.parametrize(
    "hours",
    [
        {"Mon-Fri": " 9:00 \u2013 17:30 "},
        {"monday - friday": "9-17.30"},
        {"mon, tues, wed": "09:00-17:30", "thurs-fri": "12:00-17:30, 09:00-12:00"},
    ],
)
def test_hours_may_be_typed_in_the_usual_ways(hours):
    calendar = BusinessHours(ZoneInfo("Europe/London"), hours, " gb-eng", ["2027-03-30"])
    assert calendar.add(london(2027, 3, 25, 16), hours=4) == london(2027, 3, 31, 11, 30)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"timezone": "Europe/Londres"}, "no time zone"),
        ({"timezone": "Europe"}, "no time zone"),
        ({"timezone": None}, "no time zone"),
        ({"hours": {}}, "never open"),
        ({"hours": {"mon": ""}}, "must be a period"),
        ({"hours": {"mon": "09:00-09:00"}}, "must be a period"),
        ({"hours": {"mon": "9-5"}}, "24-hour clock"),
        ({"hours": {"mon": "09:00-05:30"}}, "24-hour clock"),
        ({"hours": {"mon": "9am-5pm"}}, "24-hour clock"),
        ({"hours": {"mon": "09:00-25:00"}}, "must be a period"),
        ({"hours": {"weekdays": "09:00-17:00"}}, "must be days"),
        ({"hours": {"mon": "09:00-13:00, 12:00-17:00"}}, "overlap on Monday"),
        ({"hours": {"mon-fri": "09:00-17:00", "fri": "09:00-12:00"}}, "overlap on Friday"),
        ({"hours": {"sun": "22:00-06:00", "mon": "05:00-12:00"}}, "overlap on Monday"),
        ({"holidays": "GB-XX"}, "no country or region"),
        ({"holidays": "Narnia"}, "no country or region"),
        ({"holidays": ""}, "no country or region"),
        ({"closed": ["25/12/2027"]}, "must list dates"),
        ({"closed": (date(2027, 1, 1) + timedelta(n) for n in range(10**6))}, "at most 2,000"),
    ],
)
def test_a_mistake_is_refused_where_the_calendar_is_declared(given, message):
    with pytest.raises(InvalidDefinition, match=message):
        BusinessHours(**{"timezone": "UTC", "hours": {"mon": "09:00-17:00"}} | given)


def test_a_duration_that_could_mean_two_things_is_refused():
    now = london(2027, 1, 11, 9)
    with pytest.raises(InvalidValue, match="timedelta cannot tell"):
        OFFICE.add(now, timedelta(days=1))
    with pytest.raises(InvalidValue, match="differ in length"):
        BusinessHours("UTC", {"mon": "09:00-17:00", "sat": "09:00-12:00"}).add(now, days=1)
    with pytest.raises(InvalidValue, match="50 years"):
        BusinessHours("UTC", {"mon": "09:00-09:01"}).add(now, hours=1000)
    with pytest.raises(InvalidValue, match="needs a time zone"):
        OFFICE.between(now, now.replace(tzinfo=None))


def test_holidays_without_their_package_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "holidays", None)
    calendars._holidays.cache_clear()
    with pytest.raises(ModuleNotFoundError, match=r"django-queuety\[holidays\]"):
        BusinessHours("UTC", {"mon": "09:00-17:00"}, "DE")
