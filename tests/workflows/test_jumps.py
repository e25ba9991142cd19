"""Jumps, conditions, loops, budgets and pruning."""

from decimal import Decimal

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

import queuety
from queuety import codec
from queuety.models import Job, Step, Workflow
from tests.support import trail
from tests.support.driving import drain, error, flow, once, state, status
from tests.support.handlers import count, double, nothing, reached_three, scripted, undo

pytestmark = pytest.mark.django_db


async def below_three(state):
    return state["n"] < 3


def visits():
    return list(Step.objects.values_list("name", "status"))


@pytest.mark.parametrize(
    ("target", "steps"),
    [("count_2", ["count_2"]), (queuety.END, []), (None, ["count", "count_2"])],
)
def test_a_step_jumps_and_the_key_is_not_stored(script, target, steps):
    script(lambda state: {"_next_step": target, "kept": 1})
    run = flow(scripted, count, count).dispatch()
    drain()
    assert (status(run), trail.steps()[1:], state(run)["kept"]) == ("completed", steps, 1)
    assert (
        "_next_step"
        not in Workflow.objects.get().encoded_state + Step.objects.first().encoded_output
    )


@pytest.mark.parametrize("target", ["nowhere", 1, ["count"]])
def test_an_unknown_next_step_fails_at_once_naming_it(script, target):
    script(lambda state: {"_next_step": target, "lost": 1})
    run = flow(scripted, count, backoff=0).dispatch()
    drain()
    assert error(run).startswith(f"_next_step is {target!r}, and there is no step of that name.")
    assert (state(run), trail.steps()) == ({}, ["scripted"])
    script(lambda state: None)
    queuety.retry_workflow(run)
    drain()
    assert status(run) == "completed"


def saga():
    return flow(count).compensate_with(undo).compensate_on_failure()


def test_an_unknown_next_step_undoes_neither_its_run_nor_the_parents(script):
    script(lambda state: {"_next_step": "nowhere"})
    run = saga().run_workflow(saga().run_workflow(saga().then(scripted))).dispatch()
    drain()
    assert (status(run), trail.read("undo")) == ("failed", [])
    script(lambda state: "not a dict")
    queuety.retry_workflow(run)
    drain()
    assert len(trail.read("undo")) == 3


def test_a_handlers_error_is_compensated_whatever_its_text(script):
    @script
    def fail(state):
        raise queuety.Fail("_next_step is 'x', and there is no step of that name")

    saga().then(scripted).dispatch()
    drain()
    assert len(trail.read("undo")) == 1


@pytest.mark.parametrize(
    ("given", "runs"), [({}, False), ({"go": Decimal(0)}, False), ({"go": [0]}, True)]
)
def test_a_key_as_a_condition_costs_no_job(given, runs):
    flow().then(count, when="go").dispatch(given)
    drain()
    assert (visits(), Job.objects.count()) == (
        [("count", "completed" if runs else "skipped")],
        runs,
    )


@pytest.mark.parametrize("condition", [reached_three, f"{__name__}.reached_three"])
@pytest.mark.parametrize(("n", "after"), [(2, 2), (3, 4)])
def test_a_handler_as_a_condition(condition, n, after):
    run = flow().then(count, when=condition).dispatch({"n": n})
    drain()
    assert (status(run), state(run)) == ("completed", {"n": after})


def test_a_condition_must_return_a_bool():
    run = flow().then(count, when=nothing).dispatch()
    drain()
    assert "A condition must return a bool, not NoneType" in error(run)


@pytest.mark.parametrize(
    ("method", "condition"), [("repeat_until", reached_three), ("repeat_while", below_three)]
)
def test_a_loop_goes_round_until_it_is_done(method, condition):
    run = (
        getattr(flow(count), method)("count", condition, max_iterations=3).then(nothing).dispatch()
    )
    drain()
    assert (status(run), state(run)) == ("completed", {"n": 3})


def test_past_max_iterations_the_workflow_fails_and_a_retry_gets_as_many_again():
    run = flow(count).repeat_until("count", "done", max_iterations=4).dispatch()
    for rounds in (4, 7):
        drain()
        assert ("max_iterations=4" in error(run), state(run)) == (True, {"n": rounds})
        queuety.retry_workflow(run)


