"""Waiting for a moment: `delay(until=)`, and a dispatch with `run_at`."""

from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest

import queuety
from tests.support.driving import HOUR, PAST, START, error, flow, status

LATER = START + HOUR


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
