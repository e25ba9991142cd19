import pytest

import queuety
from queuety import durable
from queuety.jobs.lifecycle import Ending
from queuety.models import Job, Workflow
from queuety.workflows.steps import fan_out
from tests.support import functions, trail
from tests.support.driving import HOUR, claim, error, finish, once, state, status
from tests.support.functions import brittle, calls, double, fragile, note, other, patient


def children(run):
    return [each.status for each in Workflow.objects.filter(parent=run).order_by("id")]


@pytest.mark.parametrize("most", [None, 1, 3])
def test_jobs_and_children_give_their_results_in_order(start, monkeypatch, most):
    monkeypatch.setattr(fan_out, "WINDOW", 5)
    monkeypatch.setattr(fan_out, "PAGE_ITEMS", 4)
    kinds = [note, double, other.using(priority=5)] * 6

    @start
    async def run(_):
        assert await durable.gather([]) == []
        return await durable.gather((f.call(n) for n, f in enumerate(kinds)), max_parallel=most)

    assert state(run)["result"] == [2 * n if n % 3 == 1 else n for n in range(18)]
    assert sorted(calls()) == list(range(18))


def test_failures_can_be_returned(start):
    @start
    async def run(_):
        every = [fragile.call(1), note.call(2), brittle.call(3), double.call(4)]
        found = await durable.gather(every, return_exceptions=True)
        return [getattr(each, "message", each) for each in found]

    assert state(run)["result"] == ["no 1", 2, "no 3", 8]


def test_a_failure_stops_the_rest_and_a_retry_runs_only_what_is_missing(sim, start):
    @start
    async def run(_):
        every = [note.call(1), double.call(2), brittle.call(3), fragile.call(4), note.call(5)]
        return await durable.gather(every, max_parallel=1)

    assert (error(run).endswith("ValueError: no 3"), calls()) == (True, [1, 2, "3 began", 3])
    trail.open_gate("mended")
    queuety.retry_workflow(run)
    sim.drain()
    assert (state(run)["result"], calls()[4:]) == ([1, 4, 3, 4, 5], [3, 4, 5])


def test_a_caught_failure_waits_for_the_children_that_have_started(sim, start):
    @start
    async def run(_):
        try:
            await durable.gather([patient.call(1), fragile.call(2), note.call(3)], max_parallel=2)
        except durable.StepFailed as failure:
            return [failure.error_type, await durable.gather([note.call(4)])]

    assert status(run) == "running"
    queuety.signal(run + 1, "go")
    sim.drain()
    assert (state(run)["result"], sorted(calls())) == (["ValueError", [4]], [1, 2, 4])


def test_an_item_that_finishes_after_another_has_failed_is_not_run_again(sim, write):
    @write
    async def body(_):
        return await durable.gather([fragile.call(1), note.call(2)])

    run = functions.scripted.dispatch(body)
    once()
    first, second = claim()
    finish(first, Ending.FAILED_FOR_GOOD)
    finish(second)
    sim.drain()
    trail.open_gate("mended")
    queuety.retry_workflow(run)
    sim.drain()
    assert (state(run)["result"], calls()) == ([1, {}], [1])


@pytest.fixture
def waiting(start):
    @start
    async def run(_):
        return await durable.gather(map(patient.call, "abc"), max_parallel=2)

    return run


def test_children_are_paused_and_resumed_with_their_parent(sim, waiting):
    queuety.pause_workflow(waiting)
    assert children(waiting) == ["paused"] * 2
    queuety.resume_workflow(waiting)
    for child in range(1, 4):
        queuety.signal(waiting + child, "go", child)
        sim.drain()
    assert state(waiting)["result"] == [1, 2, 3]


def test_children_are_cancelled_and_undone_before_their_parents_hook(sim, waiting):
    queuety.cancel_workflow(waiting)
    sim.drain()
    assert children(waiting) == ["cancelled"] * 2
    assert [entry.what for entry in trail.read()] == ["call"] * 4 + ["alert"]
    assert not Job.objects.filter(finished_at=None).exists()


def test_a_retry_after_the_deadline_replaces_the_children_that_it_cancelled(sim, waiting):
    queuety.signal(waiting + 1, "go", "a")
    queuety.extend_deadline(waiting, 60)
    sim.advance(hours=1)
    assert children(waiting) == ["completed", "cancelled", "cancelled"]
    queuety.retry_workflow(waiting, extend_deadline=HOUR)
    sim.drain()
    for child, value in [(4, "b"), (5, "c")]:
        queuety.signal(waiting + child, "go", value)
    sim.drain()
    assert state(waiting)["result"] == ["a", "b", "c"]
    assert sorted(calls()) == ["a", "b", "b", "c", "c", "undo b", "undo c"]


def test_arguments_are_those_at_the_time_of_the_call(start):
    @start
    async def run(_):
        shared, every = [], []
        for number in range(3):
            shared.append(number)
            every += [note.call(shared), double.call(shared)]
        return await durable.gather(every)

    assert state(run)["result"][:4] == [[0], [0, 0], [0, 1], [0, 1, 0, 1]]


@pytest.mark.parametrize("ending", [Ending.SUCCEEDED, Ending.FAILED, Ending.FAILED_FOR_GOOD])
def test_a_failure_is_raised_only_once_the_running_jobs_have_ended(sim, write, ending):
    @write
    async def body(_):
        try:
            await durable.gather([fragile.call(1), note.call(2)])
        finally:
            await note.call("clean up")

    run = functions.scripted.dispatch(body)
    once()
    first, second = claim()
    finish(first, Ending.FAILED_FOR_GOOD)
    sim.drain()
    assert calls() == []
    finish(second, ending)
    sim.drain()
    assert (status(run), calls()) == ("failed", ["clean up"])


@pytest.mark.parametrize("failing", [fragile, brittle])
@pytest.mark.parametrize("allowed", [1, 0.4])
def test_failures_are_returned_up_to_a_limit_and_one_more_is_raised(sim, start, failing, allowed):
    @start
    async def run(_):
        options = {"allow_failures": allowed, "max_parallel": 1}
        first = await durable.gather([failing.call(1), note.call(2), note.call(3)], **options)
        assert [getattr(each, "message", each) for each in first] == ["no 1", 2, 3]
        second = await durable.gather([failing.call(4), failing.call(5), note.call(6)], **options)
        return second[1:]

    assert "ValueError: no 5" in error(run)
    assert error(run).endswith("(allow_failures permits only 1 of 3 to fail)")
    assert 6 not in calls()
    trail.open_gate("mended")
    queuety.retry_workflow(run)
    sim.drain()
    assert state(run)["result"] == [5, 6]
