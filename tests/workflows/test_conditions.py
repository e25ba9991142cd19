"""`when=` on every kind of step. `test_grid.py` pauses, cancels and retries such steps."""

from datetime import timedelta

import pytest

import queuety
from queuety.models import Job, Step, Workflow
from queuety.worker.once import work_once
from tests.support import trail
from tests.support.driving import START, claim, drain, error, flow, state, status
from tests.support.handlers import count, double, nothing, reached_three, scripted, undo
from tests.support.jobs import echo

pytestmark = pytest.mark.django_db


def total(state, outcomes):
    return {"total": sum(outcome["value"] for outcome in outcomes)}


def before():
    return flow(nothing)


KINDS = {
    "then": lambda **given: before().then(count, **given),
    "parallel": lambda **given: before().parallel([count, nothing], **given),
    "for_each": lambda **given: before().for_each("xs", double, "ys", reducer=total, **given),
    "repeat_until": lambda **given: before().repeat_until("nothing", "n", **given),
    "repeat_while": lambda **given: before().repeat_while("nothing", "absent", **given),
    "delay": lambda **given: before().delay(5, **given),
    "until": lambda **given: before().delay(until="at", **given),
    "signal": lambda **given: before().wait_for_signal("input", **given),
    "signals": lambda **given: before().wait_for_signals(["input"], **given),
    "approval": lambda **given: before().wait_for_approval(**given),
    "decision": lambda **given: before().wait_for_decision(**given),
    "input": lambda **given: before().wait_for_input(**given),
    "workflow": lambda **given: before().wait_for_workflow("other", "got", **given),
    "workflows": lambda **given: before().wait_for_workflows("others", result_key="got", **given),
    "run_workflow": lambda **given: before().run_workflow(flow(count), **given),
    "start_workflows": lambda **given: before().start_workflows("xs", flow(nothing), **given),
}


@pytest.mark.parametrize("condition", ["go", reached_three])
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_is_skipped_or_else_does_what_it_would_with_no_condition(sim, kind, condition):
    other = flow(count).dispatch()
    given = {"xs": [1, 2], "other": other, "others": [other], "at": START + timedelta(seconds=5)}
    no, yes = given | {"go": False, "n": 2}, given | {"go": True, "n": 3}
    conditional = KINDS[kind](name="it", when=condition)
    runs = [conditional.dispatch(no), conditional.dispatch(yes), KINDS[kind]().dispatch(yes)]
    for run in runs:
        queuety.submit_input(run, {"typed": 1})
        queuety.approve(run)
    sim.advance(5)
    assert list(map(status, runs)) == ["completed"] * 3
    assert (state(runs[0]), state(runs[1])) == (no, state(runs[2]))
    visits = Step.objects.filter(name="it").order_by("workflow")
    assert [visit.status for visit in visits] == ["skipped", "completed"]
    assert not Workflow.objects.filter(parent=runs[0]).exists()


def test_a_delay_and_a_timeout_begin_once_the_condition_has_held(sim):
    delayed = flow().delay(60, when=reached_three).dispatch({"n": 3})
    timed = flow().wait_for_input(timeout=60, when=reached_three).dispatch({"n": 3})
    queuety.pause_queue("default")
    sim.advance(100)
    assert "paused" in queuety.workflow_status(delayed).reason
    queuety.resume_queue("default")
    sim.advance(59)
    assert (status(delayed), status(timed)) == ("running", "waiting_for_signal")
    sim.advance(1)
    assert (status(delayed), status(timed)) == ("completed", "failed")


def test_a_condition_that_has_held_is_not_asked_again_when_its_step_is_retried(script):
    script(lambda state: True)
    run = flow().for_each("xs", double, reducer=total, when=scripted).dispatch()
    drain()
    assert "no key 'xs'" in error(run)
    queuety.retry_workflow(run)
    drain()
    assert ("no key 'xs'" in error(run), len(trail.steps())) == (True, 1)


