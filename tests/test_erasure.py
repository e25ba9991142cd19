"""Subjects are inherited, and erasing one leaves nothing of it and all of the others."""

import io
import json
import re
import signal
import time
from contextlib import nullcontext
from datetime import timedelta

import pytest
from django.contrib import admin
from django.contrib.auth.models import Group
from django.core.checks import run_checks
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.db.models import F
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

import queuety
from queuety import durable, signals
from queuety.db import database
from queuety.engine import erasure, timers
from queuety.jobs import artifacts
from queuety.models import Artifact, AuditRecord, Job, Schedule, Slot, Workflow
from tests.support import handlers, trail
from tests.support.driving import (
    all_rows,
    claim,
    drain,
    error,
    finish,
    flow,
    in_thread,
    job_state,
    prune,
    status,
    wait_until,
    with_row_locks,
)
from tests.support.jobs import echo
from tests.tenants.test_inheritance import KINDS

ANNE, BORIS = Group(pk=1), Group(pk=2)
MARKER, OTHER = "anne@example.org", "boris@example.org"
committing = pytest.mark.django_db(transaction=True)
waiting = flow().wait_for_input()
SECRET = "whsec_" + "A" * 32


@pytest.fixture(autouse=True)
def folder(settings, tmp_path):
    settings.BASE_DIR = tmp_path / "project"
    return settings.BASE_DIR / "queuety_artifacts"


def places_with(marker, folder):
    """Every column of every table in the database, and every file, that has the marker."""
    found = set()
    with connection.cursor() as cursor:
        for table in connection.introspection.table_names(cursor):
            cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)}")
            names = [f"{table.removeprefix('queuety_')}.{each[0]}" for each in cursor.description]
            for row in cursor.fetchall():
                found |= {
                    name for name, value in zip(names, row, strict=True) if marker in str(value)
                }
    files = (path for path in folder.rglob("*") if path.is_file())
    return found | {"file" for path in files if marker.encode() in path.read_bytes()}


def erased(**whose):
    return {kind: count for kind, count in queuety.erase(**whose).items() if count}


# Inheritance


@pytest.mark.any_database
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_work_passes_its_subject_on(sim, kind):
    with queuety.subject(ANNE):
        KINDS[kind][0]("anne")
    sim.advance(minutes=1)
    assert trail.read("leaf")
    for rows in (Workflow.objects, Job.objects):
        assert not rows.exclude(subject_type="auth.group", subject_id="1").exists()


@pytest.mark.any_database
def test_a_handler_can_dispatch_for_another_subject_or_for_none(sim, script):
    @script
    def dispatch(state):
        echo.dispatch(), echo.using(subject=BORIS).dispatch(), waiting.dispatch(subject=BORIS)
        with queuety.subject(None):
            echo.dispatch()

    flow(handlers.scripted).dispatch(subject=ANNE)
    sim.drain()
    plain = Job.objects.filter(workflow=None).order_by("id")
    assert [job.subject_id for job in plain] == ["1", "2", None]
    assert erased(subject=ANNE) == erased(subject=BORIS) == {"workflows": 1, "jobs": 1}


@pytest.mark.any_database
def test_what_a_receiver_dispatches_has_the_subject_of_the_run(sim):
    def receiver(**kwargs):
        echo.dispatch()

    signals.workflow_cancelled.connect(receiver)
    with queuety.subject(BORIS):
        queuety.cancel_workflow(waiting.dispatch(subject=ANNE))
    signals.workflow_cancelled.disconnect(receiver)
    assert Job.objects.get().subject_id == "1"


@pytest.mark.any_database
def test_a_schedule_gives_its_subject_to_its_runs(sim):
    queuety.set_schedule("digest", echo.using(subject=ANNE), every=60)
    sim.advance(minutes=1)
    assert erased(subject=ANNE) == {"jobs": 1, "schedules": 1}


