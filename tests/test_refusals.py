"""An operator's action happens whole, with its record in the log, or changes nothing."""

from contextlib import suppress
from io import StringIO

import pytest
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.core.management import CommandError, call_command
from django.db import IntegrityError

import queuety
from queuety.admin.operating import OperatorAdmin
from queuety.builders import registry
from queuety.cli.verbs import VERBS
from queuety.models import Job, LogEvent
from queuety.operations import audit
from tests.admin import pages
from tests.support import handlers, jobs
from tests.support.driving import HOUR, all_rows, flow, status
from tests.support.machines import ticket

pytestmark = pytest.mark.django_db

asking = flow(handlers.count).wait_for_approval().then(handlers.count, "last")

#: For each verb that changes something, the arguments with which it is refused.
REFUSED_COMMANDS = {
    "workflow resume": ["{failed} --extend 2d", "{paused} --extend 0s", "{paused} --extend="],
    "workflow retry": ["{waiting} --extend 2d", "{undone} --extend 2d", "{failed} --extend x"],
    "workflow rewind": [
        "{waiting} last --extend 2d",
        "{undone} count --extend 2d",
        "{completed} count",
    ],
    "workflow pause": ["{failed}", "999999"],
    "workflow cancel": ["{completed}"],
    "workflow extend": ["{completed} 1h", "{waiting} 0s"],
    "workflow upgrade": ["{completed}", "{failed}", "{machine}"],
    "workflow signal": ["{completed} go", "{answered} approval", "{waiting} go {{"],
    "workflow approve": ["{answered}", "{waiting} --visit 9", "{undone}"],
    "workflow reject": ["{answered}", "{waiting} --step last"],
    "workflow event": ["{machine} nonsense", "{waiting} go", "{machine} drop --visit 9"],
    "workflow fork": ["{completed}", "{waiting} --from-step last", "{waiting} --state 1"],
    "workflow dispatch": [
        "nobody",
        "flow [] --idempotency-key k",
        "flow --deadline 1s --tenant \b",
    ],
    "workflow replay": [__file__],
    "job retry": ["{pending}", "{step}", "{pending} {cancelled}"],
    "job cancel": ["{buried}", "{step}"],
    "job dismiss": ["{buried}", "{buried} --all"],
    "queue pause": ["\b"],
    "queue resume": ["\b"],
    "schedule run": ["nobody", "weekly"],
    "schedule pause": ["nobody", "weekly --tenant other"],
    "schedule resume": ["nobody"],
    "schedule delete": ["nightly", "weekly", "weekly --tenant other"],
    "worker restart": ["8", "x"],
    "erase": [""],
    "publish": ["opened {{"],
    "workflow goal": ["{waiting} reply 1h --reason asked"],
    "prune": ["--completed 1s --failed x"],
}
#: The verbs that only read, or that take no argument to refuse.
OTHER_VERBS = {
    *("status", "list", "watch", "timeline", "state-at", "graph", "export", "stream", "artifacts"),
    *("artifact", "find", "check", "report", "metrics", "log"),
}
MORE = {"more": "2d"}
REFUSED_FORMS = {
    "workflow resume": [("failed", MORE)],
    "workflow retry": [("waiting", MORE), ("undone", MORE)],
    "workflow rewind": [("waiting", {"step": "last", **MORE})],
    "workflow pause": [("failed", {})],
    "workflow cancel": [("completed", {})],
    "workflow extend": [("completed", MORE)],
    "workflow upgrade": [("failed", {})],
    "workflow signal": [("answered", {"name": "approval", **MORE})],
    "workflow approve": [("answered", MORE)],
    "workflow reject": [("answered", MORE)],
    "workflow event": [("machine", {"event": "nonsense", **MORE})],
    "workflow fork": [("completed", {})],
    "workflow publish": [("waiting", {"key": "opened", **MORE})],
    "workflow goal": [("waiting", {"sla": "reply", "goal": "1h", "reason": "Asked"})],
    "job retry": [("pending", {}), ("step", {})],
    "job cancel": [("buried", {})],
    "job dismiss": [("buried", {})],
    "queue pause": [("mail", {})],
    "queue resume": [("default", {})],
    "schedule run": [("nobody", {})],
    "schedule pause": [("nobody", {})],
    "schedule resume": [("nightly", {})],
    "schedule delete": [("nightly", {})],
    "worker restart": [("worker", {})],
}


