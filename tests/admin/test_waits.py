"""What the admin and the command line show of waits, and how an operator ends one."""

import pytest
from django.core.management import CommandError

import queuety
from queuety import durable
from queuety.builders import registry
from tests.admin.pages import HOSTILE, WORKFLOWS, do, form_on, listed, offered, page, said
from tests.functions.conftest import start, write  # noqa: F401
from tests.support.driving import HOUR, state
from tests.support.functions import calls, note
from tests.test_cli import data, run

built = queuety.workflow("paying").wait_for_event("charge", "paid").wait_for_signal("go")


def test_a_race_with_a_job_shows_what_it_needs_and_can_be_approved(start, sim, admin_client):  # noqa: F811
    @start
    async def racing(_):
        won = await durable.first(
            review=durable.wait_for_decision(),
            paid=durable.wait_for_event(HOSTILE),
            stop=durable.wait_for_signal("stop", match={"order": 7}),
            slow=note.using(delay=HOUR).call(),
        )
        return won[0]

    queuety.signal(racing, "stop", {"order": 8, "password": "hidden"})
    text = page(admin_client, racing)
    assert """stop (signal 'stop' with {"order": 7}), slow (note)""" in text
    assert ('"order": 8' in text, "hidden" in text) == (True, False)
    assert "<script>alert" not in admin_client.get(f"{WORKFLOWS}{racing}/change/").text
    assert [each["name"] for each in data("workflow", "status", racing)["unread_signals"]] == [
        "stop"
    ]
    form_on(admin_client, "approve", racing).post(admin_client)
    sim.drain()
    assert state(racing)["result"] == "review"


def test_an_operator_publishes_only_an_event_that_the_run_waits_for(sim, admin_client):
    with queuety.tenant("acme"):
        paying = built.dispatch({"charge": "ch_1"}, unique_key="order-1")
    text = page(admin_client, paying)
    assert "Unique keyorder-1 Awaited eventsch_1" in text
    assert listed(admin_client, q="order-1", tenant="acme") == [paying]
    assert (
        "not waiting for the event"
        in said(do(admin_client, "workflow", "publish", paying, key="x"))[0]
    )
    form = form_on(admin_client, "publish", paying)
    assert form.choices == ["ch_1"]
    form.post(admin_client, key="ch_1", given="true")
    assert "published already" in said(form.post(admin_client, key="ch_1", given="false"))[0]
    sim.drain()
    assert state(paying)["paid"] is True
    assert "publish" not in offered(admin_client, f"{WORKFLOWS}{paying}/change/")


def test_the_command_line_dispatches_finds_publishes_and_signals_by_key(sim, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {"paying": built.wait_for_signal("go")})
    words = ["workflow", "dispatch", "paying", '{"charge": 7}', "--unique-key", "k"]
    [paying] = {int(run(*words, "--tenant", "acme")) for _ in range(2)}
    assert data("workflow", "find", "paying", "k", "--tenant", "acme") == {"id": paying}
    with pytest.raises(CommandError, match="No run of paying has the key 'k'"):
        run("workflow", "find", "paying", "k")
    assert [data("publish", 7, n, "--tenant", "acme")["published"] for n in (1, 2)] == [True, False]
    sim.drain()
    for _ in range(2):
        run("workflow", "signal", paying, "go", "--idempotency-key", "once")
    assert (state(paying)["paid"], queuety.workflow_status(paying).current_step) == (1, 2)


def test_a_run_that_has_continued_shows_and_offers_only_what_came_since(start, sim, admin_client):  # noqa: F811
    @start
    async def looping(value):
        if not value:
            durable.compensate(note.call("released"))
            await durable.sleep(0)
            await durable.continue_as_new("looping", "second")
        await note.call(value)
        durable.set_state(value="shown")
        await durable.wait_for_signal("go")

    assert "Continued as new" in page(admin_client, looping)
    assert form_on(admin_client, "rewind", looping).choices == ["note", "scripted"]
    form_on(admin_client, "fork", looping).post(admin_client, place="body", value="looping")
    form_on(admin_client, "rewind", looping).post(admin_client, step="scripted")
    sim.drain()
    assert calls() == ["second", "second"]
    assert queuety.workflow_state_at(looping + 1, "note")["value"] == "second"
    queuety.cancel_workflow(looping)
    sim.drain()
    assert data("workflow", "status", looping)["compensations"] == []


def test_an_unread_signal_is_hidden_if_it_would_go_under_a_private_key(db, admin_client):
    waiting = built.wait_for_signal("code", "_code").dispatch({"charge": 1})
    queuety.signal(waiting, "code", "hidden")
    text = page(admin_client, waiting)
    assert ("Unread signals: 1" in text, "hidden" in text) == (True, False)


def test_a_wait_says_once_what_its_signal_needs_and_hides_a_secret_in_that(sim):
    built = queuety.workflow("w").wait_for_signal("go", match={"order": 7, "token": "hunter2"})
    reason = queuety.workflow_status(built.dispatch()).reason
    assert (reason.count("order"), "hunter2" in reason) == (1, False)