def test_a_debounced_job_has_the_subject_of_the_arguments_that_it_holds(db, folder):
    debounced = echo.using(debounce=queuety.Debounce(60, key="k"))
    debounced.using(subject=BORIS).dispatch(OTHER), debounced.using(subject=ANNE).dispatch(MARKER)
    assert (erased(subject=BORIS), erased(subject=ANNE)) == ({}, {"jobs": 1})


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (queuety.erase, "Name the subject or the tenant"),
        (lambda: queuety.erase(tenant=""), "Name the subject or the tenant"),
        (lambda: queuety.erase(subject=Group()), "saved first"),
        (lambda: queuety.erase(subject="anne"), "model instance"),
        (lambda: queuety.job(subject=ANNE), "belongs to one dispatch"),
        (lambda: queuety.chain([echo.using(subject=ANNE).call()]), "has subject"),
    ],
)
def test_a_mistake_is_refused(db, mistake, message):
    with pytest.raises(queuety.QueuetyError, match=message):
        mistake()


# The marker


class Carrier:
    """Middleware that puts the marker in the context."""

    def __init__(self, call_next):
        self.call_next = call_next

    def on_dispatch(self, context):
        context["who"] = MARKER if queuety.jobs.tenants.active_labels().subject_id == "1" else ""

    def __call__(self, run):
        return self.call_next(run)


def store(state, *item):
    who, run = state["who"], queuety.current()
    run.put_artifact("value", who), run.put_artifact("file", who.encode())
    run.progress(1, 2, who)
    echo.using(unique_key=who, delay=3600).dispatch(who)
    return {"stored": who}


def stream(state):
    yield state["who"]


def fail(state):
    raise ValueError(state["who"])


def undo(state):
    trail.leave("undone", who=state["who"])


def hook(state, *more):
    trail.leave("hook", who=state["who"])


@queuety.job(concurrency=queuety.Concurrency(50))
def chatter(who):
    """Dispatches its successor, so that some job of this subject is always on its way."""
    chatter.dispatch(who)
    return who


def keep_writing(state):
    """Stores all that it can, before and after the erasure."""
    who, run = state["who"], queuety.current()
    trail.leave("writing", who=who)
    while not (trail.folder() / "erased").exists():
        try:
            store(state)
            waiting.dispatch(state, idempotency_key=who)
        except (queuety.InvalidContext, FileNotFoundError):
            trail.leave("refused", who=who)
        yield who
    run.put_artifact("file", who.encode())


@queuety.job(atomic=True)
def report(who):
    while not queuety.current().should_stop() and not (trail.folder() / "erased").exists():
        queuety.current().progress(1, 2, who)
        trail.leave("reporting")
        time.sleep(0.02)
    echo.dispatch(who)


@durable.workflow
async def erasable_child(who: str) -> str:
    return await echo.call(who)


@durable.workflow
async def erasable(who: str) -> None:
    await erasable_child.call(who)
    await echo.using(delay=3600).call(who)


def plant(who):
    state = {"who": who, "items": [who] * 3000}
    small = {"who": who}
    parked = flow(store).compensate_with(undo).then(stream).run_workflow(flow(store))
    parked = parked.wait_for_signal("go", match={"who": who}).on_cancel(hook)
    run = parked.dispatch(state, idempotency_key=who)
    queuety.signal(run, "early", who, idempotency_key=who)
    queuety.publish(who, who)
    flow().wait_for_event("who").dispatch({"who": f"later {who}"}, unique_key=who)
    flow().for_each("items", store, max_parallel=1, queue="idle").dispatch(state)
    flow(fail, max_attempts=1).on_failure(fail).dispatch(small)
    flow(fail, queue="idle").on_cancel(hook).dispatch(small)
    flow().start_workflows("items", waiting).dispatch({"items": [small]})
    erasable.dispatch(who)
    queuety.set_schedule(f"digest {len(who)}", echo, every=3600, payload={"value": who})
    return run


#: Each of these held the marker, and so the test would notice if one were left.
PLACES = """artifact.encoded_value chunk.encoded_value definition.content file idempotencykey.text
itempage.items job.arguments job.context job.error_message job.payload job.progress job.result
join.encoded_state logevent.encoded_state logevent.message logevent.traceback
publishedevent.encoded_data publishedevent.text schedule.context schedule.payload
signal.encoded_data step.encoded_output step.undo_state workflow.context workflow.encoded_state
workflow.error_message workflow.state_changes"""
CONTEXTS = ("job.context", "schedule.context", "workflow.context")
#: These have only numbers, times, digests, and names from the code.
WITHOUT_VALUES = """deadlineresult dismissal eventwait forecast limit queue slaclock
slaresult slot tally uniquekey wait"""


