"""`continue_as_new` and `set_state`."""

from datetime import timedelta

import pytest

import queuety
from queuety import codec, durable
from queuety.models import IdempotencyKey, Job, LogEvent, Step, Workflow
from queuety.reports.deploy import DeployCheck
from queuety.worker.functions.cache import cache
from queuety.workflows import functions as rules
from tests.support import functions, trail
from tests.support.driving import HOUR, START, error, prune, state, status
from tests.support.functions import calls, double, fragile, note, scripted


@pytest.fixture
def counter(start):
    """A run that adds up the signals called "add", and continues as new after each."""

    @start
    async def run(total):
        durable.compensate(note.call(f"undo {total}"))
        await note.call(total)
        if (more := await durable.wait_for_signal("add")) is None:
            return total
        durable.set_state(last=more)
        return await durable.continue_as_new("run", (total or 0) + more)

    return run


def add(sim, run, *numbers):
    for number in numbers:
        queuety.signal(run, "add", number)
    sim.drain()


def test_a_run_keeps_its_id_and_unread_signals_and_shows_its_new_arguments(counter, sim):
    add(sim, counter, 1, 2, 3)
    assert state(counter) == {"body": "run", "value": 6, "last": 3}
    add(sim, counter, None)
    assert (state(counter)["result"], calls()) == (6, [None, 1, 3, 6])


def test_only_the_compensations_since_it_continued_are_run(counter, sim):
    add(sim, counter, 1, 2)
    queuety.cancel_workflow(counter)
    sim.drain()
    assert calls() == [None, 1, 3, "undo 3"]


def test_time_goes_on_and_patches_and_random_values_begin_afresh(start, sim):
    @start
    async def run(_):
        await durable.sleep(HOUR)
        await note.call([str(durable.uuid()), (durable.now() - START) / HOUR, False])
        await durable.continue_as_new("run")

    async def patched(_):
        is_new = durable.patched("new")
        await durable.sleep(HOUR)
        await note.call([str(durable.uuid()), (durable.now() - START) / HOUR, is_new])
        await durable.continue_as_new("run")

    functions.bodies["run"] = patched
    sim.advance(hours=3)
    assert [each[1:] for each in calls()] == [[1, False], [2, True], [3, True]]
    assert len({each[0] for each in calls()}) == 3


def test_a_copy_in_another_process_does_not_go_on_past_the_continuing(start, sim, monkeypatch):
    monkeypatch.setattr("queuety.worker.functions.running.SHORT_HISTORY", 0)

    @start
    async def run(value):
        await note.call([value, await durable.wait_for_signal("add")])
        await durable.continue_as_new("run", "new")
        await note.call("unreachable")

    stale = cache.take(run)
    add(sim, run, 1)
    cache.put(run, stale.execution, stale.visit)
    add(sim, run, 2)
    assert calls() == [[None, 1], ["new", 2]]


def test_the_limit_of_steps_counts_from_where_it_continued(counter, sim, monkeypatch):
    monkeypatch.setattr(rules, "MAX_STEPS", 5)
    add(sim, counter, *range(5), None)
    assert state(counter)["result"] == 10


def test_a_rewind_a_fork_an_import_and_a_deploy_check_begin_where_it_continued(counter, sim):
    add(sim, counter, 1, 2)
    assert DeployCheck().problems == []
    scripted.upgrade(counter)
    forks = [queuety.fork_workflow(counter), queuety.fork_workflow(counter, 0, {"value": 10})]
    imported = queuety.replay_workflow(queuety.export_workflow(counter))
    queuety.resume_workflow(imported)
    queuety.rewind_workflow(counter, "scripted")
    with pytest.raises(queuety.InvalidValue, match="has not got past"):
        queuety.rewind_workflow(counter, "wait_for_add")
    for run in (runs := [counter, imported, *forks]):
        add(sim, run, 4, None)
    assert [state(run)["result"] for run in runs] == [7, 7, 7, 14]
    assert calls(counter) == [None, 1, 3, 3, 7]


def test_a_retry_goes_on_from_the_failed_step_of_the_latest_pass(start, sim):
    @start
    async def run(value):
        if not value:
            await durable.continue_as_new("run", "second")
        try:
            return await fragile.call(value)
        finally:
            await note.call("tidied")

    (trail.folder() / "mended").touch()
    queuety.retry_workflow(run)
    sim.drain()
    assert (state(run)["result"], calls()) == ("second", ["second", "tidied"] * 2)


