"""What a debounced job does. `test_debounce_races.py` has the tests with several connections."""

from datetime import timedelta

import pytest
from django.db import transaction

import queuety
from queuety import Debounce, durable
from queuety.jobs.lifecycle import Ending
from queuety.models import Job, Limit, Slot, UniqueKey
from tests.admin.pages import JOBS, words
from tests.support import jobs, trail
from tests.support.driving import (
    START,
    all_rows,
    claim,
    drain,
    finish,
    flow,
    job_state,
    prune,
    status,
)
from tests.test_cli import data, run

pytestmark = pytest.mark.django_db

SUPERSEDED = "It was superseded by a later dispatch"


@queuety.job(debounce=Debounce(30, key=lambda document: document, max_wait=100), backoff=10)
def reindex(document, revision=0):
    trail.leave("job", value=[document, revision])
    return revision


def runs():
    """The document, the revision and the second of each run."""
    return [(*each.value, each.at - START.timestamp()) for each in trail.read("job")]


def start_a_run(clock, revision=1):
    reindex.dispatch("a", revision)
    clock.tick(30)
    [running] = claim()
    return running


def test_a_burst_runs_once_after_its_last_dispatch_with_the_last_arguments(sim):
    ids = set()
    for revision in range(3):
        ids.add(reindex.dispatch("a", revision))
        sim.advance(20)
    [snapshot] = sim.dispatched(reindex)
    assert ({snapshot.id}, snapshot.args) == (ids, ["a", 2])
    sim.advance(hours=1)
    assert runs() == [("a", 2, 70)]
    assert queuety.job_status(snapshot.id).result == 2
    assert not Slot.objects.exists()
    assert not Limit.objects.exists()


def test_dispatches_that_never_stop_run_at_each_max_wait(sim):
    for revision in range(12):
        reindex.dispatch("a", revision)
        sim.advance(21)
    sim.advance(hours=1)
    assert runs() == [("a", 4, 100), ("a", 9, 205), ("a", 11, 261)]


def test_without_max_wait_it_waits_for_a_pause_and_without_a_key_all_calls_are_merged(sim):
    for document in range(10):
        reindex.using(debounce=Debounce(timedelta(minutes=1))).dispatch(document)
        sim.advance(59)
    sim.advance(1)
    assert runs() == [(9, 0, 591)]


def test_each_key_function_and_tenant_is_debounced_apart(sim):
    same = Debounce(30, key="a")
    ids = [reindex.dispatch("a"), reindex.dispatch("b"), reindex.dispatch(None)]
    ids.append(jobs.echo.using(debounce=same).dispatch())
    ids.append(reindex.using(debounce=None, unique_key="a").dispatch("a"))
    with queuety.tenant("acme"):
        ids.append(reindex.dispatch("a"))
    assert len(set(ids)) == 6
    assert reindex.using(debounce=same).dispatch("b") == ids[0]
    assert reindex.dispatch(document=None) == ids[2]
    assert reindex.dispatch(7) == reindex.dispatch("7")


def test_dispatches_during_a_run_cause_one_more_run_once_it_has_ended(clock):
    running = start_a_run(clock)
    assert reindex.dispatch("a", 2) == (later := reindex.dispatch("a", 3)) != running.job.id
    clock.tick(1000)
    assert claim() == []
    finish(running)
    drain()
    assert runs() == [("a", 3, 1030)]
    assert job_state(running.job.id) == job_state(later) == "completed"


def test_a_job_that_is_due_but_has_not_started_waits_again(sim):
    queuety.pause_queue("default")
    first = reindex.dispatch("a", 1)
    sim.advance(40)
    assert Job.objects.get().ready
    assert reindex.dispatch("a", 2) == first
    queuety.resume_queue("default")
    sim.advance(hours=1)
    assert runs() == [("a", 2, 70)]


def test_past_max_wait_a_job_takes_new_arguments_and_keeps_its_place(sim):
    queuety.pause_queue("default")
    reindex.dispatch("a", 1)
    sim.advance(50)
    reindex.dispatch("b", 1)
    sim.advance(100)
    reindex.dispatch("a", 2)
    assert Job.objects.filter(ready=True).count() == 2
    queuety.resume_queue("default")
    sim.drain()
    assert runs() == [("a", 2, 150), ("b", 1, 150)]