OF_OPERATORS = {"action": "result", "auditrecord": "message"}


@pytest.mark.any_database
def test_the_marker_is_planted_in_every_table_that_can_hold_a_value(db):
    tables = [name for name in connection.introspection.table_names() if "queuety_" in name]
    known = {place.partition(".")[0] for place in [*PLACES.split(), *WITHOUT_VALUES.split()]}
    assert {name.removeprefix("queuety_") for name in tables} - known == {"worker", *OF_OPERATORS}


def test_no_table_and_no_file_has_the_marker_of_a_subject_erased_under_load(
    workers, settings, folder
):
    hooks = [
        {
            "url": "http://127.0.0.1:9/",
            "secret": SECRET,
            "events": ["workflow.completed"],
            "queue": "idle",
        }
    ]
    settings.QUEUETY = given = {"MIDDLEWARE": [f"{__name__}.Carrier"], "WEBHOOKS": hooks}
    queuety.pause_queue("idle")
    has_row_locks = connection.vendor != "sqlite"  # There an atomic handler stops all writers.
    parked = []
    for subject, who in ((ANNE, MARKER), (BORIS, OTHER)):
        with queuety.subject(subject):
            parked.append(plant(who))
            flow(keep_writing).dispatch({"who": who})
            chatter.dispatch(who)
    if has_row_locks:
        report.using(subject=ANNE).dispatch(MARKER)
    worker = workers.start(settings={"BASE_DIR": str(settings.BASE_DIR)}, **given)
    wait_until(lambda: all(status(run) == "waiting_for_signal" for run in parked))
    queuety.fork_workflow(parked[0])
    places = {*PLACES.split(), *["worker.progress"] * has_row_locks}
    wait_until(lambda: places <= places_with(MARKER, folder) and len(trail.read("writing")) == 2)
    others = set(Workflow.objects.about(BORIS).values_list("id", flat=True))

    assert queuety.erase(subject=ANNE)["schedules"] == 1
    (trail.folder() / "erased").touch()
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert places_with(MARKER, folder) == set()
    assert not re.search("damaged|refuse[ds] (a|to)|Blocked", worker.output)
    assert trail.read("hook") == trail.read("undone") == []
    assert others <= set(Workflow.objects.values_list("id", flat=True))
    assert places_with(OTHER, folder) >= places - {"worker.progress", *CONTEXTS}
    assert queuety.get_artifact(parked[1], "file") == OTHER.encode()
    assert not Slot.objects.filter(free_at=None).exclude(job__in=Job.objects.all()).exists()


def test_erasing_a_tenant_empties_every_table(sim, folder):
    queuety.pause_queue("idle")
    with queuety.tenant("acme"):
        plant(MARKER)
    sim.advance(seconds=1)
    queuety.erase(tenant="acme")
    assert places_with(MARKER, folder) | places_with("acme", folder) == set()
    assert {name for name, rows in all_rows().items() if rows} <= {"Queue", "Tally", "Forecast"}


@pytest.mark.any_database
@pytest.mark.parametrize("whose", [{"subject": ANNE}, {"tenant": "acme"}])
def test_the_records_of_what_operators_did_are_erased(admin_client, folder, whose):
    with queuety.tenant("acme"), queuety.subject(ANNE):
        queuety.set_schedule(MARKER, echo, every=60)
    queuety.set_schedule(OTHER, echo, every=60)
    for row in Schedule.objects.all():
        selection = admin.site.get_model_admin(Schedule).selection_of([row]).signed()
        admin_client.post(reverse("admin:queuety_schedule_pause"), {"selection": selection})
    records = {f"{table}.{column}" for table, column in OF_OPERATORS.items()}
    assert places_with(MARKER, folder) >= records
    queuety.erase(**whose)
    assert places_with(MARKER, folder) | places_with("acme", folder) == set()
    assert places_with(OTHER, folder) >= records


