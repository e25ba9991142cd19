import json
import os
import pty
from datetime import timedelta
from decimal import Decimal
from io import StringIO

import pytest
from django.core.management import CommandError, call_command

import queuety
from queuety import durations
from queuety.builders import registry
from queuety.cli.verbs import VERBS
from tests.admin import pages
from tests.support import handlers, jobs
from tests.support.driving import (
    all_rows,
    flow,
    job_state,
    state,
    status,
    wait_until,
)
from tests.support.machines import ticket

built = (
    queuety.workflow("cli")
    .then(handlers.count)
    .wait_for_approval(timeout=3600, on_timeout="explode")
    .then(handlers.explode, max_attempts=1)
)


@pytest.fixture(autouse=True)
def _registered(db, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {"cli": built})


def run(*arguments):
    call_command("queuety", *map(str, arguments), stdout=(out := StringIO()))
    return out.getvalue()


def data(*arguments):
    return json.loads(run(*arguments, "--json"))


@pytest.fixture
def ids(sim, tmp_path):
    sim.replace(handlers.nothing, lambda state: queuety.current().put_artifact("report", [1]))
    machine, streamed = ticket.dispatch(), flow(handlers.count_out).dispatch()
    queuety.schedule("nightly", jobs.echo, cron="0 2 * * *")
    queuety.set_schedule("weekly", jobs.echo, cron="@weekly", payload={"value": "hidden"})
    given = {"_hidden": "hidden", "price": Decimal(1)}
    failed, waiting, paused = (
        built.dispatch(given, deadline=timedelta(days=9), unique_key=f"order-{n}") for n in range(3)
    )
    completed, buried = flow(handlers.nothing).dispatch(), jobs.explode.dispatch()
    queuety.approve(failed)
    sim.drain()
    queuety.pause_workflow(paused)
    timed = flow().wait_for_signal("done", sla=queuety.Sla("reply", hours=4)).dispatch()
    pending = jobs.echo.using(delay=5).dispatch()
    run("workflow", "export", completed, "--output", export := tmp_path / "export.json")
    pages.register_worker()
    return locals()


EXAMPLES = {
    "status": ("", "Failed workflows"),
    "metrics": ("--since 1h", "handlers.explode"),
    "log": ("--workflow {failed} --event attempt_failed --since 1h", "ValueError: boom"),
    "prune": ("--completed 1d --dry-run", "Would delete: nothing"),
    "erase": ("--tenant acme --dry-run", "No work of the tenant"),
    "publish": ("charge:1 true --tenant acme", "was published"),
    "workflow find": ("cli order-1", ""),
    "deploy check": ("", "All unfinished work can go on"),
    "workflow upgrade": ("{waiting}", "is waiting_for_signal"),
    "workflow list": ("--status failed --name cli", "explode"),
    "workflow status": ("{failed}", "in explode"),
    "workflow dispatch": ("cli {{}} --deadline 2h --idempotency-key k", ""),
    "workflow watch": ("{completed}", "completed"),
    "workflow timeline": ("{failed}", "attempt 1"),
    "workflow state-at": ("{failed} count", '"n": 1'),
    "workflow graph": ("cli", "s1 -. timeout .-> s2"),
    "workflow retry": ("{failed} --extend 5m", "is running"),
    "workflow pause": ("{waiting}", "is paused"),
    "workflow resume": ("{paused}", "is waiting_for_signal"),
    "workflow cancel": ("{waiting}", "is cancelled"),
    "workflow extend": ("{waiting} 1h30m", "2030-01-10 01:30:00"),
    "workflow goal": ("{timed} reply 2h --reason Urgent", "was given a new goal"),
    "workflow signal": ("{waiting} approval 5", "is running"),
    "workflow approve": ("{waiting}", "is running"),
    "workflow reject": ("{waiting}", "is failed"),
    "workflow rewind": ("{failed} count", "is waiting_for_signal"),
    "workflow fork": ("{failed} --from-step count --state {{}}", ""),
    "workflow export": ("{failed}", '"checksum"'),
    "workflow replay": ("{export}", ""),
    "workflow event": ("{machine} drop", "in state 'dropped'"),
    "workflow stream": ("{streamed} --after 5", "5"),
    "workflow artifacts": ("{completed}", "report"),
    "workflow artifact": ("{completed} report {export}.copy", "Written to"),
    "job list": ("--status buried --queue default", "jobs.explode"),
    "job status": ("{buried}", "ValueError: boom"),
    "job retry": ("{buried}", "Retried"),
    "job dismiss": ("--all", "Dismissed 0 jobs."),
    "job cancel": ("{pending}", "was cancelled"),
    "queue list": ("", "default"),
    "queue pause": ("mail", "was paused"),
    "queue resume": ("mail", "it is not paused"),
    "worker list": ("", "1234"),
    "worker restart": ("7", "with the same code"),
    "schedule list": ("", "2030-01-01 02:00:00"),
    "schedule run": ("nightly", ""),
    "schedule delete": ("weekly", "was deleted"),
    "schedule pause": ("nightly", "was paused"),
    "schedule resume": ("nightly", "it is not paused"),
    "deadlines check": ("", "0 workflows expired"),
    "deadlines report": ("--over day", "No deadline has been met or missed."),
    "deadlines list": ("--within 1d", "None"),
}
every_verb = pytest.mark.parametrize("verb", [" ".join(verb.words) for verb in VERBS])


