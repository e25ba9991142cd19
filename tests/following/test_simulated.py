"""Waits and streams in a test, where no worker runs and so nothing may hang."""

from collections.abc import AsyncIterator, Generator
from dataclasses import dataclass
from datetime import timedelta
from io import StringIO

import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import transaction

import queuety
from queuety import StreamChunk, durable
from queuety.db import chunks
from queuety.models import Chunk, Job
from tests.support import handlers, jobs
from tests.support.driving import START, error, flow, state, status
from tests.support.handlers import count_out, nothing

LINES = [f"{n}\n" for n in range(6)]


@async_to_sync
async def collect(*args, **options):
    return [chunk async for chunk in await queuety.astream(*args, **options)]


def listed(*args, **options):
    return list(queuety.stream(*args, **options))


each_wait = pytest.mark.parametrize(
    "wait", [queuety.wait_workflow, async_to_sync(queuety.await_workflow)], ids=["sync", "async"]
)
each_stream = pytest.mark.parametrize("read", [listed, collect], ids=["sync", "async"])


@queuety.job(backoff=[7])
def second_time_lucky():
    return 1 / (queuety.current().attempt - 1)


@dataclass
class Usage:
    letters: int


@queuety.job
def spell(word) -> Generator[str, None, Usage]:
    yield from word
    return Usage(len(word))


@queuety.job
async def spell_slowly(word) -> AsyncIterator[str]:
    for letter in word:
        yield letter


@durable.workflow
async def spell_twice(word):
    usage = await spell.call(word)
    await durable.sleep(60)
    await spell.call(word)
    return usage.letters


@durable.workflow
async def waits_by_mistake(form):
    if form == "sync":
        queuety.wait_job(1, 5)
    await queuety.await_job(1, 5)


@each_wait
def test_a_wait_moves_the_clock_to_the_timeout_or_to_the_end_and_no_further(sim, wait):
    run = flow(nothing).delay(100).then(nothing).dispatch()
    assert (wait(run, 0).visit, sim.now) == (0, START)
    assert (wait(run, 30).status, sim.now) == ("running", START + timedelta(seconds=30))
    for _ in range(2):
        assert wait(run, timedelta(days=1)).status == "completed"
        assert sim.now == START + timedelta(seconds=100)


@each_wait
def test_a_wait_ends_when_the_deadline_fails_the_run(sim, wait):
    run = flow(nothing).delay(days=9).must_complete_within(hours=1).dispatch()
    assert wait(run, timedelta(days=2)).error_message == "Deadline exceeded"
    assert sim.now < START + timedelta(hours=2)


@pytest.mark.parametrize("wait", [queuety.wait_job, async_to_sync(queuety.await_job)])
def test_a_wait_for_a_job_lasts_through_its_retries(sim, wait):
    job = second_time_lucky.dispatch()
    assert wait(job, 5).reason == "Attempt 2 is due at 00:00:07."
    assert (wait(job, 5).result, sim.now) == (1, START + timedelta(seconds=7))
    with pytest.raises(queuety.JobNotFound):
        wait(job + 1, 5)


@each_wait
def test_a_wait_refuses_bad_input(sim, wait):
    run = flow(nothing).dispatch()
    for timeout in (None, -1, "5", float("inf"), float("nan")):
        with pytest.raises(queuety.InvalidValue, match="timeout must"):
            wait(run, timeout)
    for unknown in (run + 1, None, "x"):
        with pytest.raises(queuety.WorkflowNotFound):
            wait(unknown, 5)
    assert sim.now == START


@each_wait
@each_stream
def test_without_a_simulator_nothing_waits_for_rows_that_no_worker_can_see(db, wait, read):
    run = flow(count_out).dispatch()
    assert (wait(run, 3600).status, read(run)) == ("running", [])


@each_wait
def test_a_wait_in_a_transaction_is_refused_unless_it_is_for_no_time(sim, wait):
    with transaction.atomic():
        run = flow(nothing).dispatch()
        with pytest.raises(queuety.InvalidContext, match="non_atomic_requests"):
            wait(run, 5)
        assert wait(run, 0).status == "running"


@each_stream
def test_a_stream_in_a_transaction_is_refused_only_if_it_has_to_wait(sim, read):
    ended = flow(count_out).dispatch()
    parked = flow(count_out).wait_for_signal("go").dispatch()
    sim.drain()
    with transaction.atomic():
        assert read(ended) == read(parked, follow=False) == LINES
        with pytest.raises(queuety.InvalidContext, match="inside a transaction"):
            read(parked)


