"""A step on a large state writes what it has changed, and every reader sees the whole state."""

import json
import random

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

import queuety
from queuety.models import Workflow
from tests.support.driving import drain, flow
from tests.support.handlers import scripted

ROWS = [{"id": n, "text": "x" * 80} for n in range(1000)]


def test_a_step_does_not_write_the_part_of_a_large_state_that_it_keeps(sim, script):
    script(lambda state: {"id": state["id"] + 1})
    run = flow(scripted, scripted, scripted).dispatch({"id": 0, "rows": ROWS})
    with CaptureQueriesContext(connection) as queries:
        drain()
    assert max(len(query["sql"]) for query in queries) < 10_000
    assert queuety.workflow_status(run).state == {"id": 3, "rows": ROWS}


def test_each_handler_gets_its_own_copy_of_a_large_state(sim, script):
    script(lambda state: {"left": len(state["rows"]), "last": state["rows"].pop()["id"]})
    run = flow(scripted, scripted).dispatch({"rows": ROWS})
    drain()
    assert Workflow.objects.get(pk=run).state == {"rows": ROWS, "left": 1000, "last": 999}


def test_a_state_shrinks_when_its_large_value_is_replaced(sim, script):
    script(lambda state: {"rows": None} if "seen" in state else {"seen": True})
    flow(scripted, scripted).dispatch({"rows": ROWS})
    drain()
    assert Workflow.objects.get().whole_state == '{"rows":null,"seen":true}'


def test_a_budget_counts_a_replaced_value_only_once(sim, script):
    state = {"rows": ROWS, "note": "a" * 1000}
    size = len(json.dumps(state, separators=(",", ":")))
    script(lambda state: {"note": "b" * 1000} if "a" in state["note"] else {"more": 1})
    run = flow(scripted, scripted).max_state_bytes(size).dispatch(state)
    drain()
    found = queuety.workflow_status(run)
    assert found.state["note"] == "b" * 1000
    assert f"{size + 9:,} bytes is more than max_state_bytes" in found.error_message


@pytest.mark.parametrize("seed", range(3))
def test_any_outputs_give_the_state_that_updating_a_dict_would(sim, script, seed):
    chance = random.Random(seed)
    expected = {"$a": "x" * 40_000, "b": {"c": 1}}

    def step(state):
        assert [*state.items()] == [*expected.items()]
        keys = chance.sample(["$a", "b", "c", "_d", "é", "e", "f"], chance.randrange(3))
        output = {key: "y" * chance.choice([0, 5, 50, 3000, 40_000]) for key in keys}
        expected.update(output)
        return output

    script(step)
    run = flow(*[scripted] * 25).max_attempts(1).wait_for_input().dispatch(expected)
    drain()
    row = Workflow.objects.get()
    assert (row.status, row.state_size) == ("waiting_for_signal", len(row.whole_state))
    copy = queuety.replay_workflow(queuety.export_workflow(run, include_private=True))
    for each in (run, copy):
        assert queuety.workflow_status(each).state == queuety.codec.public(expected)