@pytest.fixture
def ids(sim, monkeypatch):
    """Work in every status. Each run that has a deadline is past it."""
    monkeypatch.setattr(registry, "_registered", {"flow": asking})
    failing = flow(handlers.count).compensate_with(handlers.undo)
    failing = failing.then(handlers.explode, max_attempts=1)
    waiting, paused, answered = asking.dispatch_many([None] * 3, deadline=HOUR)
    failed, undone = (f.dispatch(deadline=HOUR) for f in (failing, failing.compensate_on_failure()))
    completed, machine = flow(handlers.count).dispatch(), ticket.dispatch(deadline=HOUR)
    buried = jobs.explode.using(max_attempts=1).dispatch()
    pending, cancelled = jobs.echo.using(delay=9 * HOUR).dispatch_many([{}, {}])
    sim.drain()
    queuety.cancel_job(cancelled)
    queuety.pause_workflow(paused)
    queuety.pause_workflow(answered)
    queuety.approve(answered)
    sim.advance(hours=2)
    step = Job.objects.get(workflow=failed, status="buried").pk
    queuety.schedule("nightly", jobs.echo, cron="0 2 * * *")
    with queuety.tenant("acme"):
        queuety.set_schedule("weekly", jobs.echo, cron="@weekly")
    queuety.pause_queue("mail")
    pages.register_worker(worker := 7)
    return locals()


def command(line, ids):
    call_command("queuety", *line.format(**ids).split(), stdout=StringIO(), stderr=StringIO())


def every_row():
    return all_rows() | {"admin": list(LogEntry.objects.values())}


@pytest.mark.any_database
def test_every_refused_command_leaves_all_rows_as_they_were(ids):
    assert {" ".join(v.words) for v in VERBS if v.words[-1] not in OTHER_VERBS} == {
        *REFUSED_COMMANDS
    }
    before = every_row()
    for verb, cases in REFUSED_COMMANDS.items():
        for arguments in cases:
            with suppress(CommandError):
                command(f"{verb} {arguments}", ids)
                pytest.fail(f"{verb} {arguments} was accepted")
            assert every_row() == before, f"{verb} {arguments}"


@pytest.mark.any_database
def test_every_refused_form_leaves_all_rows_as_they_were(ids, admin_client):
    assert {*REFUSED_FORMS} == {
        f"{model._meta.model_name} {operation.name}"
        for model, each in admin.site._registry.items()
        if isinstance(each, OperatorAdmin)
        for operation in each.buttons
    }
    pages.do(admin_client, "worker", "restart", ids["worker"])
    before = every_row()
    for action, cases in REFUSED_FORMS.items():
        for row, fields in cases:
            response = pages.do(admin_client, *action.split(), ids.get(row, row), **fields)
            assert " was not " in pages.said(response)[0], (action, row)
            assert every_row() == before, (action, row)


@pytest.mark.any_database
def test_a_command_commits_with_its_record_or_not_at_all(ids, monkeypatch):
    done = {
        "workflow resume {paused} --extend 1h": "Resumed",
        "workflow retry {failed} --extend 1h": "Retried",
        "workflow extend {waiting} 1h": "Given more time",
        "workflow approve {waiting}": "Approved",
        "workflow rewind {waiting} count": "Rewound",
        "workflow event {machine} drop": "Sent the event",
        "workflow cancel {answered}": "Cancelled",
        "job retry {buried}": "Retried",
        "job cancel {pending}": "Cancelled",
    }
    for line, note in done.items():
        before = every_row()
        with monkeypatch.context() as broken:
            broken.setattr(audit, "printable", lambda text, limit: None)  # The column refuses NULL.
            with pytest.raises(CommandError, match="IntegrityError"):
                command(line, ids)
        assert every_row() == before, line
        command(line, ids)
        assert LogEvent.objects.latest("id").message == f"{note} from the command line"


@pytest.mark.any_database
def test_a_form_commits_with_its_record_or_not_at_all(ids, admin_client, monkeypatch):
    monkeypatch.setattr(LogEntry._meta.get_field("object_repr"), "get_prep_value", lambda _: None)
    before = every_row()
    with pytest.raises(IntegrityError):
        pages.do(admin_client, "workflow", "resume", ids["paused"], **MORE)
    assert every_row() == before


@pytest.mark.parametrize(
    ("operation", "row", "fields"),
    [
        ("approve", "waiting", {}),
        ("resume", "answered", {}),
        ("rewind", "done", {"step": "wait_for_approval"}),
    ],
)
def test_more_time_is_added_before_a_late_run_moves(ids, admin_client, operation, row, fields):
    if row == "done":
        queuety.approve(done := asking.dispatch(deadline=HOUR))
        ids["sim"].advance(hours=2)
    run = done if row == "done" else ids[row]
    pages.do(admin_client, "workflow", operation, run, **fields, **MORE)
    ids["sim"].advance(minutes=2)
    assert status(run) == "completed"
    assert queuety.workflow_status(run).deadline_at > ids["sim"].now


def test_a_command_that_lets_a_late_run_move_says_how_to_give_it_time(ids):
    call_command(
        "queuety", "workflow", "approve", ids["waiting"], stdout=(out := StringIO()), stderr=out
    )
    assert "But its deadline has passed" in out.getvalue()
    command(out.getvalue().rpartition("manage.py queuety ")[2], ids)
    ids["sim"].drain()
    assert status(ids["waiting"]) == "completed"