@pytest.mark.parametrize(
    "wait",
    [
        lambda now: queuety.wait_workflow(now.workflow_id, 5),
        lambda now: queuety.wait_job(now.job_id, 5),
        lambda now: listed(now.workflow_id),
    ],
)
def test_a_step_cannot_wait_for_itself(sim, script, wait):
    script(lambda state: wait(queuety.current()))
    run = flow(handlers.scripted, max_attempts=1).dispatch()
    sim.drain()
    assert "cannot wait for its own" in error(run)


def test_a_handler_that_waits_for_another_job_keeps_the_only_thread_until_its_timeout(sim, script):
    script(lambda: queuety.wait_job(second_time_lucky.dispatch(), 20).attempts)
    assert queuety.wait_job(jobs.scripted.dispatch(), 60).result == 0
    assert sim.now == START + timedelta(seconds=20)


@pytest.mark.parametrize("form", ["sync", "async"])
def test_a_durable_function_cannot_wait_like_a_view(sim, form):
    run = waits_by_mistake.dispatch(form)
    assert "A durable function can" in queuety.wait_workflow(run, 60).error_message


@each_stream
def test_following_runs_what_is_due_and_leaves_the_clock(sim, read):
    run = spell_twice.dispatch("ab")
    assert (read(run, follow=False), read(run), sim.now) == ([], ["a", "b"], START)
    sim.advance(60)
    first, _, again, _ = read(run, detailed=True)
    assert again == StreamChunk(3, "spell", again.job_id, 1, "a")
    assert first.job_id != again.job_id
    assert read(run, after=again.index) == ["b"]
    assert state(run)["result"] == 2


@pytest.mark.parametrize("job", [spell, spell_slowly])
def test_a_generator_job_streams_in_a_chain_and_cannot_be_dispatched_alone(sim, job):
    run = queuety.chain([job.call("ab"), job.call("c")]).dispatch()
    assert (listed(run), status(run)) == (["a", "b", "c"], "completed")
    with pytest.raises(queuety.InvalidDefinition, match="only a workflow has a stream"):
        job.dispatch("ab")


@each_stream
def test_the_chunks_so_far_span_pages(sim, monkeypatch, read):
    monkeypatch.setattr(chunks, "PAGE", 2)
    run = flow(count_out).wait_for_signal("go").then(count_out).dispatch()
    sim.drain()
    queuety.signal(run, "go")
    assert read(run, 1, follow=False) == LINES[1:]


def test_the_attempt_rises_whenever_the_handler_starts_again(sim, script):
    endings = [ValueError(), queuety.RetryLater(1), queuety.Fail("no")]

    @script
    def generate(state):
        yield queuety.current().attempt
        if endings:
            raise endings.pop(0)

    run = flow(handlers.scripted).dispatch()
    assert queuety.wait_workflow(run, 60).status == "failed"
    Chunk.objects.filter(position=1).update(attempt=None)  # As release 0.1.0 stored it.
    queuety.retry_workflow(run)
    job = Job.objects.get().pk
    assert listed(run, detailed=True) == [
        StreamChunk(n, "scripted", job, n, counted) for n, counted in enumerate([1, 2, 2, 1], 1)
    ]


def test_an_unknown_id_raises_before_the_first_chunk_is_asked_for(sim):
    async def begin(id):
        return await queuety.astream(id)

    for unknown in (404_404, "x"):
        for start in (queuety.stream, async_to_sync(begin)):
            with pytest.raises(queuety.WorkflowNotFound):
                start(unknown)


def test_a_stream_that_is_partly_pruned_raises_and_skips_nothing(sim):
    run = flow(count_out).dispatch()
    sim.drain()
    Chunk.objects.filter(position=2).delete()
    with pytest.raises(queuety.WorkflowNotFound):
        listed(run)


def test_the_command_line_gives_the_chunks_so_far_with_their_origin(sim):
    run = spell_twice.dispatch("ab")
    sim.drain()
    flags = ["--no-follow", "--detailed"]
    call_command("queuety", "workflow", "stream", str(run), *flags, stdout=(out := StringIO()))
    assert out.getvalue() == "1  spell  attempt 1  a\n2  spell  attempt 1  b\n"
