from contextlib import suppress

import pytest

import queuety
from tests.admin.pages import do, page
from tests.support import handlers, trail
from tests.support.driving import all_at_once, all_rows, drain, error, events, status, wait_until
from tests.support.handlers import count
from tests.support.machines import has_owner, ticket

counter = queuety.machine("counter").state("on", count).on("tick", "on").on("stop", "off")
counter = counter.state("off", final=True)


def where(run):
    machine = queuety.machine_status(run)
    return machine.state, machine.events


def test_a_machine_goes_from_state_to_state(sim):
    run = ticket.dispatch()
    assert where(run) == ("open", ["assign", "drop"])
    queuety.machine_event(run, "assign", {"owner": "a", "_next_step": "dropped"})
    sim.drain()
    assert where(run) == ("working", ["close", "release"])
    queuety.machine_event(run, "close")
    sim.drain()
    assert (where(run), status(run)) == (("done", []), "completed")
    assert queuety.machine_status(run).data == {"owner": "a", "n": 2}
    assert where(queuety.fork_workflow(run)) == ("done", [])


def test_a_transition_with_no_guard_or_action_happens_in_the_call(db):
    queuety.machine_event(run := ticket.dispatch(), "drop")
    assert (where(run), status(run)) == (("dropped", []), "completed")


def test_an_event_that_no_transition_could_take_is_refused(sim):
    run, plain = ticket.dispatch(), queuety.workflow("w").wait_for_input().dispatch()
    before = all_rows()
    with pytest.raises(queuety.InvalidTransition, match="It takes assign, drop"):
        queuety.machine_event(run, "close")
    with pytest.raises(queuety.InvalidValue, match="must be a dict"):
        queuety.machine_event(run, "drop", 5)
    with pytest.raises(queuety.InvalidValue, match="not a state machine"):
        queuety.machine_event(plain, "input")
    assert all_rows() == before
    queuety.machine_event(run, "drop")
    with pytest.raises(queuety.InvalidTransition, match="its status is completed"):
        queuety.machine_event(run, "drop")


def test_an_event_that_its_guard_refuses_changes_nothing_and_the_next_is_taken(sim):
    run = ticket.dispatch()
    queuety.machine_event(run, "assign", {"owner": ""})
    queuety.machine_event(run, "close")  # It would have been valid, had the guard agreed.
    queuety.machine_event(run, "drop")
    sim.drain()
    assert (where(run)[0], queuety.machine_status(run).data) == ("dropped", {})
    assert events(run).count("event_dropped") == 2


def test_the_first_transition_whose_guard_holds_is_taken(sim):
    built = queuety.machine("m").state("a").on("go", "b", guard=has_owner).on("go", "c")
    runs = built.state("b", final=True).state("c", final=True).dispatch_many([{"owner": 1}, {}])
    for run in runs:
        queuety.machine_event(run, "go")
    sim.drain()
    assert [where(run)[0] for run in runs] == ["b", "c"]


@pytest.mark.parametrize(("event", "state"), [("close", "done"), ("release", "open")])
def test_an_action_can_move_on_by_itself(sim, event, state):
    queuety.machine_event(run := ticket.dispatch({"then": event}), "assign", {"owner": 1})
    sim.drain()
    assert where(run)[0] == state
    if state == "open":
        queuety.machine_event(run, "assign", {"then": None})
        sim.drain()
        assert where(run)[0] == "working"


def test_an_action_that_returns_an_unknown_event_fails_the_machine(sim):
    queuety.machine_event(run := ticket.dispatch({"then": "odd"}), "assign", {"owner": 1})
    sim.drain()
    assert error(run) == "Its action returned the event 'odd', but 'working' takes close, release"


def test_a_machine_obeys_deadlines_pauses_retries_and_rewinds(sim):
    built = ticket.must_complete_within(hours=1, even_while_waiting=True)
    run = built.on_deadline(handlers.alert).dispatch()
    sim.advance(hours=1)
    assert (error(run), trail.alerts(), where(run)) == ("Deadline exceeded", [run], ("open", []))
    queuety.retry_workflow(run, extend_deadline=3600)
    queuety.machine_event(run, "assign", {"owner": 1})
    queuety.pause_workflow(run)
    assert sim.drain() == 0
    queuety.resume_workflow(run)
    queuety.machine_event(run, "close")
    sim.drain()
    queuety.rewind_workflow(run, "working")
    assert where(run) == ("working", ["close", "release"])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m: m.on("go", "a"), "must follow the state"),
        (lambda m: m.state("a").state("a"), "already has a step named 'a'"),
        (lambda m: m.state("a").on("go", "nowhere").register(), "jumps to 'nowhere'"),
        (lambda m: m.state("a").register(), "Nothing leads out"),
        (lambda m: m.state("a", final=True).on("go", "a"), "is final"),
        (lambda m: m.state("a").on("go", "a").on("go", "a"), "already, with no guard"),
        (lambda m: m.state("a").then(count), "only states"),
    ],
)
def test_a_bad_machine_is_refused(build, message):
    with pytest.raises(queuety.InvalidDefinition, match=message):
        build(queuety.machine("m"))


def test_the_admin_says_where_it_is_and_sends_events(admin_client):
    run = ticket.dispatch()
    assert "in state 'open' since" in page(admin_client, run)
    assert "cannot take" in do(admin_client, "workflow", "event", run, event="close").text
    do(admin_client, "workflow", "event", run, event="drop")
    assert status(run) == "completed"


def test_of_concurrent_events_that_exclude_each_other_one_is_taken(transactional_db):
    run = counter.dispatch()
    drain()

    def stop(n):
        with suppress(queuety.InvalidTransition):
            return queuety.machine_event(run, "stop") or True

    assert all_at_once(8, stop).count(True) == 1


def test_concurrent_events_are_taken_one_at_a_time(workers):
    run = counter.dispatch()
    workers.start()
    all_at_once(8, lambda n: [queuety.machine_event(run, "tick") for _ in range(5)])
    queuety.machine_event(run, "stop")
    wait_until(lambda: status(run) == "completed")
    assert queuety.machine_status(run).data == {"n": 41}
