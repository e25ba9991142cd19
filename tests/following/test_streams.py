import os
import signal
from decimal import Decimal
from urllib.request import ProxyHandler, build_opener

import pytest
from asgiref.sync import async_to_sync

import queuety
from queuety.db import chunks
from queuety.models import Chunk, Job
from tests.support import handlers, jobs, trail
from tests.support.driving import error, flow, state, status, wait_until
from tests.support.handlers import async_count_out, count_out

LINES = [f"{n}\n" for n in range(6)]


@pytest.mark.parametrize("handler", [count_out, async_count_out])
def test_a_later_attempt_goes_on_after_the_chunks_of_earlier_ones(sim, handler):
    run = flow(handler, max_attempts=1).dispatch({"divisor": 0})
    sim.drain()
    assert (status(run), list(queuety.stream(run))) == ("failed", LINES[:3])
    queuety.retry_workflow(run)
    sim.drain()
    assert (status(run), list(queuety.stream(run))) == ("completed", LINES)
    assert state(run).get("resumed_after") == (3 if handler is count_out else None)


def test_each_chunk_is_stored_before_the_generator_goes_on_and_keeps_its_type(sim, script):
    values = [b"\xff", {"price": Decimal(1)}, None, ""]

    @script
    def generate(state):
        for stored, value in enumerate(values):
            assert Chunk.objects.count() == stored
            yield value
        yield {1}

    run = flow(handlers.scripted).dispatch()
    sim.drain()
    assert (list(queuety.stream(run)), Job.objects.get().attempts) == (values, 1)
    assert "Cannot store the chunk" in error(run)


def test_a_stream_spans_steps_and_pages_and_can_be_joined_late(sim, monkeypatch):
    async def follow(after):
        return [chunk async for chunk in queuety.astream(run, after)]

    monkeypatch.setattr(chunks, "PAGE", 4)
    run = flow(count_out, count_out).dispatch()
    sim.drain()
    for after in (0, 4, "7", 12, 99):
        assert (
            list(queuety.stream(run, after))
            == async_to_sync(follow)(after)
            == (LINES * 2)[int(after) :]
        )
    with pytest.raises(queuety.InvalidValue, match="after must be"):
        queuety.stream(run, -1)
    with pytest.raises(queuety.WorkflowNotFound):
        queuety.stream(404_404)


def test_an_attempt_that_has_lost_its_claim_adds_nothing(sim, script):
    @script
    def generate(state):
        yield 1
        Job.objects.update(token=5)
        yield 2
        trail.leave("went on")

    flow(handlers.scripted).dispatch()
    sim.drain()
    assert (Chunk.objects.count(), trail.read("went on")) == (1, [])


def test_middleware_surrounds_the_whole_stream(sim, script, settings):
    settings.QUEUETY = {"MIDDLEWARE": ["tests.support.jobs.TenantMiddleware"]}

    @script
    def generate(state):
        yield jobs.tenant.get()

    token = jobs.tenant.set("acme")
    run = flow(handlers.scripted, async_count_out).dispatch()
    jobs.tenant.reset(token)
    sim.drain()
    assert list(queuety.stream(run)) == ["acme", *LINES]


def test_a_client_sees_each_chunk_once_although_the_step_is_killed(workers, site):
    run, direct = flow(count_out).dispatch({"stall": True}), build_opener(ProxyHandler({}))
    branches = queuety.workflow("w").parallel([count_out, async_count_out] * 2).dispatch()
    workers.start()
    with direct.open(f"{site.url}/{run}/", timeout=40) as response:
        seen = [response.readline().decode() for _ in range(3)]
        os.kill(wait_until(lambda: trail.read("half way", run))[0].pid, signal.SIGKILL)
        seen += response.read().decode().splitlines(keepends=True)
    assert (seen, state(run)["resumed_after"]) == (LINES, 3)
    with direct.open(f"{site.url}/{run}/?after=4", timeout=40) as response:
        assert response.read() == b"4\n5\n"
    assert sorted(queuety.stream(branches)) == sorted(LINES * 4)