def test_the_last_dispatch_decides_the_options_and_the_context(sim, settings):
    settings.QUEUETY = {"MIDDLEWARE": ["tests.support.jobs.TenantMiddleware"]}
    job_id = jobs.whose.using(debounce=Debounce(30)).dispatch()
    token = jobs.tenant.set("last")
    jobs.whose.using(debounce=Debounce(0), queue="now", priority=5).dispatch()
    jobs.tenant.reset(token)
    sim.drain()
    done = queuety.job_status(job_id)
    assert (done.result, done.queue, done.priority) == ("last", "now", 5)


def test_a_job_gives_back_the_slots_of_limits_that_its_new_arguments_do_not_have(sim):
    limit = queuety.Concurrency(1, key=lambda revision: revision)
    limited = reindex.using(concurrency=limit)
    queuety.pause_queue("default")
    limited.dispatch("a", 1)
    sim.advance(200)
    limited.using(queue="other").dispatch("b", 1)
    sim.advance(30)
    assert runs() == []
    limited.dispatch("a", 2)
    sim.drain()
    queuety.resume_queue("default")
    sim.drain()
    assert runs() == [("b", 1, 230), ("a", 2, 230)]
    assert not Slot.objects.exists()


@pytest.mark.parametrize("revisions", [(1, "x" * 40_000), ("x" * 40_000, 1)], ids=["up", "down"])
def test_large_arguments_replace_small_ones_and_the_other_way_round(sim, revisions):
    for revision in revisions:
        reindex.dispatch("a", revision)
    sim.advance(30)
    assert runs() == [("a", revisions[1], 30)]


def test_dispatch_many_is_the_same_as_each_dispatch_in_turn(sim):
    waiting = reindex.dispatch(0)
    calls = [{"document": n % 300, "revision": n} for n in range(600)]
    ids = reindex.dispatch_many(calls)
    assert (ids[0], ids[:300], len(set(ids))) == (waiting, ids[300:], 300)
    assert reindex.dispatch_many(calls) == ids
    assert [job.kwargs for job in sim.dispatched(reindex)] == calls[300:]


def test_a_dispatch_that_is_rolled_back_changes_nothing(sim):
    reindex.dispatch("a", 1)
    sim.advance(20)
    before = all_rows()
    with transaction.atomic():
        reindex.dispatch_many([{"document": "a", "revision": 2}, {"document": "b"}])
        transaction.set_rollback(True)
    assert all_rows() == before


def test_a_failure_is_retried_while_no_dispatch_has_followed(clock):
    finish(start_a_run(clock), Ending.FAILED)
    clock.tick(10)
    drain()
    assert runs() == [("a", 1, 40)]


@pytest.mark.parametrize("dispatched", ["during the run", "after the run"])
@pytest.mark.parametrize(
    "ending", [Ending.FAILED, Ending.CRASHED, Ending.POSTPONED, Ending.INTERRUPTED]
)
def test_a_later_dispatch_cancels_the_retry_of_an_older_run(clock, ending, dispatched):
    running = start_a_run(clock)
    if dispatched == "during the run":
        reindex.dispatch("a", 2)
    finish(running, ending)
    if dispatched == "after the run":
        reindex.dispatch("a", 2)
    older = queuety.job_status(running.job.id)
    assert (older.cancelled, older.error_message, older.args) == (True, SUPERSEDED, ["a", 1])
    clock.tick(30)
    drain()
    assert runs() == [("a", 2, 60)]


def test_a_handler_may_dispatch_its_own_key(sim, script):
    again = jobs.scripted.using(debounce=Debounce(5), atomic=True)
    script(lambda n: n < 3 and again.dispatch(n + 1))
    again.dispatch(1)
    assert sim.advance(15) == 3


def test_a_cancelled_job_stays_cancelled_and_the_next_dispatch_starts_afresh(sim):
    queuety.cancel_job(cancelled := reindex.dispatch("a", 1))
    sim.advance(90)
    assert reindex.dispatch("a", 2) != cancelled
    sim.advance(hours=1)
    assert runs() == [("a", 2, 120)]


def test_the_next_run_waits_for_a_cancelled_handler_to_stop(clock):
    running = start_a_run(clock)
    queuety.cancel_job(running.job.id)
    later = reindex.dispatch("a", 2)
    clock.tick(30)
    assert claim() == []
    finish(running)
    assert [each.job.id for each in claim()] == [later]


