"""The progress, reason and version of snapshots."""

import json
from io import StringIO

import pytest
from django.core.management import call_command

import queuety
from queuety import Progress, durable
from queuety.db import activity
from queuety.models import Job
from tests.support import handlers, jobs
from tests.support.driving import claim, finish, flow
from tests.support.handlers import nothing


@queuety.job(max_attempts=2, backoff=[60])
def invert(n):
    if n < 0:
        raise queuety.Fail("negative")
    return 1 / n


def invert_item(state, item, index):
    return invert(item)


@durable.workflow(version="2030.1")
async def invert_all(numbers):
    await durable.gather(map(invert.call, numbers), return_exceptions=True)


def shown(*words):
    call_command("queuety", *map(str, words), "--json", stdout=(out := StringIO()))
    return json.loads(out.getvalue())


def fan_out(numbers):
    built = queuety.workflow("w").version("2030.1")
    return built.for_each("ns", invert_item, allow_failures=True, backoff=[60]).dispatch(
        {"ns": numbers}
    )


@pytest.mark.parametrize("dispatch", [fan_out, invert_all.dispatch])
def test_a_fan_out_counts_its_items_and_has_the_reason_of_the_command_line(sim, dispatch):
    run = dispatch([1, 2, -1, 0])
    sim.drain()
    snapshot = queuety.workflow_status(run)
    assert (snapshot.progress, snapshot.version) == (Progress(2, 4, failed=1), "2030.1")
    assert snapshot.reason == shown("workflow", "status", run)["why"]
    assert snapshot.reason == "Attempt 2 is due at 00:01:00."
    sim.advance(hours=1)
    snapshot = queuety.workflow_status(run)
    assert (snapshot.status, snapshot.progress, snapshot.reason) == ("completed", None, None)


def test_a_large_fan_out_finds_a_job_that_is_far_behind_its_newest_items(sim, monkeypatch):
    monkeypatch.setattr(activity, "NEWEST_ITEMS", 2)
    early, late = fan_out([0, 1, 2, 3]), fan_out([1, 2, 3, 0])
    sim.drain()
    reasons = {queuety.workflow_status(run).reason for run in (early, late)}
    assert reasons == {"Attempt 2 is due at 00:01:00."}


@pytest.mark.parametrize("is_step", [True, False])
def test_what_a_handler_reports_is_on_the_snapshots_until_it_completes(sim, script, is_step):
    seen = []

    @script
    def report(*state):
        (now := queuety.current()).progress(3, 4, "rows")
        seen.append(queuety.job_status(now.job_id).progress)
        seen.append(queuety.workflow_status(now.workflow_id).progress if is_step else seen[0])

    flow(handlers.scripted).dispatch() if is_step else jobs.scripted.dispatch()
    sim.drain()
    assert seen == [Progress(3, 4, "rows")] * 2
    assert queuety.job_status(Job.objects.get().pk).progress is None


def test_the_reason_of_a_job_follows_it_to_its_end(db, clock):
    job = invert.dispatch(1)
    assert queuety.job_status(job).reason == "No live worker serves queue 'default'."
    queuety.pause_queue("default")
    assert queuety.job_status(job).reason == shown("job", "status", job)["why"]
    assert queuety.job_status(job).reason == "Queue 'default' is paused."
    queuety.resume_queue("default")
    [claimed] = claim()
    assert queuety.job_status(job).reason.startswith("Attempt 1 has been running on ")
    finish(claimed)
    assert queuety.job_status(job).reason is None


def test_a_snapshot_takes_a_few_queries_and_one_once_completed(sim, django_assert_num_queries):
    ready = flow(nothing).dispatch()
    parked = queuety.workflow("w").wait_for_signal("go").dispatch()
    job = invert.dispatch(1)

    def assert_queries(count, read, id):
        read(id)  # The first read also loads the definition.
        with django_assert_num_queries(count):
            read(id)

    assert_queries(5, queuety.workflow_status, ready)
    assert_queries(2, queuety.workflow_status, parked)
    assert_queries(4, queuety.job_status, job)
    sim.drain()
    assert_queries(1, queuety.workflow_status, ready)
    assert_queries(1, queuety.job_status, job)