def test_audit_records_stay_for_the_longest_age_of_retention(sim, settings):
    settings.QUEUETY = {"RETENTION": {"completed": timedelta(1), "failed": timedelta(3)}}
    for verb in ("pause", "resume"):
        call_command("queuety", "queue", verb, "default", verbosity=0)
        AuditRecord.objects.update(created_at=F("created_at") - timedelta(2))
    assert prune(dry_run=True) == prune() == {"audit records": 1}
    assert "was resumed" in AuditRecord.objects.get().message


# What else an erasure meets


def test_a_tenant_limits_the_erasure_of_a_subject(db):
    for name in ("acme", "globex", "initech", None):
        with queuety.tenant(name):
            waiting.dispatch(subject=ANNE), echo.dispatch()
    assert erased(subject=ANNE, tenant="acme") == {"workflows": 1}
    with queuety.tenant("globex"):
        assert erased(subject=ANNE) == {"workflows": 1}
        assert erased(tenant="acme") == {"jobs": 1}
    assert (erased(subject=ANNE), erased(tenant="ACME")) == ({"workflows": 2}, {})


def test_a_waiter_of_another_subject_fails_and_says_why(sim):
    waiter = flow().wait_for_workflow(waiting.dispatch(subject=ANNE)).dispatch(subject=BORIS)
    sim.drain()
    queuety.erase(subject=ANNE)
    sim.drain()
    assert (status(waiter), "does not exist" in error(waiter)) == ("failed", True)


@pytest.mark.parametrize("is_running", [False, True])
def test_a_slot_is_freed_once_no_handler_uses_it(sim, is_running):
    limited = echo.using(concurrency=queuety.Concurrency(1))
    limited.using(subject=ANNE).dispatch()
    behind = limited.dispatch()
    timers.run_all_due(database())
    running = claim() if is_running else []
    assert Slot.objects.exclude(job=None).count() == 1
    queuety.erase(subject=ANNE)
    if is_running:
        assert claim() == []
        finish(running[0])
    assert [each.job.id for each in claim()] == [behind]


def test_keys_are_free_again(db):
    def dispatch():
        unique = echo.using(unique_key="k", subject=ANNE)
        return unique.dispatch(), waiting.dispatch(subject=ANNE, idempotency_key="k")

    dispatch()
    queuety.erase(subject=ANNE)
    job, run = dispatch()
    assert (job_state(job), status(run)) == ("pending", "waiting_for_signal")


def test_children_that_have_no_subject_are_found_through_their_parent(sim):
    run = flow().run_workflow(flow().start_workflows("items", waiting))
    run.dispatch({"items": [1, 2]}, subject=ANNE)
    Workflow.objects.exclude(parent=None).update(subject_type=None, subject_id=None)
    assert erased(subject=ANNE) == {"workflows": 4}


WRITES = {
    "job": lambda: echo.dispatch(MARKER),
    "workflow": lambda: waiting.dispatch({"who": MARKER}),
    "workflows": lambda: waiting.dispatch_many([{"who": MARKER}]),
    "event": lambda: queuety.publish("k", MARKER),
    "schedule": lambda: queuety.set_schedule("s", echo.call(MARKER), every=60),
}


@pytest.mark.parametrize("kind", WRITES)
@pytest.mark.parametrize("whose", [{"subject": ANNE}, {"tenant": "acme"}])
def test_what_an_erased_handler_starts_is_refused(sim, script, folder, kind, whose):
    @script
    def write(state):
        queuety.erase(**whose)
        with pytest.raises(queuety.InvalidContext, match="has been erased"):
            WRITES[kind]()
        trail.leave("refused", should_stop=queuety.current().should_stop())

    with queuety.tenant(whose.get("tenant")):
        flow(handlers.scripted).dispatch(subject=whose.get("subject"))
    sim.drain()
    assert [each.should_stop for each in trail.read("refused")] == [True]
    assert places_with(MARKER, folder) == set()