def test_only_the_latest_job_of_a_key_can_be_retried_by_hand(clock):
    running = start_a_run(clock)
    finish(running, Ending.FAILED_FOR_GOOD)
    queuety.retry_job(running.job.id)
    finish(*claim(), Ending.FAILED_FOR_GOOD)
    reindex.dispatch("a", 2)
    clock.tick(30)
    drain()
    for _ in ("kept", "pruned"):
        with pytest.raises(queuety.InvalidTransition, match="has been dispatched again"):
            queuety.retry_job(running.job.id)
        clock.tick(1)
        prune({"completed": timedelta(0)})
    assert (Job.objects.get().pk, UniqueKey.objects.count()) == (running.job.id, 0)


def test_operators_see_what_a_job_waits_for_and_what_has_superseded_it(clock, admin_client):
    def page(job_id):
        return words(admin_client.get(f"{JOBS}{job_id}/change/"))

    running = start_a_run(clock)
    later = reindex.dispatch("a", 2)
    assert "30 s after the last dispatch, or 1 min 40 s after the first" in page(later)
    assert "unless another dispatch for its debounce key puts it off" in page(later)
    clock.tick(30)
    assert claim() == []
    assert "until any earlier run for its key has ended" in queuety.job_status(later).reason
    assert f"held by reindex #{running.job.id}" in page(later)
    finish(running, Ending.FAILED)
    assert f"The latest job for its debounce key is #{later}." in page(running.job.id)
    assert data("job", "status", running.job.id)["superseded_by"] == later
    assert "30 s after the last dispatch" in run("job", "status", later)


def test_a_schedules_tick_is_merged_like_any_dispatch(sim):
    with queuety.tenant("acme"):
        queuety.set_schedule("hourly", reindex.call("a", 2), every=3600)
        sim.advance(3590)
        reindex.dispatch("a", 1)
    sim.advance(100)
    assert runs() == [("a", 2, 3630)]


def test_a_step_dispatches_a_debounced_job_like_any_other(sim, script):
    script(lambda state: {"job": reindex.dispatch("a", state["n"])})
    ids = flow("tests.support.handlers.scripted").dispatch_many([{"n": 1}, {"n": 2}])
    sim.advance(30)
    assert (list(map(status, ids)), runs()) == (["completed"] * 2, [("a", 2, 30)])


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Debounce(-1), "wait must not be negative"),
        (lambda: Debounce("30"), "wait must be a number of seconds"),
        (lambda: Debounce(0, max_wait=0), "max_wait must be more than zero"),
        (lambda: Debounce(30, max_wait=29), "max_wait must be at least the wait of 30 s"),
        (lambda: Debounce(30, key=[1]), "key must be a string or a function"),
        (lambda: jobs.echo.using(debounce=30), r"must be a queuety.Debounce\(...\), not 30"),
        (lambda: reindex.using(unique_key="a"), "cannot have both debounce and unique_key"),
        (lambda: reindex.using(delay=0), "cannot have both debounce and delay"),
        (lambda: reindex.using(run_at=START), "cannot have both debounce and run_at"),
        (lambda: reindex.using(expires=5), "cannot have both debounce and expires"),
        (lambda: queuety.step(debounce=Debounce(1)), "There is no option 'debounce'"),
        (lambda: flow(reindex), "reindex is a job"),
        (lambda: queuety.chain([reindex.call("a")]), r"off with .using\(debounce=None\)"),
        (lambda: queuety.batch([reindex.call("a")]), r"off with .using\(debounce=None\)"),
    ],
)
def test_what_cannot_work_is_refused(mistake, message):
    with pytest.raises(queuety.InvalidValue, match=message):
        mistake()


@durable.workflow
async def edit(debounced: bool) -> int:
    function = reindex if debounced else reindex.using(debounce=None)
    return await function.call("a", 5)


def test_a_durable_function_awaits_it_only_with_the_debounce_taken_off(sim):
    refused, plain = edit.dispatch(True), edit.dispatch(False)
    sim.drain()
    assert "off with .using(debounce=None)" in queuety.workflow_status(refused).error_message
    assert (status(plain), runs()) == ("completed", [("a", 5, 0)])
