"""The jumps that a run has taken, in `workflow graph` and the admin."""

import pytest

import queuety
from tests.admin.pages import page
from tests.deploys.checking import report
from tests.support.driving import flow
from tests.support.handlers import count, nothing, reached_three, scripted
from tests.support.machines import ticket


def arrows(run):
    lines = report("workflow", "graph", run)["mermaid"].splitlines()
    return [line.strip() for line in lines if "> " in line and line.split()[1] != "-->"]


@pytest.mark.parametrize(("target", "node"), [("input", "s2"), (queuety.END, "done")])
def test_a_handlers_jump_is_drawn_once_it_is_taken_and_after_a_rewind(sim, script, target, node):
    script(lambda state: {"_next_step": target})
    run = flow(scripted, nothing).wait_for_input(name="input").dispatch()
    assert arrows(run) == []
    sim.drain()
    assert arrows(run) == [f's0 == "jumped, once" ==> {node}']
    queuety.rewind_workflow(run, "scripted")
    assert arrows(run) == [f's0 == "jumped, once" ==> {node}']


def test_a_loop_and_a_timeout_are_thick_only_once_they_are_taken(sim):
    built = flow(count).repeat_until("count", reached_three)
    run = (
        built.wait_for_input(timeout=60, on_timeout="nothing").then(count).then(nothing).dispatch()
    )
    assert arrows(run) == ["s1 -. again .-> s0", "s2 -. timeout .-> s4"]
    sim.advance(60)
    assert arrows(run) == ['s1 == "again, 2 times" ==> s0', 's2 == "timeout, once" ==> s4']


def test_a_skip_a_retry_and_a_rewind_are_not_jumps(sim, script):
    script(lambda state: "not a dict")
    run = flow(count).then(count, when="never").then(scripted).then(nothing).dispatch()
    sim.drain()
    script(lambda state: None)
    queuety.retry_workflow(run)
    sim.drain()
    queuety.rewind_workflow(run, "count")
    sim.drain()
    assert (queuety.workflow_status(run).status, arrows(run)) == ("completed", [])


def test_a_machines_transitions_keep_their_events(sim):
    run = ticket.dispatch({"owner": "ada"})
    for event in ("assign", "release", "assign", "close"):
        queuety.machine_event(run, event)
        sim.drain()
    assert [line.split('"')[1] for line in arrows(run)] == [
        "assign, 2 times",
        "drop",
        "close, once",
        "release, once",
    ]


@pytest.mark.parametrize("name", ["items", "<b>x</b>"])
def test_the_admin_names_the_jumps(sim, admin_client, name):
    run = flow().then(count, name).repeat_until(name, reached_three).dispatch()
    sim.drain()
    assert f"jumped to {name} 2 times" in page(admin_client, run)