@every_verb
@pytest.mark.any_database
def test_each_verb_speaks_to_people(verb, ids):
    arguments, expected = EXAMPLES[verb]
    text = run(*verb.split(), *arguments.format(**ids).split())
    assert (expected in text, "hidden" in text, text[-1]) == (True, False, "\n"), text


@every_verb
def test_each_verb_speaks_json_and_has_help(verb, ids, capsys):
    found = data(*verb.split(), *EXAMPLES[verb][0].format(**ids).split())
    assert isinstance(found, dict | list)
    assert "hidden" not in repr(found)
    with pytest.raises(SystemExit, match="0"):
        run(*verb.split(), "--help")
    assert "--json" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            (f"workflow {verb} 404404", "no workflow 404404")
            for verb in (
                "status",
                "watch",
                "timeline",
                "retry",
                "pause",
                "resume",
                "cancel",
                "approve",
                "reject",
                "graph",
            )
        ),
        *(
            (f"job {verb} seven", "'seven' is not a job's id")
            for verb in ("status", "retry", "cancel")
        ),
        ("workflow signal {waiting} go {{", "not valid JSON"),
        ("workflow approve {waiting} @/no/such/file", "Cannot read"),
        ("workflow reject {waiting} --step count", "It is at 'wait_for_approval'"),
        ("workflow approve {waiting} NaN", "is nan"),
        ("workflow dispatch cli [1]", "must be a dict"),
        ("workflow dispatch nope", "Registered: cli"),
        ("workflow retry {waiting}", "its status is waiting_for_signal"),
        ("workflow retry {failed} --extend 5", "Give its unit"),
        ("workflow extend {completed} 1h", "its status is completed"),
        ("workflow state-at {waiting} explode", "has not got past 'explode'"),
        ("workflow state-at {waiting} 9", "has no step 9"),
        ("workflow watch {failed}", "is failed: ValueError: boom"),
        ("workflow list --limit 0", "--limit must be"),
        ("job cancel {buried}", "its status is buried"),
        ("job list --workflow 99999999999999999999999 --limit -1", "--limit must be"),
        ("schedule run nope", "Declared: nightly"),
        ("prune", "Give an age"),
        ("workflow export {failed} --output {export}", "File exists"),
        ("workflow replay {export}.missing", "Cannot read"),
        ("workflow rewind {waiting} explode", "has not got past"),
        ("workflow event {machine} close", "cannot take 'close'"),
        ("workflow artifact {completed} other {export}.copy", "has no artifact"),
    ],
)
@pytest.mark.any_database
def test_a_mistake_gives_one_line_and_changes_nothing(arguments, message, ids):
    before = all_rows()
    with pytest.raises(CommandError, match=message.replace("[", ".")) as raised:
        run(*arguments.format(**ids).split())
    assert ("\n" in str(raised.value), all_rows() == before) == (False, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.any_database
def test_json_can_come_from_a_file_as_an_editor_saved_it(tmp_path, encoding):
    (path := tmp_path / "state.json").write_bytes('{\r\n"name": "Zoë"\r\n}\r\n'.encode(encoding))
    assert state(run("workflow", "dispatch", "cli", f"@{path}")) == {"name": "Zoë"}


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("1h30m", 5400),
        (" 1 H 30 min ", 5400),
        ("1.5 hours", 5400),
        ("2 days", 172_800),
    ],
)
@pytest.mark.any_database
def test_durations_are_read_as_people_type_them(text, seconds):
    assert durations.parse(text) == timedelta(seconds=seconds)


@pytest.mark.parametrize(
    "text", ["", "5", "-5m", "0s", "1,5h", "5 months", "5ms", "1h " * 999 + "x"]
)
@pytest.mark.any_database
def test_an_ambiguous_duration_is_refused(text):
    with pytest.raises(queuety.InvalidValue):
        durations.parse(text)


