"""What the worker logs when a durable function fails."""

from contextlib import suppress

import pytest

import queuety
from queuety import durable
from tests.support.driving import status
from tests.support.functions import brittle, fragile, note

pytestmark = pytest.mark.any_database


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]


async def uncaught(_):
    await fragile.call("luck")


async def after_a_finally(_):
    try:
        await fragile.call("luck")
    finally:
        await note.call("tidy up")


async def in_a_gather(_):
    await durable.gather([fragile.call("luck"), note.call(1)])


@pytest.mark.parametrize("body", [uncaught, after_a_finally, in_a_gather])
def test_a_failed_job_that_is_not_caught_is_one_error(sim, start, caplog, body):
    run = start(body)
    [error] = errors(caplog)
    assert (status(run), error.endswith("failed: ValueError: no luck")) == ("failed", True)
    assert f"Workflow #{run} (scripted): failed" in caplog.text
    queuety.retry_workflow(run)
    sim.drain()
    assert (status(run), errors(caplog)) == ("failed", [error, error])


def test_a_failure_that_no_handler_has_logged_is_an_error_after_one_that_was_caught(
    sim, start, caplog
):
    @start
    async def run(_):
        with suppress(Exception):
            await fragile.call("luck")
        await durable.wait_for_signal("go", timeout=5)

    sim.advance(5)
    assert ["Timed out" in each for each in errors(caplog)] == [False, True]


@pytest.mark.parametrize(
    "step",
    [
        lambda: note.call(1),
        lambda: fragile.call("luck"),
        lambda: durable.wait_for_signal("go", timeout=5),
    ],
)
def test_a_functions_own_failure_is_logged_under_its_own_name(sim, start, caplog, step):
    @start
    async def run(_):
        with suppress(Exception):
            await step()
        raise queuety.Fail("Enough")

    sim.advance(5)
    [error] = [each for each in errors(caplog) if "Enough" in each]
    assert error == f"Workflow #{run}: scripted, attempt 1, failed: Fail: Enough"
    entries = [each for each in queuety.workflow_timeline(run) if each.error == "Fail: Enough"]
    assert [each.step_name for each in entries] == ["scripted"] * 2


def test_a_worker_reports_the_successes_of_steps_and_not_of_the_function(workers):
    run = brittle.dispatch("luck")
    (worker := workers.command("queuety_work", "--drain")).wait()
    lines = [line.partition(" ")[2] for line in worker.output.splitlines() if f"#{run}" in line]
    assert sorted(lines) == [
        f"ERROR Workflow #{run}: fragile, attempt 1, failed: ValueError: no luck",
        f"INFO Workflow #{run}: note succeeded.",
        f"WARNING Workflow #{run} (brittle): failed at fragile: ValueError: no luck",
    ]
