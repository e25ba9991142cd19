"""Waiting for a moment: `delay(until=)`, and a dispatch with `run_at`."""

from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest
from django.core.management import CommandError, call_command

import queuety
from queuety import durable
from queuety.db.metrics import Series
from queuety.models import Job, Tally
from tests.admin.pages import page
from tests.deploys.checking import report
from tests.support import functions, trail
from tests.support.driving import HOUR, PAST, START, error, events, flow, state, status
from tests.support.handlers import cancel_hook, count, undo
from tests.support.jobs import echo
from tests.support.machines import ticket

LATER = START + HOUR
MINUTE = timedelta(minutes=1)


@pytest.mark.parametrize(
    "moment", [LATER, LATER.astimezone(ZoneInfo("Asia/Kolkata")), "2030-01-01T02:00+01:00"]
)
def test_a_delay_ends_at_the_time_in_the_state_even_after_a_pause(sim, moment):
    run = flow().delay(until="at").dispatch({"at": moment})
    queuety.pause_workflow(run)
    sim.advance(minutes=30)
    queuety.resume_workflow(run)
    sim.advance_to(LATER - timedelta(microseconds=1))
    assert status(run) == "running"
    sim.advance_to(LATER)
    assert queuety.workflow_status(run).finished_at == LATER


def test_a_time_that_has_passed_ends_the_delay_at_once(sim):
    assert status(flow().delay(until="at").dispatch({"at": PAST})) == "completed"


@pytest.mark.parametrize(
    "value", [None, 5, "soon", "2030-01-01T02:00", LATER.replace(tzinfo=None), LATER.date()]
)
def test_a_value_that_is_no_moment_fails_the_step(sim, value):
    message = error(flow().delay(until="at").dispatch({"at": value}))
    assert message.startswith("The state's 'at' must be an aware datetime or an ISO 8601 string")
    assert message.endswith(f"not {value!r}")


def test_the_error_names_a_missing_key_and_hides_a_private_value(sim):
    assert "has no key 'at'" in error(flow().delay(until="at").dispatch())
    assert error(flow().delay(until="_at").dispatch({"_at": "secret"})).endswith("not its value")


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("given", "message"),
    [({"hours": 1, "until": "at"}, "not both"), ({"until": LATER}, "Put the time in the state")],
)
def test_until_takes_only_a_key(given, message):
    with pytest.raises(queuety.InvalidDefinition, match=message):
        flow().delay(**given)


@durable.workflow
async def tell_the_time():
    return durable.now()


STARTERS = {
    "builder": lambda at: flow(count).dispatch(run_at=at),
    "many": lambda at: flow(count).dispatch_many([{}], run_at=at)[0],
    "parent": lambda at: flow().run_workflow(flow(count)).dispatch(run_at=at),
    "no jobs": lambda at: flow().then(count, when="never").dispatch(run_at=at),
    "chain": lambda at: queuety.chain([echo.call(1)]).dispatch(run_at=at),
    "batch": lambda at: queuety.batch([echo.call(1)]).dispatch(run_at=at),
    "by name": lambda at: queuety.dispatch("double", {"value": 1}, run_at=at),
    "function": lambda at: functions.double.using(run_at=at).dispatch(1),
    "functions": lambda at: functions.double.using(run_at=at).dispatch_many([{"value": 1}])[0],
}


@pytest.mark.parametrize("start", STARTERS.values(), ids=STARTERS)
def test_a_run_does_nothing_until_its_time(sim, start):
    run, paused, late, cancelled = (start(LATER) for _ in range(4))
    for each in (paused, late):
        queuety.pause_workflow(each)
    queuety.resume_workflow(paused)
    queuety.cancel_workflow(cancelled)
    sim.advance_to(LATER - timedelta(microseconds=1))
    assert (status(run), status(paused), Job.objects.count()) == ("running", "running", 0)
    overdue = start(PAST)
    sim.drain()
    assert status(overdue) == "completed"
    sim.advance_to(LATER + HOUR)
    queuety.resume_workflow(late)
    sim.drain()
    ends = [queuety.workflow_status(each).finished_at for each in (run, paused, late, cancelled)]
    assert ends == [LATER, LATER, LATER + HOUR, START]
    assert list(map(status, (run, paused, late))) == ["completed"] * 3


