"""`allow_failures` as a count or a fraction."""

import pytest

import queuety
from queuety.workflows.steps.failure_limit import FailureLimit
from tests.support import trail
from tests.support.driving import drain, error, flow, state, status
from tests.support.functions import calls, fragile, note

pytestmark = pytest.mark.django_db


def check(state, item, index):
    return note(item) if item else fragile(item)


def run_items(items, allowed):
    options = {"allow_failures": allowed, "max_parallel": 1, "max_attempts": 1}
    return flow().for_each("xs", check, "results", **options).dispatch({"xs": items})


def run_batch(items, allowed):
    every = [(note if item else fragile).call(item) for item in items]
    return queuety.batch(every, allow_failures=allowed, max_parallel=1).dispatch()


@pytest.mark.parametrize("start", [run_items, run_batch])
@pytest.mark.parametrize("allowed", [2, 0.5])
def test_the_step_fails_at_the_first_failure_past_its_limit(sim, start, allowed):
    within, past, last = (
        start(items, allowed) for items in ([0, 1, 0, 2, 3], [0, 0, 0, 1, 2], [1, 2, 0, 0, 0])
    )
    sim.drain()
    assert state(within)["results"] == [None, 1, None, 2, 3]
    assert calls(past) == [0, 0, 0]
    for run in (past, last):
        assert error(run).startswith("ValueError: no 0")
        assert error(run).endswith("(allow_failures permits only 2 of 5 to fail)")
    trail.open_gate("mended")
    queuety.retry_workflow(past)
    sim.drain()
    assert state(past)["results"] == [0, 0, 0, 1, 2]


def test_one_means_one_item_and_not_all_of_them():
    runs = [run_items([0, 0], allowed) for allowed in (1, 1.0, True, 0, 0.0, 0.4)]
    drain()
    assert [status(run) == "completed" for run in runs] == [False, True, True, False, False, False]


@pytest.mark.any_database
def test_a_fraction_is_rounded_down_exactly():
    assert [FailureLimit.of(n / 100).most(100) for n in range(1, 101)] == list(range(1, 101))
    assert [FailureLimit.of(0.01).most(total) for total in (0, 99, 100, 199)] == [0, 0, 1, 1]


@pytest.mark.any_database
@pytest.mark.parametrize("given", [-1, 1.5, -0.1, float("nan"), "1%", None, [1]])
@pytest.mark.parametrize("start", [run_items, run_batch])
def test_any_other_value_is_refused(start, given):
    with pytest.raises(queuety.InvalidDefinition, match="a count such as 5, or a fraction"):
        start([1], given)