@committing
@with_row_locks
@pytest.mark.parametrize("kind", WRITES)
def test_a_handlers_transaction_cannot_commit_its_dispatches_after_an_erasure(script, folder, kind):
    @transaction.atomic
    def dispatch():
        transaction.on_commit(lambda: trail.leave("committed"))
        WRITES[kind]()
        in_thread(lambda: queuety.erase(subject=ANNE)).result(20)  # So its job is not locked.

    @script
    def write(state):
        with pytest.raises(queuety.InvalidContext, match="has been erased"):
            dispatch()
        trail.leave("refused")

    flow(handlers.scripted).dispatch(subject=ANNE)
    drain()
    assert (len(trail.read("refused")), trail.read("committed")) == (1, [])
    assert places_with(MARKER, folder) == set()


@committing
def test_a_handlers_transaction_that_erases_its_own_subject_commits(script, folder):
    @script
    def write(state):
        with transaction.atomic():
            echo.dispatch(MARKER)
            queuety.erase(subject=ANNE)

    flow(handlers.scripted).dispatch(subject=ANNE)
    drain()
    assert (Workflow.objects.count(), places_with(MARKER, folder)) == (0, set())


@committing
def test_a_subject_adds_few_statements_to_a_handlers_dispatches(script):
    def statements(dispatch, block):
        with CaptureQueriesContext(connection) as queries, block():
            dispatch(), dispatch(), dispatch()
        return sum("NOTIFY" not in each["sql"] for each in queries)

    @script
    def write(state):
        cases = [
            (kind, block)
            for kind in ("job", "workflow")
            for block in (nullcontext, transaction.atomic)
        ]
        waiting.dispatch()
        trail.leave("counts", each=[statements(WRITES[kind], block) for kind, block in cases])

    for subject in (None, ANNE):
        flow(handlers.scripted).dispatch(subject=subject)
        drain()
    plain, labelled = (found.each for found in trail.read("counts"))
    # Elsewhere a workflow takes a transaction of five statements anyway.
    for_workflows = 0 if connection.vendor == "postgresql" else 9
    assert [b - a for a, b in zip(plain, labelled, strict=True)] == [0, 1, for_workflows, 1]


@committing
def test_an_artifact_that_is_written_during_the_erasure_is_taken_back(script, folder, monkeypatch):
    def erase_after_the_look(db, job):
        return bool(queuety.erase(subject=ANNE))

    monkeypatch.setattr(artifacts, "_is_current", erase_after_the_look)
    script(lambda state: queuety.current().put_artifact("k", MARKER))
    flow(handlers.scripted).dispatch(subject=ANNE)
    drain()
    assert (Workflow.objects.count(), places_with(MARKER, folder)) == (0, set())


def test_a_file_whose_row_was_never_written_goes(sim, folder):
    flow(store).dispatch({"who": MARKER}, subject=ANNE)
    sim.drain()
    Artifact.objects.all()._raw_delete(connection.alias)
    assert (erased(subject=ANNE)["files"], list(folder.iterdir())) == (1, [])


@committing
def test_an_erasure_commits_or_rolls_back_with_the_callers_transaction(folder):
    run = flow(store).wait_for_input().dispatch({"who": MARKER}, subject=ANNE)
    drain()
    with transaction.atomic():
        queuety.erase(subject=ANNE)
        transaction.set_rollback(True)
    assert queuety.get_artifact(run, "file") == MARKER.encode()
    with transaction.atomic():
        assert erased(subject=ANNE) == {"workflows": 1, "jobs": 1, "files": 1}
        if connection.vendor != "sqlite":  # As a handler would that still sees its job.
            in_thread(echo.using(subject=ANNE).dispatch, MARKER).result(20)
    assert places_with(MARKER, folder) == set()


def test_an_erasure_that_cannot_keep_up_says_so(db, monkeypatch):
    monkeypatch.setattr(erasure, "MAX_SEARCHES", 3)
    (dispatch := echo.using(subject=ANNE).dispatch)()
    with pytest.raises(queuety.InvalidTransition, match="as fast as it is erased"):
        queuety.control.erasure.erasure_of(ANNE, None).run(lambda total: dispatch())


