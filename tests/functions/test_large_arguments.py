"""A large value that a function passes to several calls."""

import random
from decimal import Decimal

import pytest

import queuety
from queuety import codec, durable
from queuety.jobs import large_values
from queuety.masking import MASK
from queuety.models import Job
from queuety.reports.job import JobReport
from queuety.worker.functions.cache import cache
from tests.support import trail
from tests.support.driving import HOUR, blocked_jobs, error, state, status
from tests.support.functions import fragile

ROWS = [{"id": n, "price": Decimal(n), "text": f'"é{n:080}'} for n in range(200)]


@queuety.job
def echo(first, second=None, third=None):
    return [first, second, third]


@queuety.job(max_attempts=1)
def leak(rows, password=None):
    if password:
        raise ValueError(f"refused {password} and {rows[0]['_pin']}")


def calls_of(run):
    return Job.objects.filter(workflow_id=run, handler__endswith="echo").order_by("id")


@pytest.mark.parametrize("value", [ROWS, "é" * 20_000, b"\xff" * 20_000], ids=type)
def test_it_is_stored_once_even_if_the_function_leaves_memory(start, sim, value):
    @start
    async def run(_):
        for n in range(4):
            assert await echo.call(n, {"big": value}, "x" * n) == [n, {"big": value}, "x" * n]
            await durable.sleep(HOUR * (n % 2))

    sim.advance(3 * HOUR)
    assert status(run) == "completed"
    jobs = list(calls_of(run))
    assert [len(job.arguments) > 200 for job in jobs] == [True, False, False, False]
    assert list(queuety.job_status(jobs[-1].pk).args) == [3, {"big": value}, "xxx"]
    assert "big" in JobReport(jobs[-1]).arguments


@durable.workflow
async def passing_on(given, rounds_left):
    assert await echo.call(1) == [1, None, None]
    for n in range(3):
        if n == 2:
            given["rows"][0]["id"] = "changed"
        assert await echo.call(n, given) == [n, given, None]
        await durable.sleep(HOUR)
    durable.set_state(given=None)
    if rounds_left:
        await durable.continue_as_new({"rows": given["rows"][::-1]}, rounds_left - 1)


@pytest.mark.parametrize(
    "rows", [ROWS, [row | {"price": 1.5} for row in ROWS]], ids=["tags", "json"]
)
def test_a_part_of_the_input_is_not_stored_again_until_it_changes(sim, rows):
    run = passing_on.dispatch({"rows": rows}, 1)
    sim.advance(7 * HOUR)
    assert status(run) == "completed"
    jobs = list(calls_of(run))
    assert [len(job.arguments) > 200 for job in jobs] == [False, False, False, True] * 2
    assert queuety.job_status(jobs[1].pk).args[1] == {"rows": rows}
    assert queuety.job_status(jobs[5].pk).args[1]["rows"][0] == rows[-1]


def test_the_secrets_of_a_later_call_stay_out_of_its_error(start):
    @start
    async def run(_):
        rows = [{"_pin": "quite-hidden"}, *ROWS]
        await leak.call(rows)
        await leak.call(rows, "hunter2-hunter2")

    assert error(run) == f"ValueError: refused {MASK} and {MASK}"


def test_it_outlasts_a_race_a_retry_a_rewind_an_import_and_continuing(start, sim, settings):
    settings.QUEUETY = {"RETENTION": {"completed": HOUR}}

    @start
    async def run(is_last):
        assert (await durable.first(job=echo.call(ROWS)))[1][0] == ROWS
        assert await echo.call(ROWS) == await echo.call(ROWS)
        await durable.sleep(2 * HOUR)
        assert await fragile.call(str(ROWS)) == await fragile.call(str(ROWS))
        assert (await echo.call(ROWS))[0] == ROWS
        return is_last or await durable.continue_as_new("run", True)

    imported = queuety.replay_workflow(queuety.export_workflow(run))
    queuety.resume_workflow(imported)
    queuety.rewind_workflow(run, "first")
    sim.advance(3 * HOUR)
    (trail.folder() / "mended").touch()
    for each in (run, imported):
        queuety.retry_workflow(each)
    sim.advance(3 * HOUR)
    assert state(run)["result"] is state(imported)["result"] is True


def test_a_fork_stores_its_own_copy(start, sim):
    @start
    async def run(_):
        await echo.call(ROWS)
        await durable.wait_for_signal("go")
        return await echo.call(ROWS) == [ROWS, None, None]

    fork = queuety.fork_workflow(run)
    calls_of(run).delete()
    queuety.signal(fork, "go")
    sim.drain()
    assert state(fork)["result"] is True


def test_a_job_whose_value_has_been_damaged_is_blocked(start, sim):
    @start
    async def run(_):
        await echo.call(ROWS)
        await echo.using(delay=HOUR).call(ROWS)

    calls_of(run).filter(status="completed").update(arguments="x" * 50_000)
    cache.clear()
    sim.advance(2 * HOUR)
    assert len(blocked_jobs()) == 1
    assert "holds a large value" in calls_of(run).last().error_message
    assert "null" in JobReport(calls_of(run).last()).arguments
    assert list(queuety.job_status(calls_of(run).last().pk).args) == [None]


@pytest.mark.parametrize("seed", range(6))
def test_encoding_gives_the_usual_text_however_the_value_changes_between_calls(seed):
    chance, rows, reused = random.Random(seed), [row | {"price": 1} for row in ROWS], 0
    known = large_values.of_input(codec.encode({"rows": rows}), {"rows": rows})
    for n in range(60):
        if chance.random() < 0.4:
            chance.choice(rows)["id"] = chance.choice([1, 1.0, True, "1", Decimal(1), [1], None])
        extra = chance.choice([n, {"$known": 0}, '{"$known":0}', rows])
        value, before = {"*args": (extra, {"rows": rows})}, known
        text, known = large_values.encode(value, "the arguments", known)
        assert text == codec.encode(value)
        reused += known is before
    assert 10 < reused < 50