def test_status_check_fails_for_no_worker_unchecked_deadlines_and_an_old_queue(clock):
    def problems(*flags):
        with pytest.raises(CommandError) as raised:
            run("status", "--check", *flags)
        return str(raised.value)

    assert problems().startswith("No worker is alive")
    pages.register_worker(queues=["default"])
    run("status", "--check")
    flow(handlers.count, queue="mail").dispatch(deadline=timedelta(minutes=30))
    assert problems() == "No live worker serves queue 'mail', where 1 job is ready."
    pages.register_worker(8, queues=["mail"])
    run("status", "--check")
    clock.tick(timedelta(minutes=11))
    assert problems() == "A job on queue 'mail' has waited 11 min."
    run("status", "--check", "--max-wait", "15m")
    clock.tick(timedelta(hours=1))
    assert problems("--max-wait", "1d").startswith("Deadlines have passed")


def test_metrics_give_the_count_error_rate_mean_and_p95(sim):
    def take(value):
        sim.advance(value)
        assert value > 2

    sim.replace(jobs.echo, take)
    jobs.echo.using(max_attempts=1).dispatch_many({"value": n} for n in range(1, 41))
    sim.drain()
    [line] = data("metrics")
    assert (line["count"], line["error_rate"], line["mean"]) == (40, 0.05, 20.5)
    assert line["p95"] == pytest.approx(38, rel=0.2)
    sim.advance(days=2)
    assert data("metrics") == []


def test_a_signal_that_is_only_kept_is_said_to_be(ids, capsys):
    run("workflow", "signal", ids["waiting"], "aproval")
    assert "is kept for later. It has been waiting for signal 'approval'" in capsys.readouterr().err
    run("workflow", "signal", ids["waiting"], "approval")
    assert capsys.readouterr().err == ""


def test_prune_counts_and_then_deletes(ids, sim):
    sim.advance(days=2)
    expected = data("prune", "--buried", "1d", "--failed", "1d", "--dry-run")["deleted"]
    assert expected == {"failed workflows": 2, "buried jobs": 1}
    assert job_state(ids["buried"]) == "buried"
    assert data("prune", "--buried", "1d", "--failed", "1d")["deleted"] == expected
    assert data("job", "list", "--status", "buried") == []


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_no_control_character_or_markup_reaches_the_terminal(admin_user, script, flags):
    def fail(*args):
        raise ValueError(args[0])

    pages.fill_with("[bold]x[/red]", admin_user)
    script(fail)
    nasty = "\x1b]0;title\x07\x9b31m\r\u202e[/red]"
    workflow = flow(handlers.scripted, max_attempts=1).dispatch({nasty: nasty})
    job = jobs.scripted.using(max_attempts=1).dispatch(nasty)
    call_command("queuety_work", "--once")
    verbs = ["status", "log", "workflow list", "job list", "queue list", "schedule list"]
    verbs += [f"job status {job}", *(f"workflow {v} {workflow}" for v in ("status", "timeline"))]
    text = "".join(run(*verb.split(), *flags) for verb in verbs)
    assert text.replace("\n", "").isprintable()
    assert "[bold]x[/red]" in text


def test_the_graph_keeps_a_name_as_text():
    run_id = queuety.workflow("w").then(handlers.count, 'a"] --> b; <i>').dispatch()
    assert 's0["a#34;#93; --#62; b#59; #60;i#62; (running)"]' in run("workflow", "graph", run_id)


@pytest.mark.any_database
def test_real_commands_follow_a_worker_and_exit_as_scripts_expect(workers):
    workflow = flow(handlers.count).delay(0.5).then(handlers.gated).dispatch()
    watcher = workers.command("queuety", "workflow", "watch", workflow, "--json")
    wrong = workers.command("queuety", "workflow", "retry", "x\x1b")
    workers.start()
    wait_until(lambda: "gated" in watcher.output)
    handlers.trail.open_gate()
    assert (watcher.wait(), wrong.wait(), status(workflow)) == (0, 1, "completed")
    assert json.loads(watcher.output.splitlines()[-1])["status"] == "completed"
    assert (wrong.output.count("\n"), "\x1b" in wrong.output) == (1, False)


@pytest.mark.any_database
def test_long_work_shows_a_bar_in_a_terminal(ids):
    buried = ids["buried"], jobs.explode.dispatch()
    ids["sim"].drain()
    ours, theirs = pty.openpty()
    with open(theirs, "w") as terminal:
        call_command("queuety", "job", "retry", *buried, stdout=terminal, stderr=terminal)
        assert b"Retrying" in os.read(ours, 10_000)
    os.close(ours)