KILLING = """
import os, signal, queuety
from django.contrib.auth.models import Group
from queuety.db import deleting
from queuety.jobs import artifacts
deleting.ROWS_AT_ONCE, real = 5, {0}
def die(*args):
    real(*args)
    os.kill(os.getpid(), signal.SIGKILL)
{0} = die
queuety.erase(subject=Group(pk=1))
"""


def test_an_erasure_that_is_killed_at_each_stage_can_be_run_again(workers, settings, folder):
    queuety.pause_queue("idle")
    with queuety.subject(ANNE):
        run = plant(MARKER)
    drain()
    for stage in ("deleting.stop_workflows", "artifacts.delete", "deleting.delete_workflows"):
        there = {"BASE_DIR": str(settings.BASE_DIR)}
        assert workers.command("shell", "-c", KILLING.format(stage), settings=there).wait() == -9
        assert places_with(MARKER, folder)
    with pytest.raises(queuety.WorkflowNotFound):
        queuety.signal(run, "go")
    drain()
    queuety.erase(subject=ANNE)
    assert (places_with(MARKER, folder), trail.read("hook"), trail.read("undone")) == (
        set(),
        [],
        [],
    )


# Deleting a workflow


def family():
    """A run with a child and a grandchild as steps, and one independent child."""
    built = flow().run_workflow(flow().run_workflow(flow(handlers.count)))
    return built.start_workflows("items", waiting).dispatch({"items": [1]})


@pytest.mark.parametrize("delete", [lambda run: Workflow.objects.get(pk=run).delete(), None])
def test_deleting_a_workflow_deletes_the_children_that_it_ran_as_steps(sim, delete):
    run = family()
    sim.advance(days=2)
    Workflow.objects.filter(is_step=True).update(finished_at=queuety.clock.now())
    if delete:
        delete(run)
    else:
        assert prune(dry_run=True) == prune() == {"completed workflows": 1, "child workflows": 2}
    assert [each.status for each in Workflow.objects.all()] == ["waiting_for_signal"]
    assert not Job.objects.exists()


def test_retention_keeps_a_workflow_while_a_child_of_it_is_needed(sim):
    family()
    sim.advance(days=2)
    waiter = waiting.wait_for_workflow(Workflow.objects.filter(is_step=True).last().pk).dispatch()
    assert prune() == {}
    queuety.cancel_workflow(waiter)
    assert prune(dry_run=True) == prune() == {"completed workflows": 3}


# The command and the check


def run_command(*words, typed="", monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    call_command("queuety", "erase", *words, stdout=(out := io.StringIO()), stderr=out)
    return out.getvalue()


@pytest.mark.any_database
def test_the_command_counts_asks_and_erases(sim, monkeypatch):
    def erase(*words, typed=""):
        return run_command(*words, typed=typed, monkeypatch=monkeypatch)

    flow(store).dispatch({"who": MARKER}, subject=ANNE)
    sim.drain()
    before, anne = all_rows(), ("--subject", "auth.Group", " 01")
    assert erase(*anne, "--dry-run") == "Would erase: 1 workflow, 1 job, 1 file.\n"
    for answer in ("", "no\n"):
        with pytest.raises(CommandError, match="Nothing was erased"):
            erase(*anne, typed=answer)
    assert all_rows() == before
    assert erase(*anne, typed="Yes\n").endswith("go on.\nErased: 1 workflow, 1 job, 1 file.\n")
    with queuety.tenant(7):
        echo.dispatch()
    assert json.loads(erase("--tenant", "7", "--no-input", "--json"))["deleted"]["jobs"] == 1
    assert "No work of the tenant 'acne' was found" in erase("--tenant", "acne")
    for wrong in (("group", "1"), ("auth.nothing", "1"), ("auth.group", "one")):
        with pytest.raises(CommandError, match="takes a model and a key"):
            erase("--subject", *wrong)


@pytest.mark.any_database
def test_the_deploy_check_says_when_no_retention_is_set(db, settings):
    def warns(**options):
        return "queuety.W003" in [each.id for each in run_checks(**options)]

    assert (warns(), warns(include_deployment_checks=True)) == (False, True)
    settings.QUEUETY = {"RETENTION": {"completed": timedelta(days=7)}}
    assert not warns(include_deployment_checks=True)
