import random

import pytest

import queuety
from tests.support import handlers, trail
from tests.support.driving import START, flow, state


def test_the_timeline_has_every_event_attempt_and_wait_in_order(sim):
    built = flow(handlers.explode_until_mended).delay(60).wait_for_input().then(handlers.count)
    run = built.dispatch({"_hidden": 1})
    sim.drain()
    trail.open_gate("mended")
    sim.advance(100)
    assert queuety.workflow_timeline(run)[-1].finished_at is None
    queuety.submit_input(run, 5)
    sim.drain()
    entries = queuety.workflow_timeline(run)
    times = [[(at - START).seconds for at in (e.started_at, e.finished_at)] for e in entries]
    assert [(e.kind, e.name, e.status, *at) for e, at in zip(entries, times, strict=True)] == [
        ("event", "workflow_started", None, 0, 0),
        ("attempt", "explode_until_mended", "failed", 0, 0),
        ("attempt", "explode_until_mended", "completed", 2, 2),
        ("step", "explode_until_mended", "completed", 0, 2),
        ("wait", "delay", "completed", 2, 62),
        ("event", "signal_received", None, 100, 100),
        ("wait", "wait_for_input", "completed", 62, 100),
        ("attempt", "count", "completed", 100, 100),
        ("step", "count", "completed", 100, 100),
        ("event", "workflow_completed", None, 100, 100),
    ]
    assert (entries[1].error, entries[2].attempt) == ("ValueError: boom", 2)
    assert "in explode_until_mended" in entries[1].traceback
    assert [e.output for e in entries if e.output] == [{"n": 1}, {"input": 5}, {"n": 2}]


def test_the_state_after_a_step_is_that_of_its_latest_visit(sim):
    built = flow(handlers.count).repeat_while("count", "n", max_iterations=3).then(handlers.nothing)
    run = built.dispatch({"given": 1, "_hidden": 1})
    sim.drain()
    assert queuety.workflow_state_at(run, "count") == {"given": 1, "n": 3}
    assert queuety.workflow_state_at(run, 0) == {"given": 1, "n": 3}
    for step, message in [("nothing", "not got past"), ("other", "no step"), (-1, "no step")]:
        with pytest.raises(queuety.InvalidValue, match=message):
            queuety.workflow_state_at(run, step)


@pytest.mark.parametrize(
    "function", [queuety.workflow_timeline, lambda i: queuety.workflow_state_at(i, 0)]
)
def test_an_unknown_workflow_has_no_history(db, function):
    with pytest.raises(queuety.WorkflowNotFound):
        function(404_404)


@pytest.mark.parametrize("seed", range(6))
def test_a_derived_state_is_the_one_that_the_next_step_saw(sim, script, seed):
    choose, seen = random.Random(seed), {}

    @script
    def record(state):
        seen[queuety.current().step_name] = {k: v for k, v in state.items() if k[0] != "_"}
        return {key: choose.random() for key in choose.sample(["a", "b", "c", "$d", "_e"], 2)}

    built = queuety.workflow("w")
    for n in range(8):
        built = built.then(handlers.scripted, f"step {n}", when=choose.choice([None, None, "a"]))
        built = built.delay(1) if choose.random() < 0.3 else built
    built = built.prune_state_after(seed) if seed % 3 else built
    run = built.dispatch({"b": 0, "given": 1})
    sim.advance(60)
    names = list(built.draft.positions)
    for name in filter(names.index, seen):
        assert queuety.workflow_state_at(run, names.index(name) - 1) == seen[name]
    assert queuety.workflow_state_at(run, names[-1]) == state(run)


def test_progress_in_a_tight_loop_is_saved_seldom(sim, script, django_assert_max_num_queries):
    @script
    def count_up(state):
        with django_assert_max_num_queries(10):
            for n in range(10_000):
                queuety.current().progress(n)
        with pytest.raises(queuety.InvalidValue):
            queuety.current().progress(float("nan"))
        return {"ok": True}

    run = flow(handlers.scripted).dispatch()
    sim.drain()
    assert state(run) == {"ok": True}