def test_a_condition_that_fails_is_retried_although_its_step_has_no_jobs(script):
    script(lambda state: "yes")
    run = flow().run_workflow(flow(count), when=scripted).dispatch()
    drain()
    assert "must return a bool" in error(run)
    script(lambda state: True)
    queuety.retry_workflow(run)
    drain()
    assert state(run) == {"n": 1}


def test_each_round_of_a_loop_asks_the_condition_again(script):
    script(lambda state: state["n"] == 1)
    built = flow(count).parallel([nothing], when=scripted).repeat_until("count", reached_three)
    built.dispatch()
    drain()
    visits = Step.objects.filter(name="parallel")
    assert [visit.status for visit in visits] == ["completed", "skipped", "skipped"]


def test_a_skipped_step_is_not_undone():
    built = flow().parallel([count], when=reached_three).compensate_with(undo).wait_for_input()
    runs = built.dispatch_many([{"n": 0}, {"n": 3}])
    drain()
    for run in runs:
        queuety.cancel_workflow(run)
    drain()
    assert [len(trail.read("undo", run)) for run in runs] == [0, 1]


def test_a_step_takes_no_answer_by_name_until_its_condition_has_held():
    run = flow().wait_for_approval(name="gate", when=reached_three).dispatch({"n": 3})
    with pytest.raises(queuety.InvalidTransition, match="not waiting for an answer"):
        queuety.approve(run, step="gate")
    drain()
    queuety.approve(run, step="gate")
    assert status(run) == "completed"


def test_an_early_answer_counts_for_the_step_that_took_it_and_not_for_a_skipped_one():
    built = before().wait_for_approval(when="never").wait_for_approval(name="gate")
    run = built.repeat_until("gate", "never").dispatch()
    queuety.approve(run)
    drain()
    with pytest.raises(queuety.InvalidTransition, match="could be a repeat"):
        queuety.approve(run, step="gate")


def test_a_chain_skips_a_call_or_a_handler():
    chain = queuety.chain([echo.call(1)]).then(echo.call(2), when="absent")
    chain = chain.then(echo.call(3), when="echo").then(count, when="absent")
    run = chain.then(echo.call(4), when=has_third).dispatch()
    drain()
    assert state(run) == {"echo": 1, "echo_3": 3, "echo_4": 4}


def has_third(state):
    return "echo_3" in state


def test_an_upgrade_asks_a_changed_condition_but_does_not_skip_a_step_under_way():
    asking = flow().wait_for_input(when=has_third).dispatch({"n": 3})
    waiting = flow().wait_for_input().dispatch({"n": 0})
    for run in (asking, waiting):
        flow().wait_for_input(when=reached_three).upgrade(run)
    drain()
    assert (status(asking), status(waiting)) == ("waiting_for_signal",) * 2


def test_a_call_whose_condition_an_earlier_release_has_run_goes_on():
    run = flow().then(count, when=reached_three).compensate_with(undo).dispatch({"n": 3})
    work_once()
    assert Workflow.objects.exclude(memo=None).update(memo=None) == 1
    drain()
    assert (state(run), Step.objects.get().undo_state) == ({"n": 4}, '{"n":4}')


def test_a_condition_has_the_queue_of_its_step():
    flow().parallel([count], when=reached_three, queue="mail").dispatch()
    flow().delay(1, when=reached_three).on_queue("slow").dispatch()
    assert [each.job.queue for each in claim()] == ["mail", "slow"]
    assert Job.objects.count() == 2


@pytest.mark.any_database
def test_the_timeline_tells_a_condition_from_its_step_and_its_reducer(sim):
    def shown(kind, state):
        run = KINDS[kind](name="it", when=reached_three).dispatch(state)
        sim.drain()
        entries = [each for each in queuety.workflow_timeline(run) if each.step_name == "it"]
        return [(each.kind, each.name, each.status) for each in entries]

    condition, attempt = ("attempt", "condition", "completed"), ("attempt", "it", "completed")
    assert shown("approval", {"n": 2}) == [condition, ("wait", "it", "skipped")]
    assert sorted(shown("for_each", {"n": 3, "xs": [1]}))[:-1] == [condition, attempt, attempt]