def test_an_inner_loop_counts_afresh_in_each_round_of_the_outer(script):
    script(
        lambda state: {"n": state["n"] + 1, "inner": state["n"] % 2 == 0, "outer": state["n"] < 5}
    )
    built = (
        flow(nothing, scripted)
        .repeat_while("scripted", "inner", 2)
        .repeat_while("nothing", "outer", 3)
    )
    run = built.dispatch({"n": 0})
    drain()
    assert (status(run), state(run)["n"]) == ("completed", 6)


def test_joins_and_signals_of_earlier_rounds_do_not_count():
    built = flow(count).for_each("xs", double, "ys").wait_for_signals(["a", "b"])
    run = built.repeat_until("count", reached_three).dispatch({"xs": [1, 2]})
    for round in (1, 2, 3):
        for name in "ab":
            drain()
            assert (status(run), state(run)["n"]) == ("waiting_for_signal", round)
            queuety.signal(run, name)
    drain()
    assert (status(run), len(trail.read("item"))) == ("completed", 6)


def test_a_loop_in_which_nothing_can_change_fails():
    run = flow().then(count, when="never").repeat_until("count", "never").dispatch()
    assert "loops without ever running a handler" in error(run)


def test_a_late_round_takes_the_statements_of_an_early_one():
    flow(nothing).repeat_until("nothing", "never").dispatch()
    counts = []
    for _ in range(30):
        with CaptureQueriesContext(connection) as queries:
            once()
        counts.append(len(queries))
    assert counts[2] == counts[-1]


@pytest.mark.parametrize(
    ("built", "said"),
    [
        (flow(count, count, count).max_transitions(2), "max_transitions(2)"),
        (flow().for_each("xs", double).max_for_each_items(2), "max_for_each_items(2)"),
        (flow(count).max_state_bytes(15), "max_state_bytes(15)"),
        (flow(nothing).max_state_bytes(5), "max_state_bytes(5)"),
        (
            flow().start_workflows("xs", flow(nothing)).max_started_workflows(2),
            "max_started_workflows(2)",
        ),
        (
            flow()
            .run_workflow(flow(nothing))
            .start_workflows("xs", flow(nothing))
            .max_started_workflows(3),
            "max_started_workflows(3)",
        ),
    ],
)
def test_passing_a_budget_fails_the_workflow_naming_it(built, said):
    run = built.dispatch({"xs": [1, 2, 3]})
    drain()
    assert said in error(run)
    assert Workflow.objects.count() <= 2


def test_a_budget_that_is_just_met_is_no_failure():
    built = flow().for_each("xs", double).start_workflows("xs", flow(nothing)).max_transitions(2)
    run = (
        built.max_for_each_items(1)
        .max_started_workflows(1)
        .max_state_bytes(10)
        .dispatch({"xs": [1]})
    )
    drain()
    assert status(run) == "completed"


def test_pruning_keeps_the_payload_and_the_latest_outputs(script, clock):
    script(lambda state: {queuety.current().step_name: 1, "_" + queuety.current().step_name: 1})
    built = (
        flow()
        .then(scripted, "a")
        .then(scripted, "b")
        .delay(1)
        .then(scripted, "c")
        .then(count, when="no")
    )
    built.prune_state_after(2).dispatch({"given": 1})
    drain()
    clock.tick(1)
    drain()
    assert codec.keys(Workflow.objects.get().encoded_state) == ["given", "b", "_b", "c", "_c"]


def test_max_iterations_bounds_loops_that_overlap(script):
    script(lambda state: {"n": state["n"] + 1, "even": state["n"] % 2 == 1})
    built = (
        flow(nothing, scripted).repeat_until("nothing", "even").repeat_until("scripted", "never", 2)
    )
    run = built.max_transitions(100).dispatch({"n": 0})
    drain()
    assert "max_iterations=2" in error(run)


def test_a_retry_does_not_get_round_a_budget():
    run = flow(nothing).max_state_bytes(5).dispatch({"xs": [1, 2, 3]})
    queuety.retry_workflow(run)
    assert "max_state_bytes(5)" in error(run)