def test_retention_bounds_the_history_of_a_run_that_never_ends(counter, sim, settings):
    settings.QUEUETY = {"RETENTION": {"completed": timedelta(days=1)}}
    sizes = []
    for _ in range(6):
        sim.advance(hours=13)
        add(sim, counter, 1)
        sizes.append([model.objects.count() for model in (Step, Job, LogEvent)])
    assert sizes[3] == sizes[5]
    add(sim, counter, None)
    assert state(counter)["result"] == 6


def test_retention_deletes_the_children_and_signal_keys_of_earlier_passes(start, sim, settings):
    settings.QUEUETY = {"RETENTION": {"completed": timedelta(days=1), "events": timedelta(days=2)}}

    @start
    async def run(total):
        await double.call(1)
        await durable.continue_as_new("run", (total or 0) + await durable.wait_for_signal("add"))

    for day in range(6):
        sim.advance(hours=25)
        for key in (day, max(0, day - 1)):
            queuety.signal(run, "add", 1, idempotency_key=key)
        sim.drain()
    assert state(run)["value"] == 6
    assert sorted(IdempotencyKey.objects.values_list("text", flat=True)) == ["4", "5"]
    sim.advance(days=9)
    prune()
    assert Workflow.objects.filter(name="double").count() == 1


def test_arguments_that_do_not_fit_fail_the_run(start):
    @start
    async def run(_):
        await durable.continue_as_new(plan="pro")

    assert "plan" in error(run) or "body" in error(run)


def test_a_value_with_the_name_of_an_argument_does_not_change_the_replay(start, sim):
    @start
    async def run(value):
        await note.call(value)
        durable.set_state(value="shown", seen=1)
        await durable.wait_for_signal("add")
        return value

    assert state(run) == {"body": "run", "value": "shown", "seen": 1}
    assert DeployCheck().problems == []
    fork = queuety.fork_workflow(run)
    add(sim, run, None), add(sim, fork, None)
    assert state(run) == state(fork) == {"body": "run", "value": "shown", "seen": 1, "result": None}
    queuety.rewind_workflow(run, "scripted")
    assert state(run) == {"body": "run", "value": None}


@pytest.fixture
def upgraded(start, sim):
    """A run whose first pass set a plan and a token, and whose second has set a phase twice."""

    @start
    async def run(value):
        if not value:
            durable.set_state(plan="pro", _token="private")
            await note.call()
            await durable.continue_as_new("run", 1)
        for phase in "ab":
            durable.set_state(phase=phase)
            await durable.sleep(HOUR)
        await durable.wait_for_signal("add")

    sim.advance(hours=3)
    return run


def test_an_earlier_state_has_what_had_been_set_by_then(upgraded):
    imported = queuety.replay_workflow(queuety.export_workflow(upgraded, include_private=True))
    for run in (upgraded, imported, queuety.fork_workflow(upgraded)):
        start, *later = (queuety.workflow_state_at(run, step) for step in ("scripted", 0, 1))
        assert start == {"body": "run", "value": 1, "plan": "pro"}
        assert later == [start | {"phase": "a"}, start | {"phase": "b"}]


def test_a_rewind_and_a_fork_keep_what_earlier_passes_set(upgraded, sim):
    fork = queuety.fork_workflow(upgraded, "scripted", {"value": 2})
    queuety.rewind_workflow(upgraded, "scripted")
    sim.drain()
    kept = {"body": "run", "plan": "pro", "_token": "private", "phase": "a"}
    stored = [codec.decode(run.whole_state) for run in Workflow.objects.order_by("id")]
    assert (stored, status(fork)) == ([kept | {"value": 1}, kept | {"value": 2}], "running")


def test_a_private_value_that_was_set_is_in_no_output_or_export(upgraded):
    assert "private'" not in str([step.output for step in Step.objects.all()])
    assert '"private' not in str(queuety.export_workflow(upgraded))
    assert '"private' in str(queuety.export_workflow(upgraded, include_private=True))


def test_what_is_set_before_a_failure_is_kept_for_the_hooks(start):
    @start
    async def run(_):
        durable.set_state(reason="declined")
        raise queuety.Fail("No")

    assert (status(run), state(run)["reason"]) == ("failed", "declined")
    assert "declined" in Job.objects.get(role="on_failure").payload


def test_a_state_that_is_too_large_fails_the_run(start, settings):
    settings.QUEUETY = {"MAX_STATE_BYTES": 1000}

    @start
    async def run(_):
        durable.set_state(a="x" * 600)
        await note.call()
        durable.set_state(b="x" * 600)
        await note.call()

    assert "MAX_STATE_BYTES" in error(run)
    assert ("b" in state(run), len(calls())) == (False, 1)