def test_deadlines_count_from_the_start_and_then_count_all_time(sim):
    built = flow(count).must_complete_within(minutes=10).should_complete_within(minutes=5)
    run, past = built.dispatch(run_at=LATER), built.dispatch(run_at=PAST)
    shorter = built.dispatch(run_at=LATER, deadline=MINUTE)
    fixed = built.dispatch(run_at=LATER, deadline=LATER + HOUR)
    assert [queuety.workflow_status(each).deadline_at for each in (run, past, shorter, fixed)] == [
        LATER + 10 * MINUTE,
        START + 10 * MINUTE,
        LATER + MINUTE,
        LATER + HOUR,
    ]
    queuety.pause_queue("default")
    sim.advance_to(LATER + 4 * MINUTE)
    assert events(run) == ["workflow_started"]
    sim.advance(minutes=7)
    assert ("workflow_overdue" in events(run), error(run)) == (True, "Deadline exceeded")
    queuety.retry_workflow(run, extend_deadline=HOUR)
    assert queuety.workflow_status(queuety.fork_workflow(run)).deadline_at == sim.now + 10 * MINUTE


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"run_at": LATER, "deadline": LATER}, "must be later than run_at"),
        ({"run_at": LATER.replace(tzinfo=None)}, "run_at needs a time zone"),
        ({"run_at": 60}, "run_at must be an aware datetime"),
    ],
)
def test_a_time_that_cannot_be_kept_is_refused(db, given, message):
    with pytest.raises(queuety.InvalidValue, match=message):
        flow(count).dispatch(**given)


def test_a_child_cannot_start_later():
    with pytest.raises(queuety.InvalidValue, match="A child cannot use the run_at"):
        functions.double.using(run_at=LATER).call(1)


def test_a_repeated_key_does_not_change_the_time(sim):
    run = flow(count).dispatch(run_at=LATER, idempotency_key="once")
    assert flow(count).dispatch(idempotency_key="once") == run
    sim.advance(hours=2)
    assert queuety.workflow_status(run).finished_at == LATER


def test_a_cancelled_run_calls_its_hook_and_undoes_nothing(sim):
    run = flow(count).compensate_with(undo).on_cancel(cancel_hook).dispatch(run_at=LATER)
    queuety.cancel_workflow(run)
    sim.advance(hours=2)
    assert [entry.what for entry in trail.read()] == ["on_cancel"]


def test_what_is_sent_early_is_kept_and_a_timeout_begins_at_the_start(sim):
    built = flow().wait_for_input(timeout=60).wait_for_approval()
    run, silent = built.dispatch_many([{}, {}], run_at=LATER)
    machine = ticket.dispatch(run_at=LATER)
    queuety.submit_input(run, 1)
    queuety.approve(run, 2)
    queuety.machine_event(machine, "drop")
    assert (state(run), status(machine)) == ({}, "running")
    sim.advance_to(LATER)
    assert (state(run), status(machine)) == ({"input": 1, "approval": 2}, "completed")
    assert status(silent) == "waiting_for_signal"


def test_a_function_begins_at_its_time(sim):
    run = tell_the_time.using(run_at=LATER).dispatch()
    queuety.rewind_workflow(run, "tell_the_time")
    sim.advance(hours=2)
    assert state(run)["result"] == queuety.workflow_status(run).finished_at == LATER


def test_copies_wait_too_and_an_upgrade_begins_at_the_new_first_step(sim):
    run = flow().then(count, "old").dispatch(run_at=LATER)
    fork, replayed = (
        queuety.fork_workflow(run),
        queuety.replay_workflow(queuety.export_workflow(run)),
    )
    queuety.resume_workflow(replayed)
    flow().then(count, "new").then(count, "old").upgrade(run)
    sim.advance(hours=2)
    assert {queuety.workflow_status(each).finished_at for each in (run, fork, replayed)} == {LATER}
    assert trail.steps(run) == ["new", "old"]


def test_a_forecast_adds_the_whole_run_to_its_start(sim):
    built = flow().delay(minutes=5).delay(minutes=2).must_complete_within(minutes=10)
    built.dispatch_many([{}] * 20, run_at=LATER)
    sim.advance(hours=2)
    start = sim.now + HOUR
    safe, doomed = (built.dispatch(run_at=start, deadline=n * MINUTE) for n in (8, 6))
    assert queuety.workflow_status(safe).expected_at == start + 7 * MINUTE
    sim.advance_to(start + 2 * MINUTE)
    assert [queuety.workflow_status(each).at_risk for each in (safe, doomed)] == [False, True]
    took = Tally.objects.get(series=Series.DEADLINES)
    assert took.seconds / took.count == 7 * 60


@pytest.mark.parametrize("given", ["1h", "2030-01-01T02:00+01:00", "2030-01-01 10:00"])
def test_the_command_line_takes_a_time_or_a_duration(sim, settings, given):
    settings.TIME_ZONE = "Asia/Tokyo"
    run = report("workflow", "dispatch", "tell_the_time", "--run-at", given)["id"]
    sim.advance(hours=2)
    assert state(run)["result"] == LATER


def test_the_command_line_refuses_any_other_text(db):
    with pytest.raises(CommandError, match="neither a time"):
        call_command("queuety", "workflow", "dispatch", "tell_the_time", "--run-at", "soon")


@pytest.mark.parametrize("kind", ["builder", "function"])
def test_an_operator_sees_that_a_run_has_yet_to_start(sim, admin_client, kind):
    run = STARTERS[kind](LATER)
    snapshot = queuety.workflow_status(run)
    assert (snapshot.run_at, snapshot.reason) == (LATER, "It is to start at 01:00:00.")
    assert "(not started)" in report("workflow", "graph", run)["mermaid"]
    assert "Start time" in page(admin_client, run)
