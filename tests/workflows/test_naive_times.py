"""A project with USE_TZ off, whose `timezone.now()` has no time zone."""

from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone

import queuety
from queuety import durable
from queuety.models import Job, Workflow
from tests.support.driving import flow, status
from tests.support.handlers import count
from tests.support.jobs import echo


@durable.workflow
async def sleeper(moment: str):
    await durable.sleep_until(datetime.fromisoformat(moment))


@pytest.fixture(autouse=True)
def _naive(settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "America/New_York"


@pytest.mark.django_db
@pytest.mark.parametrize(
    ("naive", "hour_in_utc"),
    [(datetime(2090, 7, 1, 9), 13), (datetime(2090, 1, 1, 9), 14)],
)
def test_a_naive_time_is_read_in_the_time_zone_setting_and_not_the_active_one(naive, hour_in_utc):
    with timezone.override("Asia/Tokyo"):
        job = echo.using(run_at=naive).dispatch(1)
        run = flow(count).dispatch(deadline=naive)
    meant = naive.replace(hour=hour_in_utc, tzinfo=UTC)
    assert Job.objects.get(pk=job).run_at == Workflow.objects.get(pk=run).deadline_at == meant


def test_a_function_sleeps_until_a_naive_time(sim):
    run = sleeper.dispatch(datetime(2090, 1, 1, 9).isoformat())
    sim.advance_to(datetime(2090, 1, 1, 14, tzinfo=UTC) - timedelta(seconds=1))
    assert status(run) != "completed"
    sim.advance(1)
    assert status(run) == "completed"


@pytest.mark.django_db
def test_an_hour_from_djangos_now_is_an_hour_from_now_and_needs_a_zone_with_use_tz(settings):
    in_an_hour = timezone.now() + timedelta(hours=1)
    job = Job.objects.get(pk=echo.using(run_at=in_an_hour).dispatch(1))
    assert timedelta(minutes=59) < job.run_at - job.created_at <= timedelta(hours=1)
    settings.USE_TZ = True
    with pytest.raises(queuety.InvalidValue, match="needs a time zone"):
        echo.using(run_at=in_an_hour)
